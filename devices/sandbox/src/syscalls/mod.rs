//! The system calls that each kind of thread may make, through seccomp.

use libc::*;

use super::Rule;
use super::filter::Call;

/// A kind of thread.
#[derive(Clone, Debug)]
pub enum Role {
    /// Uses only the descriptors and the memory that it has.
    Plain,
    /// Runs a guest's processor.
    Vcpu,
    /// Serves a disk, pmem or the balloon.
    Storage,
    /// Moves frames, or starts those who do.
    Network,
    /// Makes and takes connections on Unix sockets.
    Sockets,
    /// Serves the files that these rules allow.
    Files(Vec<Rule>),
    /// Maps the files that it is given, and follows their sizes.
    Windows,
    /// Sets VMs and devices up, and starts all of the others.
    Control,
}

macro_rules! calls {
    ($($name:ident)* $(; $($special:expr),* $(,)?)?) => {
        &[$(Call::Any($name),)* $($($special),*)?]
    };
}

/// A request by its type and number, whatever its size and direction.
const fn ioctl(request: u16) -> Call {
    Call::If(SYS_ioctl, 1, 0xffff, request as u32)
}

const fn ioctls_of_type(kind: u8) -> Call {
    Call::If(SYS_ioctl, 1, 0xff00, (kind as u32) << 8)
}

/// What the C library, Rust's runtime and a signal handler do on any thread, and waiting.
const BASICS: &[Call] = calls![
    SYS_brk SYS_clock_gettime SYS_clock_nanosleep SYS_close SYS_epoll_ctl SYS_epoll_pwait
    SYS_epoll_pwait2 SYS_epoll_wait SYS_eventfd2 SYS_exit SYS_exit_group SYS_fcntl SYS_fstat
    SYS_futex SYS_getpid SYS_getrandom SYS_gettid SYS_lseek SYS_madvise SYS_mremap SYS_munmap
    SYS_poll SYS_ppoll SYS_read SYS_readv SYS_recvfrom SYS_restart_syscall SYS_rt_sigaction
    SYS_rt_sigprocmask SYS_rt_sigreturn SYS_sched_yield SYS_sendto SYS_shutdown SYS_sigaltstack
    SYS_statx SYS_write SYS_writev;
    Call::If(SYS_mmap, 2, PROT_EXEC as u32, 0),
    Call::If(SYS_mprotect, 2, PROT_EXEC as u32, 0),
    Call::OnSelf(SYS_process_vm_readv),
    Call::OnSelf(SYS_process_vm_writev),
    Call::OnSelf(SYS_tgkill),
];

const THREADS: &[Call] = calls![
    SYS_landlock_add_rule SYS_landlock_create_ruleset SYS_landlock_restrict_self SYS_rseq
    SYS_sched_getaffinity SYS_seccomp SYS_set_robust_list;
    Call::If(SYS_clone, 0, CLONE_THREAD as u32, CLONE_THREAD as u32),
    Call::If(SYS_prctl, 0, !0, PR_SET_NAME as u32),
    Call::If(SYS_prctl, 0, !0, PR_SET_NO_NEW_PRIVS as u32),
];

const VCPU: &[Call] = calls![
    SYS_fstatfs SYS_pread64 SYS_pwrite64 SYS_rt_sigtimedwait SYS_sched_setaffinity SYS_timer_create
    SYS_timer_delete SYS_timer_settime;
    ioctl(0x3b6e), // VFIO_DEVICE_SET_IRQS
    ioctl(0xae46), // KVM_SET_USER_MEMORY_REGION
    ioctl(0xae6a), // KVM_SET_GSI_ROUTING
    ioctl(0xae76), // KVM_IRQFD
    ioctl(0xae79), // KVM_IOEVENTFD
    ioctl(0xae80), // KVM_RUN
    ioctl(0xae81), // KVM_GET_REGS
    ioctl(0xae8b), // KVM_SET_SIGNAL_MASK
    ioctl(0xaead), // KVM_KVMCLOCK_CTRL
];

const CONTENTS: &[Call] = calls![
    SYS_fallocate SYS_fdatasync SYS_fsync SYS_pread64 SYS_preadv SYS_pwrite64 SYS_pwritev
    SYS_pwritev2 SYS_timerfd_create SYS_timerfd_settime
];

