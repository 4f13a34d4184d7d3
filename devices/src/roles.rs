//! The sandbox roles of the threads that serve devices.

use std::io;
use std::sync::LazyLock;

use ringlet_sandbox::syscalls::*;
use ringlet_sandbox::{Role, Rule};

use crate::runtime::DEFAULT_POLL;

/// Serves a disk, pmem or the balloon. It may open no path, since seccomp can't stop an io_uring
/// from opening files.
pub const STORAGE: Role = Role::with_paths(&[&BASIC, &THREADS, &FILE_IO, &IO_URING], Vec::new());

/// Serves a console.
pub const CONSOLE: Role = Role::new(&[&BASIC, &TERMINAL_SIZE]);

/// Moves network frames, or starts the workers that do.
pub const NETWORK: Role = Role::new(&[&BASIC, &THREADS, &TAP, &MESSAGES]);

/// Makes and accepts connections on Unix sockets.
pub const SOCKETS: Role = Role::new(&[&BASIC, &THREADS, &MESSAGES, &UNIX_SOCKETS, &INOTIFY]);

/// Maps the files that it is given into a shared memory region, and watches their sizes.
pub const MAPPER: Role = Role::new(&[&BASIC, &THREADS, &INOTIFY, &MESSAGES]);

/// Serves the files that `rules` allow.
pub fn files(rules: Vec<Rule>) -> Role {
    Role::with_paths(&[&BASIC, &THREADS, &FILE_IO, &FILES, &INOTIFY, &MESSAGES], rules)
}

/// Confines a process that serves devices to `groups`, and to `rules` if there are any.
pub fn confine_process(
    groups: &'static [&'static Group],
    rules: Option<&[Rule]>,
) -> io::Result<()> {
    // The default depends on the cgroup's CPU limit, whose files Landlock is about to hide.
    LazyLock::force(&DEFAULT_POLL);
    ringlet_sandbox::confine_process(&match rules {
        Some(rules) => Role::with_paths(groups, rules.to_vec()),
        None => Role::new(groups),
    })
}
