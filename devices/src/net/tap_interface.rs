//! The host's end of a tap: its name, addresses and MTU.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

use libc::c_int;
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socket_with};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Linux puts the first free number in a name like this.
const NAME_PATTERN: &str = "vmtap%d";

/// For IPv4 and IPv6. See [`keep_address_sockets`].
static KEPT_SOCKETS: OnceLock<[Option<OwnedFd>; 2]> = OnceLock::new();

/// `struct ifreq`. Its data is an integer, with flags in the low 16 bits, or a `struct sockaddr`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C, align(8))]
pub(super) struct Ifreq {
    name: [u8; libc::IFNAMSIZ],
    pub value: c_int,
    rest: [u8; 20],
}

const _: () = assert!(size_of::<Ifreq>() == size_of::<libc::ifreq>());

impl Ifreq {
    pub(super) fn for_tap(name: &str) -> io::Result<Self> {
        if name.len() >= libc::IFNAMSIZ || name.contains(['\0', '%']) {
            return Err(io::Error::other("the name of an interface has 1 to 15 bytes, and no %"));
        }
        let name = if name.is_empty() { NAME_PATTERN } else { name };
        let mut request = Self::new_zeroed();
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        Ok(request)
    }

    pub(super) fn name(&self) -> String {
        String::from_utf8_lossy(&self.name).trim_end_matches('\0').into()
    }

    pub(super) fn send(
        mut self,
        fd: impl AsFd,
        code: libc::Ioctl,
        value: c_int,
    ) -> Result<Self, Errno> {
        self.value = value;
        // SAFETY: each ioctl that is used here accesses at most one `ifreq`, and follows no pointer
        // in it.
        checked(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), code, &raw mut self) }).map(|()| self)
    }

    /// Sets a `struct sockaddr` of this `family` and these `data`, unless the interface has it already.
    fn set_address(
        mut self,
        socket: impl AsFd,
        [get, set]: [libc::c_ulong; 2],
        family: u16,
        data: &[u8],
    ) -> Result<(), Errno> {
        let address = [&family.to_ne_bytes(), data].concat();
        let present = self.send(&socket, get as libc::Ioctl, 0);
        if present
            .is_ok_and(|mut reply| reply.as_mut_bytes()[libc::IFNAMSIZ..].starts_with(&address))
        {
            return Ok(());
        }
        self.as_mut_bytes()[libc::IFNAMSIZ..][..address.len()].copy_from_slice(&address);
        self.send(&socket, set as libc::Ioctl, self.value).map(drop)
    }
}

pub(super) fn checked(result: c_int) -> Result<(), Errno> {
    match result {
        ..0 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(()),
    }
}

pub(super) fn with_advice(errno: Errno, advice: &str) -> io::Error {
    io::Error::new(errno.kind(), format!("{errno}; {advice}"))
}

fn new_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

/// Keeps the two sockets through which a tap gets its IP address, for a process whose sandbox will forbid
/// new ones. They are shut down, and so can send nothing.
pub fn keep_address_sockets() {
    KEPT_SOCKETS.get_or_init(|| {
        [AddressFamily::INET, AddressFamily::INET6].map(|family| {
            let socket = new_socket(family).ok()?;
            // Linux says that the socket isn't connected, and shuts it down all the same.
            matches!(shutdown(&socket, Shutdown::Both), Ok(()) | Err(Errno::NOTCONN))
                .then_some(socket)
        })
    });
}

fn address_socket(is_ipv6: bool) -> Result<OwnedFd, Errno> {
    match KEPT_SOCKETS.get().and_then(|sockets| sockets[usize::from(is_ipv6)].as_ref()) {
        Some(socket) => rustix::io::fcntl_dupfd_cloexec(socket, 0),
        None => new_socket(if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET }),
    }
}

fn set_ipv4(request: Ifreq, address: Ipv4Addr, prefix_len: u8) -> Result<(), Errno> {
    let socket = address_socket(false)?;
    let mask = Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(prefix_len.into()));
    for (codes, address) in [
        ([libc::SIOCGIFADDR, libc::SIOCSIFADDR], address),
        ([libc::SIOCGIFNETMASK, libc::SIOCSIFNETMASK], mask),
    ] {
        let port_and_address = [&[0; 2][..], &address.octets()].concat();
        request.set_address(&socket, codes, libc::AF_INET as u16, &port_and_address)?;
    }
    Ok(())
}

fn set_ipv6(request: Ifreq, address: Ipv6Addr, prefix_len: u8) -> Result<(), Errno> {
    let socket = address_socket(true)?;
    let request = libc::in6_ifreq {
        ifr6_addr: libc::in6_addr { s6_addr: address.octets() },
        ifr6_prefixlen: prefix_len.into(),
        ifr6_ifindex: request.send(&socket, libc::SIOCGIFINDEX as libc::Ioctl, 0)?.value,
    };
    // SAFETY: on an IPv6 socket, this ioctl only reads one `in6_ifreq`.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFADDR as libc::Ioctl, &request) };
    checked(result).or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
}

/// The settings of a tap's interface on the host. Those that are `None` stay as they are.
#[derive(Clone, Debug, Default)]
pub struct TapInterface {
    /// If this is empty, the tap is a new one, with a name like `vmtap0`.
    pub name: String,
    /// The MTU.
    pub mtu: Option<u16>,
    /// The MAC address of the host's end.
    pub mac: Option<[u8; 6]>,
    /// The IP address of the host's end, with the length of its prefix.
    pub address: Option<(IpAddr, u8)>,
}

impl TapInterface {
    /// Applies each setting and brings the tap up, each only if needed, so that a tap that is ready takes
    /// no privilege.
    pub(super) fn configure(&self, request: Ifreq) -> io::Result<()> {
        let socket = new_socket(AddressFamily::UNIX)?;
        let send = |code, value| {
            request.send(&socket, code as libc::Ioctl, value).map(|reply| reply.value)
        };
        if let Some(mtu) = self.mtu.map(c_int::from)
            && send(libc::SIOCGIFMTU, 0)? != mtu
        {
            let advice =
                format!("set its MTU, of at most 65521, with `ip link set NAME mtu {mtu}`");
            send(libc::SIOCSIFMTU, mtu).map_err(|errno| with_advice(errno, &advice))?;
        }
        if let Some(mac) = &self.mac {
            let codes = [libc::SIOCGIFHWADDR, libc::SIOCSIFHWADDR];
            let advice = "set its MAC address with `ip link set NAME address ADDRESS`";
            let result = request.set_address(&socket, codes, libc::ARPHRD_ETHER, mac);
            result.map_err(|errno| with_advice(errno, advice))?;
        }
        if let Some((address, prefix_len)) = self.address {
            let result = match address {
                IpAddr::V4(address) => set_ipv4(request, address, prefix_len),
                IpAddr::V6(address) => set_ipv6(request, address, prefix_len),
            };
            let advice =
                format!("set its address with `ip address add {address}/{prefix_len} dev NAME`");
            result.map_err(|errno| with_advice(errno, &advice))?;
        }
        let flags = send(libc::SIOCGIFFLAGS, 0)?;
        if flags & libc::IFF_UP == 0 {
            send(libc::SIOCSIFFLAGS, flags | libc::IFF_UP)
                .map_err(|errno| with_advice(errno, "bring it up with `ip link set NAME up`"))?;
        }
        Ok(())
    }
}