const URING: &[Call] = calls![SYS_io_uring_enter SYS_io_uring_setup];

const TAPS: &[Call] = calls![
    SYS_epoll_create1;
    ioctl(TUNSETOFFLOAD as u16),
    ioctl(TUNSETQUEUE as u16),
    ioctl(0xaf30), // VHOST_NET_SET_BACKEND
];

const MESSAGES: &[Call] = calls![SYS_recvmsg SYS_sendmsg];

const SOCKETS: &[Call] = calls![
    SYS_accept4 SYS_connect SYS_getsockopt SYS_setsockopt SYS_socketpair;
    Call::If(SYS_socket, 0, !0, AF_UNIX as u32),
    ioctl(FIONBIO as u16),
    ioctl(FIONREAD as u16),
];

const WATCHES: &[Call] = calls![SYS_inotify_add_watch SYS_inotify_init1 SYS_inotify_rm_watch];

const FILES: &[Call] = calls![
    SYS_copy_file_range SYS_fchdir SYS_fchmod SYS_fchmodat SYS_fchown SYS_fchownat SYS_flock SYS_fstatfs
    SYS_ftruncate SYS_getdents64 SYS_fgetxattr SYS_getxattr SYS_lgetxattr SYS_linkat SYS_listxattr SYS_memfd_create SYS_mkdirat
    SYS_mknodat SYS_open SYS_openat SYS_readlinkat SYS_removexattr SYS_renameat SYS_renameat2
    SYS_setxattr SYS_symlinkat SYS_syncfs SYS_unlinkat SYS_utimensat;
    Call::If(SYS_unshare, 0, !0, CLONE_FS as u32),
];

const CONTROL: &[Call] = calls![
    SYS_bind SYS_faccessat SYS_faccessat2 SYS_getcwd SYS_getegid SYS_geteuid SYS_getpgrp SYS_getsockname
    SYS_io_uring_register SYS_kill SYS_listen SYS_mkdir SYS_newfstatat SYS_pipe2
    SYS_readlink SYS_rename SYS_rmdir SYS_unlink SYS_wait4;
    ioctls_of_type(0x3b), // VFIO
    ioctls_of_type(0xae), // KVM
    ioctls_of_type(0xaf), // vhost
    ioctl(SIOCGIFFLAGS as u16),
    ioctl(SIOCGIFMTU as u16),
    ioctl(SIOCSIFFLAGS as u16),
    ioctl(SIOCSIFMTU as u16),
    ioctl(TUNGETIFF as u16),
    ioctl(TUNSETIFF as u16),
    ioctl(TUNSETVNETHDRSZ as u16),
    ioctl(TCGETS as u16),
    ioctl(TCGETS2 as u16),
    ioctl(TCSETS as u16),
    ioctl(TCSETS2 as u16),
    ioctl(TIOCGPGRP as u16),
    ioctl(TIOCGWINSZ as u16),
];

impl Role {
    pub(super) fn calls(&self) -> &'static [&'static [Call]] {
        match self {
            Self::Plain => &[BASICS],
            Self::Vcpu => &[BASICS, VCPU, WATCHES],
            Self::Storage => &[BASICS, THREADS, CONTENTS, URING],
            Self::Network => &[BASICS, THREADS, TAPS, MESSAGES],
            Self::Sockets => &[BASICS, THREADS, MESSAGES, SOCKETS, WATCHES],
            Self::Files(_) => &[BASICS, THREADS, CONTENTS, FILES, WATCHES, MESSAGES],
            Self::Windows => &[BASICS, THREADS, WATCHES, MESSAGES],
            Self::Control => &[
                BASICS, THREADS, VCPU, CONTENTS, URING, TAPS, MESSAGES, SOCKETS, WATCHES, FILES,
                CONTROL,
            ],
        }
    }

    /// Nothing for a role that can't open a file, or that opens files for the others.
    pub(super) fn paths(&self) -> Option<&[Rule]> {
        match self {
            Self::Files(rules) => Some(rules),
            // seccomp doesn't see what an io_uring opens.
            Self::Storage => Some(&[]),
            _ => None,
        }
    }
}
