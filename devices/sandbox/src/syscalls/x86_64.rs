//! What x86-64 adds to each group: mostly legacy calls that newer architectures don't have.

use libc::*;

use super::call::{Call, calls, ioctl};

/// `AUDIT_ARCH_X86_64`, as seccomp reports it.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;

pub(super) const BASIC: &[Call] = calls![SYS_epoll_wait SYS_poll];

pub(super) const VCPU: &[Call] = &[
    ioctl(0xae81), // KVM_GET_REGS
    ioctl(0xae88), // KVM_GET_MSRS
    ioctl(0xaead), // KVM_KVMCLOCK_CTRL
];

pub(super) const FILES: &[Call] = calls![SYS_open SYS_renameat];

pub(super) const PROCESS: &[Call] =
    calls![SYS_getpgrp SYS_mkdir SYS_readlink SYS_rename SYS_rmdir SYS_unlink];
