//! What Ringlet's agent sets up in the guest, besides its devices.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Source;
use super::share::check_mount_point;
use crate::error::{Result, invalid};

/// As in Linux.
const MAX_HOSTNAME_LEN: usize = 64;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct GuestConfig {
    #[serde(rename = "hostname")]
    pub hostname: Option<String>,
    #[serde(rename = "tmpfs")]
    pub tmpfs: Vec<Tmpfs>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Tmpfs {
    #[serde(rename = "mount_point")]
    pub mount_point: Source,
    #[serde(rename = "options")]
    pub options: String,
}

impl Tmpfs {
    pub fn new(mount_point: PathBuf, options: String) -> Self {
        Self { mount_point: Source::from_path(mount_point), options }
    }
}

impl GuestConfig {
    pub const DEFAULT_HOSTNAME: &str = "ringlet";

    pub fn hostname(&self) -> &str {
        self.hostname.as_deref().unwrap_or(Self::DEFAULT_HOSTNAME)
    }

    /// `taken` are the mount points of the shares.
    pub(super) fn check<'a>(&'a self, mut taken: Vec<&'a Path>, has_agent: bool) -> Result<()> {
        if !has_agent && (self.hostname.is_some() || !self.tmpfs.is_empty()) {
            invalid!("a guest with its own init sets its host name and mounts its tmpfs itself");
        }
        let name = self.hostname();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if !(1..=MAX_HOSTNAME_LEN).contains(&name.len()) || !name.bytes().all(is_allowed) {
            invalid!(
                "a host name has 1 to {MAX_HOSTNAME_LEN} letters, digits and `-._`, unlike {name:?}"
            );
        }
        for path in self.tmpfs.iter().map(|tmpfs| &*tmpfs.mount_point) {
            check_mount_point(path, has_agent)?;
            if taken.contains(&path) {
                invalid!("two file systems are mounted at {path:?}");
            }
            taken.push(path);
        }
        Ok(())
    }
}
