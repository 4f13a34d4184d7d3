//! What one kind of thread is allowed to do.

use crate::paths::Rule;
use crate::syscalls::{self, Group};

/// The system calls and paths of one kind of thread. Each crate defines the roles of its threads.
#[derive(Clone, Debug)]
pub struct Role {
    pub(crate) groups: &'static [&'static Group],
    pub(crate) paths: Option<Vec<Rule>>,
}

impl Role {
    /// For a thread that uses only the fds and the memory that it already has.
    pub const BASIC: Self = Self::new(&[&syscalls::BASIC]);

    /// For a thread that starts threads of any other role, which inherit its filter.
    pub const ALL_GROUPS: Self = Self::new(syscalls::ALL);

    /// A role with these system calls, and with whatever paths its parent thread may open.
    pub const fn new(groups: &'static [&'static Group]) -> Self {
        Self { groups, paths: None }
    }

    /// A role with these system calls, which may open only what `rules` allow.
    pub const fn with_paths(groups: &'static [&'static Group], rules: Vec<Rule>) -> Self {
        Self { groups, paths: Some(rules) }
    }

    /// Whether the role allows no system call that [`ALL_GROUPS`](Self::ALL_GROUPS) forbids.
    pub(crate) fn is_within_widest(&self) -> bool {
        self.groups.iter().all(|group| syscalls::ALL.contains(group))
    }

    /// Whether the role forbids nothing that another role allows.
    pub(crate) fn is_widest(&self) -> bool {
        self.paths.is_none() && syscalls::ALL.iter().all(|group| self.groups.contains(group))
    }
}
