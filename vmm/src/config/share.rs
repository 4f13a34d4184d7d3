//! A host directory for the guest.

use std::os::fd::OwnedFd;
use std::path::{Component, PathBuf};
use std::time::Duration;

use ringlet_devices::fs::{DEFAULT_WINDOW, IdRange, MAX_TAG_LEN};

use super::Init;
use super::Source;
use super::check::check_queues;
use crate::Result;
use crate::error::invalid;

/// Begins the tags of the shares that the agent mounts.
pub(crate) const RESERVED_TAG_PREFIX: &str = "ringlet.";

/// How long a guest trusts what it has seen of a [`Share`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cache {
    /// Not at all.
    Never,
    /// Names and attributes for a [timeout](Share::cache_timeout), and contents until a file is
    /// opened again. Others' changes may show late, or be overwritten.
    Auto,
    /// For good, which suits a directory that only this guest changes.
    Always,
    /// Until the host or another VM changes it. Only [Ringlet's kernel](crate::kernel) can tell
    /// that, so any other trusts nothing, which is as right but slower.
    #[default]
    Shared,
}

/// What the host gets of the owners and privileges that a guest gives to the files of a [`Share`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Owners {
    /// The guest sees all that it has set. On the host, no setuid bit, device node or capability is
    /// live, and unless this process is root's, the files are its user's.
    #[default]
    Virtual,
    /// All that this process has the right to set. The rest is refused.
    Real,
}

/// A host directory for the guest, over virtio-fs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Share {
    pub(crate) id: String,
    /// The directory, or the daemon's socket.
    pub(crate) path: Source,
    pub(crate) vhost_user: bool,
    pub(crate) target: Target,
    pub(crate) read_only: bool,
    pub(crate) queues: u16,
    pub(crate) cache: Option<Cache>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) writeback: bool,
    pub(crate) owners: Option<Owners>,
    pub(crate) window: Option<u64>,
    pub(crate) users: Vec<IdRange>,
    pub(crate) groups: Vec<IdRange>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    MountPoint(PathBuf),
    Tag(String),
}

impl Share {
    fn with_target(path: PathBuf, target: Target) -> Self {
        let (cache, timeout, window, users, groups) = Default::default();
        let (vhost_user, read_only, writeback) = (false, false, false);
        Self {
            id: String::new(),
            path: Source::at(path),
            vhost_user,
            target,
            read_only,
            queues: 1,
            cache,
            timeout,
            writeback,
            owners: None,
            window,
            users,
            groups,
        }
    }

    /// Mounts `directory` at the guest's absolute path `mount_point`.
    pub fn new(directory: impl Into<PathBuf>, mount_point: impl Into<PathBuf>) -> Self {
        Self::with_target(directory.into(), Target::MountPoint(mount_point.into()))
    }

    /// The same for a directory that is open.
    pub fn from_fd(directory: impl Into<OwnedFd>, mount_point: impl Into<PathBuf>) -> Self {
        Self { path: Source::of(directory), ..Self::new("", mount_point) }
    }

    /// Offers `directory` under a `tag` of 1 to 36 bytes, for the guest to mount by itself.
    pub fn tagged(directory: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        Self::with_target(directory.into(), Target::Tag(tag.into()))
    }

    /// The same for a directory that is open.
    pub fn tagged_fd(directory: impl Into<OwnedFd>, tag: impl Into<String>) -> Self {
        Self { path: Source::of(directory), ..Self::tagged("", tag) }
    }

    /// Like [`tagged`](Self::tagged), for the directory of the vhost-user daemon at `socket`. The
    /// daemon decides on everything but the [`queues`](Self::queues).
    pub fn vhost_user(socket: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        Self { vhost_user: true, ..Self::tagged(socket, tag) }
    }

