//! How a directory is served.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::filter::Filter;
use super::ids::IdMap;
use super::view::View;

/// The timeout of [`Cache::Auto`], unless a user chooses one.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
/// The size of a DAX window, unless a user chooses one.
pub const DEFAULT_WINDOW: u64 = 1 << 30;
/// The size of the DAX window that a coherent share has without `dax`, for shared mappings only.
const MAPPINGS_WINDOW: u64 = 256 << 20;
/// With a smaller window, one program could need more chunks at once than there are.
const MIN_WINDOW: u64 = 16 << 20;
/// Each chunk takes one or two VMAs, and a process may have 65,530 by default.
const MAX_WINDOW: u64 = 16 << 30;

/// What a guest may do in the directory.
#[derive(Clone, Default)]
pub enum Access {
    /// Anything that the host process may.
    #[default]
    ReadWrite,
    /// Read everything.
    ReadOnly,
    /// Read the paths that the view shows.
    Partial(Arc<View>),
}

/// How long a guest caches names, attributes and contents.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    /// Not at all.
    Never,
    /// Names and attributes for this long, and contents until a file is opened again.
    Auto(Duration),
    /// For ever, which suits a directory that doesn't change.
    Always,
    /// Until the version table invalidates them. A guest that can't read the table caches nothing.
    Shared,
    /// For the lower layer of an overlay: names and attributes for a second, and contents until
    /// they change. Overlayfs passes no lock down and refuses to enter a mount below a layer, so
    /// this mode offers neither locks nor submounts.
    Layer,
}

/// Whether the owners and privileges that a guest gives to files take effect on the host.
#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    /// They do, as far as the server has the right to set them.
    Real,
    /// Setuid bits, device nodes and capabilities don't, and owners only if the server is root. The
    /// guest sees them all.
    Virtual,
}

/// A `mountinfo` file, which signals each change to the mounts of its namespace.
pub type MountTable = Arc<OwnedFd>;

/// Opens the mount table of this thread's namespace.
pub fn open_mount_table() -> io::Result<MountTable> {
    Ok(Arc::new(std::fs::File::open("/proc/thread-self/mountinfo")?.into()))
}

/// How a directory is served.
#[derive(Clone)]
pub struct Options {
    /// What the guest may do. The host enforces it.
    pub access: Access,
    /// The names that exist for the guest.
    pub filter: Filter,
    /// What the guest may cache.
    pub cache: Cache,
    /// Lets the guest buffer writes in its page cache. Nobody else should change the files then.
    pub writeback: bool,
    /// Passes extended attributes and ACLs through.
    pub xattr: bool,
    /// Whether owners and privileges take effect on the host.
    pub owners: Owners,
    /// The size of the DAX window, if the user has asked for one.
    pub window: Option<u64>,
    /// The guest's user ids.
    pub users: IdMap,
    /// The guest's group ids.
    pub groups: IdMap,
    /// The number of request queues, each with a thread.
    pub queues: u16,
    /// The size of each request queue.
    pub queue_size: u16,
    /// Where `/proc/self/fd` is, which differs in a sandbox that has no `/proc`.
    pub fd_directory: &'static str,
    /// The mount table, for a sandbox that has no `/proc`. Otherwise the device opens it.
    pub mount_table: Option<MountTable>,
    /// The guest's agent, if it has one.
    pub agent: Option<Agent>,
    /// Refuse a saved state if a file that it names has been replaced, as a warm start must.
    pub refuses_changes: bool,
    /// Let a daemon's guest migrate with a write lock, which is free until the other daemon takes it.
    pub allows_lock_gap: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            access: Access::default(),
            filter: Filter::All,
            cache: Cache::Shared,
            writeback: false,
            xattr: false,
            owners: Owners::Real,
            window: None,
            users: IdMap::default(),
            groups: IdMap::default(),
            queues: 1,
            queue_size: super::QUEUE_SIZE,
            fd_directory: "/proc/self/fd",
            mount_table: None,
            agent: None,
            refuses_changes: false,
            allows_lock_gap: false,
        }
    }
}

/// Checks that a DAX window can have `size` bytes.
pub fn check_window(size: u64) -> Result<(), &'static str> {
    if !size.is_power_of_two() || !(MIN_WINDOW..=MAX_WINDOW).contains(&size) {
        return Err("the size of a DAX window is a power of two from 16M to 16G");
    }
    Ok(())
}

impl Options {
    /// Whether the guest and the host are to see each other's changes at once.
    pub(super) fn is_coherent(&self) -> bool {
        matches!(self.cache, Cache::Shared | Cache::Never) && !self.writeback
    }

    pub(super) fn window_size(&self) -> Option<u64> {
        self.window.or(self.is_coherent().then_some(MAPPINGS_WINDOW))
    }

    pub(super) fn check(&self) -> Result<(), &'static str> {
        if self.writeback && self.cache == Cache::Shared {
            return Err(
                "writeback hides writes from the host and other VMs, unlike cache=shared; choose one",
            );
        }
        self.window.map_or(Ok(()), check_window)
    }
}
