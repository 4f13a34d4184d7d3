//! What 64-bit Arm adds to each group.

use libc::*;

use super::call::{Call, calls, ioctl};

/// `AUDIT_ARCH_AARCH64`, as seccomp reports it.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The C library renames with this call, which the libc crate doesn't name here.
const RENAMEAT: c_long = 38;

pub(super) const BASIC: &[Call] = &[];

pub(super) const VCPU: &[Call] = &[
    ioctl(0xaeab), // KVM_GET_ONE_REG
];

pub(super) const FILES: &[Call] = calls![RENAMEAT];

pub(super) const PROCESS: &[Call] = calls![SYS_getpgid];