    /// The number of request queues, from 1 to 64.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    /// The host refuses every change to a read-only share, whatever the guest does.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// What the guest may cache.
    pub fn cache(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// How long [`Cache::Auto`] trusts names and attributes, by default a second. This chooses that
    /// mode, unless another is named.
    pub fn cache_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets the guest gather writes in its cache. Nobody else should change the files then. This
    /// chooses [`Cache::Auto`], unless another mode is named.
    pub fn writeback(self, writeback: bool) -> Self {
        Self { writeback, ..self }
    }

    /// What the host gets of the guest's owners and privileges.
    pub fn owners(self, owners: Owners) -> Self {
        Self { owners: Some(owners), ..self }
    }

    /// Maps files from the host's page cache into the guest, through a window of 1 GiB. A guest
    /// that mounts the share itself needs `-o dax`.
    pub fn dax(self, dax: bool) -> Self {
        Self { window: dax.then_some(self.window.unwrap_or(DEFAULT_WINDOW)), ..self }
    }

    /// Turns on [`dax`](Self::dax) with a window of this size, a power of two from 16 MiB to 16 GiB.
    pub fn dax_window(self, bytes: u64) -> Self {
        Self { window: Some(bytes), ..self }
    }

    /// Makes `count` user ids from `guest` up stand for the host's from `host` up. Once there is
    /// such a range, the guest has no ids outside the ranges.
    pub fn map_users(mut self, guest: u32, host: u32, count: u32) -> Self {
        self.users.push(IdRange { guest, host, count });
        self
    }

    /// Like [`map_users`](Self::map_users), for group ids.
    pub fn map_groups(mut self, guest: u32, host: u32, count: u32) -> Self {
        self.groups.push(IdRange { guest, host, count });
        self
    }

    pub(crate) fn cache_mode(&self) -> Cache {
        let implies_auto = self.writeback || self.timeout.is_some();
        self.cache.unwrap_or(if implies_auto { Cache::Auto } else { Cache::default() })
    }

    pub(super) fn check(&self, earlier: &[Self], init: &Init) -> Result<()> {
        check_queues("a share", self.queues.into())?;
        let settings = [
            (self.read_only, "make a share read-only", "--readonly"),
            (self.cache.is_some(), "choose a share's cache mode", "--cache"),
            (self.timeout.is_some(), "choose a share's timeout", "--timeout"),
            (self.writeback, "allow writeback", "--writeback"),
            (self.owners.is_some(), "choose the kind of owners", "--owners"),
            (self.window.is_some(), "give a share a DAX window", "--dax"),
            (self.users.len() + self.groups.len() > 0, "map ids", "--uid-map and --gid-map"),
        ];
        if let Some((_, task, flag)) = settings.iter().find(|it| it.0 && self.vhost_user) {
            invalid!("only its daemon can {task}; give it {flag}");
        }
        if self.timeout.is_some() && self.cache_mode() != Cache::Auto {
            invalid!("only the cache mode auto has a timeout; leave out one or the other");
        }
        self.check_target(earlier.iter().any(|other| other.target == self.target), init)
    }

    fn check_target(&self, repeated: bool, init: &Init) -> Result<()> {
        match &self.target {
            Target::Tag(tag) if repeated => invalid!("two shares have the tag {tag:?}"),
            Target::Tag(tag) if !(1..=MAX_TAG_LEN).contains(&tag.len()) || tag.contains('\0') => {
                invalid!("a tag has 1 to {MAX_TAG_LEN} bytes and no NUL, unlike {tag:?}");
            }
            Target::Tag(tag) if tag.starts_with(RESERVED_TAG_PREFIX) => {
                invalid!(
                    "tags that begin with {RESERVED_TAG_PREFIX:?} are Ringlet's own; rename {tag:?}"
                );
            }
            Target::Tag(_) => {}
            Target::MountPoint(path) if repeated => {
                invalid!("two shares are mounted at {path:?}")
            }
            Target::MountPoint(path) if matches!(init, Init::Own { .. }) => {
                invalid!("a guest with its own init mounts shares itself; give {path:?} a tag");
            }
            Target::MountPoint(path)
                if !path.is_absolute()
                    || path.components().any(|it| it == Component::ParentDir) =>
            {
                invalid!("the mount point {path:?} must be an absolute path without `..`");
            }
            Target::MountPoint(path) if path.parent().is_none() => {
                invalid!("a share can't be mounted at /; make that directory the root instead");
            }
            Target::MountPoint(_) => {}
        }
        Ok(())
    }
}
