//! System calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use ringlet_agent::confinement::Seccomp;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::UnshareFlags;

use crate::error::Context;

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

type BindOrConnect =
    unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

fn vsock(bind_or_connect: BindOrConnect, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: `bind` and `connect` only read the `len` bytes of `address`.
    check(unsafe { bind_or_connect(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(socket)
}

pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    vsock(libc::connect, libc::VMADDR_CID_HOST, port)
}

pub fn listen_for_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::bind, libc::VMADDR_CID_ANY, port)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(socket)
}

/// Mixes `seed` into the kernel's pool, and reseeds the CRNG from the pool.
pub fn reseed(seed: &[u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = libc::_IOW::<[i32; 2]>(b'R' as u32, 3);
    const RNDRESEEDCRNG: libc::Ioctl = libc::_IO(b'R' as u32, 7);
    /// `struct rand_pool_info`: the seed's entropy in bits, its length, and its bytes.
    #[repr(C)]
    struct PoolInfo(i32, i32, [u8; 32]);

    let device = File::options().write(true).open("/dev/urandom")?;
    // Unlike a write, this makes the generator ready on a CPU that has no random numbers of its own.
    // SAFETY: the request only reads the two integers, and as many bytes as they say.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &PoolInfo(256, 32, *seed)) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG) })
}

/// `kill(2)`. Unlike rustix's, this takes real-time signals and negative PIDs.
pub fn kill(target: i32, signal: i32) {
    // SAFETY: `kill` takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// Makes the command a session leader, with `terminal` as its controlling terminal.
pub fn start_session(command: &mut Command, terminal: Option<OwnedFd>) {
    let in_child = move || {
        rustix::process::setsid()?;
        if let Some(terminal) = &terminal {
            rustix::process::ioctl_tiocsctty(terminal)?;
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

/// Lets the command inherit `fd`, under the same number.
pub fn inherit_fd(command: &mut Command, fd: OwnedFd) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?)) };
}

/// Takes ownership of the fd from [`inherit_fd`]. Call this once, before the process opens any file.
pub fn take_inherited_fd(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_SETFD takes no pointer.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: the fd is open, and nothing else in this process owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the file descriptor table is unsafe, and that flag is removed.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

pub fn set_rlimit(resource: u32, rlim_cur: u64, rlim_max: u64) -> io::Result<()> {
    // SAFETY: `setrlimit` only reads the limits.
    check(unsafe { libc::setrlimit(resource as _, &libc::rlimit { rlim_cur, rlim_max }) })
}

/// Makes [`CommandExt::exec`] load the filter as its last step, so that the filter needn't allow the
/// agent's own system calls. The command must be executed in place, not spawned.
pub fn filter_at_exec(command: &mut Command, Seccomp { program, flags }: Seccomp) {
    let load = move || {
        // Linux refuses a program that is too long.
        let len = program.len().try_into().unwrap_or(u16::MAX);
        let filter = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: Linux only copies `len` instructions of 8 bytes, which `program` has.
        let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const filter) };
        check(result as _).context("load the seccomp filter")
    };
    // SAFETY: without a fork, the closure may do anything.
    unsafe { command.pre_exec(load) };
}

/// Loads an eBPF `program`, and attaches it to the `cgroup` as its device filter.
pub fn filter_devices(cgroup: BorrowedFd, program: &[[u8; 8]]) -> io::Result<()> {
    const BPF_PROG_LOAD: u32 = 5;
    const BPF_PROG_ATTACH: u32 = 8;
    const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const BPF_CGROUP_DEVICE: u32 = 6;
    /// The start of `union bpf_attr`: `prog_type`, `insn_cnt`, `insns` and `license`.
    #[repr(C)]
    struct Load(u32, u32, *const [u8; 8], *const libc::c_char);

    let len = program.len() as u32;
    let load = Load(BPF_PROG_TYPE_CGROUP_DEVICE, len, program.as_ptr(), c"Apache-2.0".as_ptr());
    // SAFETY: Linux only reads `load`, and the instructions and the string that it points to.
    let loaded =
        unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const load, size_of::<Load>()) };
    check(loaded as _)?;
    // SAFETY: BPF_PROG_LOAD has just returned this new fd.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as RawFd) };
    let attach = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, BPF_CGROUP_DEVICE];
    let size = size_of_val(&attach);
    // SAFETY: Linux only reads `attach`.
    check(unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, &raw const attach, size) } as _)
}
