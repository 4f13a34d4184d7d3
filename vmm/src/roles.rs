//! The sandbox roles of the VMM's own threads. The devices' are in [`ringlet_devices::roles`].

use ringlet_sandbox::Role;
use ringlet_sandbox::syscalls;

/// Runs a vCPU.
pub const VCPU: Role = Role::new(&[&syscalls::BASIC, &syscalls::VCPU, &syscalls::INOTIFY]);

/// Copies between a console and its pseudo-terminal or socket.
pub const RELAY: Role =
    Role::new(&[&syscalls::BASIC, &syscalls::UNIX_SOCKETS, &syscalls::TERMINAL_SIZE]);

/// Sets VMs and devices up, and starts the threads of all other roles.
pub const CONTROL: Role = Role::ALL_GROUPS;
