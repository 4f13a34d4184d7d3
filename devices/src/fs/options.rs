//! How a directory is served.

use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::{IdMap, MountTable, View};

/// The timeout of [`Cache::Auto`], unless a user chooses one.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
/// The size of a DAX window, unless a user chooses one.
pub const DEFAULT_WINDOW: u64 = 1 << 30;
/// The size of the window that a coherent share has for shared mappings alone.
const MAPPINGS_WINDOW: u64 = 256 << 20;
/// With fewer chunks than this has, a program could need more at once than there are.
const MIN_WINDOW: u64 = 16 << 20;
/// Each chunk is a mapping or two, of which a process has 65,530 by default.
const MAX_WINDOW: u64 = 16 << 30;

/// What a guest may do in the directory.
#[derive(Clone, Default)]
pub enum Access {
    /// Anything that the host process may.
    #[default]
    ReadWrite,
    /// Read everything.
    ReadOnly,
    /// Read a part.
    Partial(Arc<View>),
}

/// How long a guest trusts what it has seen.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    /// Not at all.
    Never,
    /// Names and attributes for this long, and contents until a file is opened again.
    Auto(Duration),
    /// For good, which suits a directory that doesn't change.
    Always,
    /// Until the version table says otherwise. A guest that can't read it trusts nothing.
    Shared,
    /// As suits the lower layer of an overlay: names and attributes for a second, and contents until
    /// they change. An overlay never passes a lock on, and refuses to enter a mount below a layer,
    /// so the guest is spared both.
    Layer,
}

/// What the host gets of the owners and privileges that a guest gives to files.
#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    /// All that the server has the right to set.
    Real,
    /// No setuid bit, device node or capability, and owners only if the server is root. The guest
    /// sees them all.
    Virtual,
}

/// How a directory is served.
#[derive(Clone)]
pub struct Options {
    /// What the guest may do. The host enforces it.
    pub access: Access,
    /// What the guest may cache.
    pub cache: Cache,
    /// Lets the guest gather writes in its cache. Nobody else should change the files then.
    pub writeback: bool,
    /// Passes extended attributes and ACLs through.
    pub xattr: bool,
    /// What the host gets of owners and privileges.
    pub owners: Owners,
    /// The size of the DAX window, if the user has asked for one.
    pub window: Option<u64>,
    /// The guest's user ids.
    pub users: IdMap,
    /// The guest's group ids.
    pub groups: IdMap,
    /// The number of request queues, each with a thread.
    pub queues: u16,
    /// Where this process finds its descriptors, for a sandbox that has no `/proc`.
    pub descriptor_directory: &'static str,
    /// For such a sandbox too. Otherwise the device opens it.
    pub mount_table: Option<MountTable>,
    /// The guest's agent, if it has one.
    pub agent: Option<Agent>,
    /// Refuse a saved state if a file that it names has been replaced, as a warm start must.
    pub refuses_changes: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            access: Access::default(),
            cache: Cache::Shared,
            writeback: false,
            xattr: false,
            owners: Owners::Real,
            window: None,
            users: IdMap::default(),
            groups: IdMap::default(),
            queues: 1,
            descriptor_directory: "/proc/self/fd",
            mount_table: None,
            agent: None,
            refuses_changes: false,
        }
    }
}

/// Why a DAX window can't have `size` bytes.
pub fn check_window(size: u64) -> Result<(), &'static str> {
    let fits = size.is_power_of_two() && (MIN_WINDOW..=MAX_WINDOW).contains(&size);
    fits.then_some(()).ok_or("the size of a DAX window is a power of two from 16M to 16G")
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
