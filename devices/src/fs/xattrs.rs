//! Requests about extended attributes.

use std::ffi::CStr;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::server::Server;

/// Linux's limit for a value, and for a list of names.
const MAX_VALUE: usize = 64 << 10;
/// Room for a name and a value.
pub(super) const MAX_REQUEST: usize = 256 + MAX_VALUE;

/// The guest wouldn't enforce ACLs, and trusted attributes command the host's own overlays.
fn is_passed(name: &[u8]) -> bool {
    !name.starts_with(b"system.posix_acl_") && !name.starts_with(b"trusted.")
}

fn passed(name: &CStr) -> Result<&CStr> {
    if is_passed(name.to_bytes()) { Ok(name) } else { Err(Errno::OPNOTSUPP) }
}

impl Server {
    pub(super) fn get_xattr(&mut self, node: u64, name: &CStr) -> Result<Vec<u8>> {
        let (fd, mut value) = (self.nodes.fd(node)?, Vec::with_capacity(MAX_VALUE));
        fs::getxattr(self.path_of(&fd), passed(name)?, spare_capacity(&mut value))?;
        Ok(value)
    }

    pub(super) fn list_xattrs(&mut self, node: u64) -> Result<Vec<u8>> {
        let (fd, mut names) = (self.nodes.fd(node)?, Vec::<u8>::with_capacity(MAX_VALUE));
        fs::listxattr(self.path_of(&fd), spare_capacity(&mut names))?;
        let names = names.split_inclusive(|&byte| byte == 0).filter(|name| is_passed(name));
        Ok(names.flatten().copied().collect())
    }

    pub(super) fn set_xattr(
        &mut self,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: u32,
    ) -> Result<()> {
        let fd = self.nodes.fd(node)?;
        fs::setxattr(self.path_of(&fd), passed(name)?, value, XattrFlags::from_bits_retain(flags))
    }

    pub(super) fn remove_xattr(&mut self, node: u64, name: &CStr) -> Result<()> {
        let fd = self.nodes.fd(node)?;
        fs::removexattr(self.path_of(&fd), passed(name)?)
    }
}
