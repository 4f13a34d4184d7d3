//! The calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use ringlet_agent::protocol::Interface;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

type Attach =
    unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

fn vsock(attach: Attach, cid: u32, port: u32) -> io::Result<OwnedFd> {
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
    check(unsafe { attach(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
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

/// # Safety
///
/// `code` must be a request that only reads a `T`, and follows no pointer in it.
unsafe fn network_request<T>(code: libc::c_ulong, argument: &T) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: the caller vouches for the request.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), code as _, argument) })
}

fn set(name: &str, code: libc::c_ulong, value: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: this module's callers set flags and addresses, which lie within the `ifreq`.
    unsafe { network_request(code, &request) }
}

pub fn bring_up(name: &str) -> io::Result<()> {
    set(name, libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })
}

pub fn configure(Interface { name, address, netmask, gateway }: &Interface) -> io::Result<()> {
    let raw = |address: &Ipv4Addr| {
        let mut sa_data = [0; 14];
        // The address follows the port.
        sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as _));
        libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
    };
    for (code, address) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, netmask)] {
        set(name, code, libc::__c_anonymous_ifr_ifru { ifru_addr: raw(address) })?;
    }
    bring_up(name)?;
    // SAFETY: zero is a valid `rtentry`.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    (route.rt_dst, route.rt_genmask) = (raw(&Ipv4Addr::UNSPECIFIED), raw(&Ipv4Addr::UNSPECIFIED));
    (route.rt_gateway, route.rt_flags) = (raw(gateway), libc::RTF_UP | libc::RTF_GATEWAY);
    // SAFETY: SIOCADDRT only reads the `rtentry`, whose one pointer is null.
    unsafe { network_request(libc::SIOCADDRT, &route) }
}

/// Mixes `seed` into the kernel's pool, and has the generator take a new key from that.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    const RNDRESEEDCRNG: libc::Ioctl = libc::_IO(b'R' as u32, 7);
    let mut device = File::options().write(true).open("/dev/urandom")?;
    device.write_all(seed)?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG) })
}

/// Signals as `kill(2)` does, real-time signals and the negative ids included.
pub fn kill(target: i32, signal: i32) {
    // SAFETY: `kill` takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// Has the command lead a session, controlled by `terminal` if given.
pub fn start_session(command: &mut Command, terminal: Option<OwnedFd>) {
    let in_child = move || {
        rustix::process::setsid()?;
        Ok(terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}
