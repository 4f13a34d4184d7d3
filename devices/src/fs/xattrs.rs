//! Requests about extended attributes, which include ACLs.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Access, XattrFlags};
use rustix::io::{Errno, Result};

use super::ids::IdMap;
use super::nodes::Location;
use super::owners::Ownership;
use super::server::Server;

/// Linux's limit for a value, and for a list of names.
const MAX_VALUE: usize = 64 << 10;
/// Enough for a name and a value.
pub(super) const MAX_REQUEST: usize = 256 + MAX_VALUE;

const ACCESS_ACL: &CStr = c"system.posix_acl_access";
const DEFAULT_ACL: &CStr = c"system.posix_acl_default";
const CAPABILITIES: &CStr = c"security.capability";
/// An ACL is a version of 4 bytes, and then entries: a tag, permissions, and an id.
const ACL_HEADER: usize = 4;
const ACL_USER: u8 = 2;
const ACL_GROUP: u8 = 8;

/// The prefix of the attributes that the server stores for itself.
const SERVER_PREFIX: &[u8] = b"user.ringlet.";
/// With virtual owners, the server stores a privileged attribute under this prefix, where it has no
/// effect on the host.
const ESCAPE_PREFIX: &[u8] = b"user.ringlet.xattr.";
/// The prefixes of the privileged attributes, which the host's kernel, overlays, container engines
/// or this server act on.
const PRIVILEGED_PREFIXES: [&[u8]; 6] = [
    b"security.",
    b"user.overlay.",
    b"user.fuseoverlayfs.",
    b"user.containers.",
    b"user.rootlesscontainers",
    SERVER_PREFIX,
];

/// Whether the guest may use an attribute. `trusted.*` attributes control the host's own overlays.
fn is_allowed(name: &[u8]) -> bool {
    !name.starts_with(b"trusted.")
}

fn check_allowed(name: &CStr) -> Result<&CStr> {
    if is_allowed(name.to_bytes()) { Ok(name) } else { Err(Errno::OPNOTSUPP) }
}

fn is_acl(name: &CStr) -> bool {
    name == ACCESS_ACL || name == DEFAULT_ACL
}

impl Server {
    pub(super) fn read_xattr(
        &self,
        location: &Location,
        name: &CStr,
        value: &mut [u8],
    ) -> Result<usize> {
        match location {
            // `fgetxattr` fails on an `O_PATH` file descriptor, but trying costs much less than a
            // path through /proc.
            Location::Open(fd) => match fs::fgetxattr(fd, name, &mut *value) {
                Err(Errno::BADF) => fs::getxattr(self.proc_path(fd), name, value),
                result => result,
            },
            Location::Entry(directory, entry) => {
                let path = [self.proc_path(directory).as_bytes(), b"/", entry.to_bytes()].concat();
                fs::lgetxattr(path, name, value)
            }
        }
    }

    pub(super) fn write_xattr(
        &self,
        fd: &OwnedFd,
        name: &CStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        fs::setxattr(self.proc_path(fd), name, value, flags)
    }

    pub(super) fn delete_xattr(&self, fd: &OwnedFd, name: &CStr) -> Result<()> {
        fs::removexattr(self.proc_path(fd), name)
    }

    pub(super) fn has_default_acl(&self, directory: &OwnedFd) -> bool {
        fs::getxattr(self.proc_path(directory), DEFAULT_ACL, &mut [0u8; 0]).is_ok()
    }

    /// The name under which the host stores the guest's attribute `name`, if that name differs.
    fn escaped_name(&self, name: &CStr) -> Option<CString> {
        let is_privileged =
            PRIVILEGED_PREFIXES.iter().any(|prefix| name.to_bytes().starts_with(prefix));
        if !self.has_virtual_owners() || !is_privileged {
            return None;
        }
        CString::new([ESCAPE_PREFIX, name.to_bytes()].concat()).ok()
    }

