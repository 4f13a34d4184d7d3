//! System calls in groups, by what they let a thread do. A [`Role`](crate::Role) lists its groups.
//!
//! The calls here exist on every architecture. The `arch` module has the rest.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod call;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
pub(crate) use arch::AUDIT_ARCH;
pub(crate) use call::Call;
use call::{calls, ioctl, ioctls_of_type};
use libc::*;
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;

/// System calls that are allowed together.
#[derive(Debug, PartialEq)]
pub struct Group {
    common: &'static [Call],
    arch: &'static [Call],
}

impl Group {
    const fn new(common: &'static [Call]) -> Self {
        Self { common, arch: &[] }
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = Call> + Clone {
        self.common.iter().chain(self.arch).copied()
    }
}

/// Every group that a VM and its devices need.
pub const ALL: &[&Group] = &[
    &BASIC,
    &THREADS,
    &VCPU,
    &FILE_IO,
    &IO_URING,
    &TAP,
    &TERMINAL_SIZE,
    &MESSAGES,
    &UNIX_SOCKETS,
    &INOTIFY,
    &FILES,
    &PROCESS,
    &VM_SETUP,
];

/// [`ALL`] and [`NETWORK_SOCKETS`], for a process that takes requests to migrate.
pub const ALL_AND_NETWORK: &[&Group] = &{
    let mut groups = [&NETWORK_SOCKETS; ALL.len() + 1];
    groups.split_at_mut(ALL.len()).0.copy_from_slice(ALL);
    groups
};

/// What libc, Rust's runtime and signal handlers do on any thread, and waiting for and using open fds.
pub const BASIC: Group = Group {
    common: calls![
        SYS_brk SYS_clock_gettime SYS_clock_nanosleep SYS_close SYS_epoll_ctl SYS_epoll_pwait
        SYS_epoll_pwait2 SYS_eventfd2 SYS_exit SYS_exit_group SYS_fcntl SYS_fstat SYS_futex
        SYS_getpid SYS_getrandom SYS_gettid SYS_lseek SYS_madvise SYS_mremap SYS_munmap SYS_ppoll
        SYS_read SYS_readv SYS_recvfrom SYS_restart_syscall SYS_rt_sigaction SYS_rt_sigprocmask
        SYS_rt_sigreturn SYS_sched_yield SYS_sendto SYS_shutdown SYS_sigaltstack SYS_statx
        SYS_write SYS_writev;
        Call::If(SYS_mmap, 2, PROT_EXEC as u32, 0),
        Call::If(SYS_mprotect, 2, PROT_EXEC as u32, 0),
        Call::OnSelf(SYS_process_vm_readv),
        Call::OnSelf(SYS_process_vm_writev),
        Call::OnSelf(SYS_tgkill),
    ],
    arch: arch::BASIC,
};

/// Starting and confining threads, but not processes.
pub const THREADS: Group = Group::new(calls![
    SYS_landlock_add_rule SYS_landlock_create_ruleset SYS_landlock_restrict_self SYS_rseq
    SYS_sched_getaffinity SYS_seccomp SYS_set_robust_list;
    Call::If(SYS_clone, 0, CLONE_THREAD as u32, CLONE_THREAD as u32),
    Call::If(SYS_prctl, 0, !0, PR_SET_NAME as u32),
    Call::If(SYS_prctl, 0, !0, PR_SET_NO_NEW_PRIVS as u32),
]);

/// Running a vCPU, and handling its exits: moving BARs and routing interrupts and kicks.
pub const VCPU: Group = Group {
    common: calls![
        SYS_fstatfs SYS_pread64 SYS_pwrite64 SYS_rt_sigtimedwait SYS_sched_setaffinity
        SYS_timer_create SYS_timer_delete SYS_timer_settime;
        Call::If(SYS_prctl, 0, !0, PR_SCHED_CORE as u32),
        ioctl(0x3b6e), // VFIO_DEVICE_SET_IRQS
        ioctl(0xae46), // KVM_SET_USER_MEMORY_REGION
        ioctl(0xae6a), // KVM_SET_GSI_ROUTING
        ioctl(0xae76), // KVM_IRQFD
        ioctl(0xae79), // KVM_IOEVENTFD
        ioctl(0xae80), // KVM_RUN
        ioctl(0xae8b), // KVM_SET_SIGNAL_MASK
    ],
    arch: arch::VCPU,
};

/// Reading, writing and syncing open files, and timerfds.
pub const FILE_IO: Group = Group::new(calls![
    SYS_fallocate SYS_fdatasync SYS_fsync SYS_ftruncate SYS_pread64 SYS_preadv SYS_preadv2 SYS_pwrite64
    SYS_pwritev SYS_pwritev2 SYS_timerfd_create SYS_timerfd_settime
]);

/// Creating and using an io_uring. seccomp doesn't see the operations on it, `openat` among them.
pub const IO_URING: Group = Group::new(calls![SYS_io_uring_enter SYS_io_uring_setup]);

/// Reconfiguring an open tap, starting the workers of its queues, and using their io_urings.
pub const TAP: Group = Group::new(calls![
    SYS_epoll_create1 SYS_io_uring_enter;
    ioctl(TUNSETOFFLOAD as u16),
    ioctl(TUNSETQUEUE as u16),
    ioctl(0xaf30), // VHOST_NET_SET_BACKEND
]);

/// Reading a terminal's size.
pub const TERMINAL_SIZE: Group = Group::new(&[ioctl(TIOCGWINSZ as u16)]);

/// Vectored I/O and fd passing on connected sockets.
pub const MESSAGES: Group = Group::new(calls![SYS_recvmsg SYS_sendmsg]);

/// Making and accepting connections on Unix sockets.
pub const UNIX_SOCKETS: Group = Group::new(calls![
    SYS_accept4 SYS_connect SYS_getsockopt SYS_setsockopt SYS_socketpair;
    Call::If(SYS_socket, 0, !0, AF_UNIX as u32),
    ioctl(FIONBIO as u16),
    ioctl(FIONREAD as u16),
]);

/// Making TCP connections, and looking their hosts up.
pub const NETWORK_SOCKETS: Group = Group::new(calls![
    SYS_getpeername SYS_sendmmsg SYS_uname;
    Call::If(SYS_socket, 0, !0, AF_INET as u32),
    Call::If(SYS_socket, 0, !0, AF_INET6 as u32),
]);

/// Watching files.
pub const INOTIFY: Group =
    Group::new(calls![SYS_inotify_add_watch SYS_inotify_init1 SYS_inotify_rm_watch]);

/// Opening, creating, renaming and removing files, and changing their attributes.
pub const FILES: Group = Group {
    common: calls![
        SYS_copy_file_range SYS_fchdir SYS_fchmod SYS_fchmodat SYS_fchown SYS_fchownat
        SYS_fgetxattr SYS_flock SYS_fstatfs SYS_ftruncate SYS_getdents64 SYS_getxattr
        SYS_lgetxattr SYS_linkat SYS_listxattr SYS_memfd_create SYS_mkdirat SYS_mknodat SYS_openat
        SYS_readlinkat SYS_removexattr SYS_renameat2 SYS_setxattr SYS_symlinkat SYS_syncfs
        SYS_unlinkat SYS_utimensat;
        Call::If(SYS_unshare, 0, !0, CLONE_FS as u32),
    ],
    arch: arch::FILES,
};

/// What a program's main thread does: listening, setting taps up, and managing its terminal and
/// child processes.
pub const PROCESS: Group = Group {
    common: calls![
        SYS_bind SYS_faccessat SYS_faccessat2 SYS_getcwd SYS_getegid SYS_geteuid SYS_getsockname
        SYS_io_uring_register SYS_kill SYS_listen SYS_mincore SYS_newfstatat SYS_pipe2
        SYS_rt_sigtimedwait SYS_wait4;
        ioctl(SIOCGIFADDR as u16),
        ioctl(SIOCGIFFLAGS as u16),
        ioctl(SIOCGIFHWADDR as u16),
        ioctl(SIOCGIFINDEX as u16),
        ioctl(SIOCGIFNETMASK as u16),
        ioctl(SIOCGIFMTU as u16),
        ioctl(SIOCSIFADDR as u16),
        ioctl(SIOCSIFFLAGS as u16),
        ioctl(SIOCSIFHWADDR as u16),
        ioctl(SIOCSIFNETMASK as u16),
        ioctl(SIOCSIFMTU as u16),
        ioctl(TUNGETIFF as u16),
        ioctl(TUNGETSNDBUF as u16),
        ioctl(TUNSETIFF as u16),
        ioctl(TUNSETVNETHDRSZ as u16),
        ioctl(TCGETS as u16),
        ioctl(TCGETS2 as u16),
        ioctl(TCSETS as u16),
        ioctl(TCSETS2 as u16),
        ioctl(TIOCGPGRP as u16),
        ioctl(TIOCGPTN as u16),
        ioctl(TIOCGPTPEER as u16),
        ioctl(TIOCSPTLCK as u16),
    ],
    arch: arch::PROCESS,
};

/// Every ioctl of VFIO, KVM and the kernel's vhost.
pub const VM_SETUP: Group = Group::new(&[
    ioctls_of_type(0x3b), // VFIO
    ioctls_of_type(0xae), // KVM
    ioctls_of_type(0xaf), // vhost
]);