    /// Runs `task` on the escaped name, which has what the guest has set, and if that is missing,
    /// on the host's own attribute.
    fn on_either_name<T>(&self, name: &CStr, task: impl Fn(&CStr) -> Result<T>) -> Result<T> {
        let Some(escaped) = self.escaped_name(check_allowed(name)?) else { return task(name) };
        match task(&escaped) {
            Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::PERM | Errno::ACCESS)
                if !name.to_bytes().starts_with(SERVER_PREFIX) =>
            {
                task(name)
            }
            result => result,
        }
    }

    fn translate_acl(
        &self,
        acl: &mut [u8],
        translate: fn(&IdMap, u32) -> Option<u32>,
    ) -> Result<()> {
        for [tag, _, _, _, id @ ..] in
            acl.get_mut(ACL_HEADER..).unwrap_or_default().as_chunks_mut::<8>().0
        {
            let map = match *tag {
                ACL_USER => &self.options.users,
                ACL_GROUP => &self.options.groups,
                _ => continue,
            };
            *id = translate(map, u32::from_le_bytes(*id)).ok_or(Errno::INVAL)?.to_le_bytes();
        }
        Ok(())
    }

    pub(super) fn get_xattr(&self, node: u64, name: &CStr) -> Result<Vec<u8>> {
        if name.to_bytes().starts_with(b"user.") {
            self.check_access(node, Access::READ_OK)?;
        }
        let location = Location::Open(self.fd(node)?);
        let get = |capacity| {
            self.on_either_name(name, |name| {
                let mut value = vec![0; capacity];
                let len = self.read_xattr(&location, name, &mut value)?;
                value.truncate(len);
                Ok(value)
            })
        };
        // Try a small buffer first, since the host's kernel zeroes as many bytes as the buffer has.
        let mut value = match get(256) {
            Err(Errno::RANGE) => get(MAX_VALUE),
            // Any other error would fail the permission check that the guest is making.
            Err(Errno::OPNOTSUPP) if is_acl(name) => Err(Errno::NODATA),
            result => result,
        }?;
        if is_acl(name) {
            self.translate_acl(&mut value, |map, id| Some(map.to_guest(id)))?;
        }
        Ok(value)
    }

    pub(super) fn list_xattrs(&self, node: u64) -> Result<Vec<u8>> {
        let fd = self.fd(node)?;
        let mut list = Vec::<u8>::with_capacity(MAX_VALUE);
        fs::listxattr(self.proc_path(&fd), rustix::buffer::spare_capacity(&mut list))?;
        let mut names = Vec::new();
        for name in list.split_inclusive(|&byte| byte == 0) {
            match name.strip_prefix(ESCAPE_PREFIX) {
                _ if !self.has_virtual_owners() => names.push(name),
                Some(name) => names.push(name),
                None if name.starts_with(SERVER_PREFIX) => {}
                None => names.push(name),
            }
        }
        names.retain(|name| is_allowed(name));
        // The guest and the host may each have set the same name.
        names.sort();
        names.dedup();
        Ok(names.concat())
    }

    fn check_xattr_change(&self, node: u64, name: &CStr) -> Result<()> {
        if name.to_bytes().starts_with(b"user.") {
            self.check_access(node, Access::WRITE_OK)
        } else {
            self.check_owner(node)
        }
    }

    pub(super) fn set_xattr(
        &self,
        node: u64,
        name: &CStr,
        mut value: Vec<u8>,
        flags: u32,
        kills_setgid: bool,
    ) -> Result<()> {
        self.check_xattr_change(node, name)?;
        let fd = self.fd(node)?;
        let flags = XattrFlags::from_bits_retain(flags);
        if is_acl(name) {
            self.translate_acl(&mut value, IdMap::to_host)?;
        }
        let changes_mode = name == ACCESS_ACL && self.has_virtual_owners();
        let parent = self.nodes.lock().get(node)?.parent;
        if changes_mode {
            self.make_setid_virtual(&fd, parent)?;
        }
        let escaped = self.escaped_name(check_allowed(name)?);
        self.with_owner_access(&[&fd], || {
            self.write_xattr(&fd, escaped.as_deref().unwrap_or(name), &value, flags)
        })?;
        if changes_mode {
            self.update_mode_from_acl(&fd, parent)?;
        }
        if name == CAPABILITIES {
            for file in &self.nodes.lock().get(node)?.open_files {
                file.may_be_privileged.store(true, Relaxed);
            }
        }
        if kills_setgid && name == ACCESS_ACL {
            let mode = Some(self.attr(&self.stat_node(node)?).mode & !libc::S_ISGID);
            self.set_ownership(node, Ownership { mode, ..Ownership::default() })?;
        }
        Ok(())
    }

    pub(super) fn remove_xattr(&self, node: u64, name: &CStr) -> Result<()> {
        self.check_xattr_change(node, name)?;
        let fd = self.fd(node)?;
        self.on_either_name(name, |name| {
            self.with_owner_access(&[&fd], || self.delete_xattr(&fd, name))
        })
    }

    /// Removes the capabilities of a file that is open for writing. The host's kernel doesn't know
    /// of virtual capabilities, and doesn't remove real ones at a store to a mapping.
    pub(super) fn drop_capabilities(&self, file: &OwnedFd) {
        for name in
            [self.escaped_name(CAPABILITIES).as_deref().unwrap_or(CAPABILITIES), CAPABILITIES]
        {
            // Most files have none.
            if fs::fgetxattr(file, name, &mut [0u8; 0]).is_ok() {
                let _ = self.with_owner_access(&[file], || self.delete_xattr(file, name));
            }
        }
    }
}
