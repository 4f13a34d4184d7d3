//! Configures network interfaces through rtnetlink. The messages are written by hand, since a netlink
//! crate would enlarge the initramfs of every guest.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use ringlet_agent::protocol::Interface;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const LOOPBACK_INDEX: u32 = 1;

pub fn open_netlink() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

fn request(kind: u16, header: &[u8], attributes: &[(u16, Vec<u8>)]) -> io::Result<()> {
    let mut body = header.to_vec();
    // No attribute needs padding, since each value's length is a multiple of four.
    for (kind, value) in attributes {
        body.extend([4 + value.len() as u16, *kind].map(u16::to_ne_bytes).as_flattened());
        body.extend(value);
    }
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let len = 16 + body.len() as u32;
    let message =
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
    let socket = open_netlink()?;
    rustix::io::write(&socket, &message.concat())?;
    let mut reply = [0; 20];
    rustix::io::read(&socket, &mut reply)?;
    match -i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        // Linux adds the route to an address's own network by itself.
        0 | libc::EEXIST => Ok(()),
        errno => Err(Errno::from_raw_os_error(errno).into()),
    }
}

fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}

fn bring_up(index: u32) -> io::Result<()> {
    let up = libc::IFF_UP as u32;
    request(libc::RTM_SETLINK, [0, index, up, up].map(u32::to_ne_bytes).as_flattened(), &[])
}

pub fn bring_up_loopback() -> io::Result<()> {
    bring_up(LOOPBACK_INDEX)
}

pub fn configure(Interface { name, addresses, routes }: &Interface) -> io::Result<()> {
    let index = fs::read_to_string(format!("/sys/class/net/{name}/ifindex"))?;
    let index: u32 = index.trim().parse().map_err(io::Error::other)?;
    bring_up(index)?;
    // The kernel may lack IPv6, or have it turned off.
    let has_ipv6 =
        || fs::read("/proc/sys/net/ipv6/conf/default/disable_ipv6").is_ok_and(|off| off == b"0\n");
    let is_usable = |address: IpAddr| address.is_ipv4() || has_ipv6();
    for &(address, prefix_len) in addresses.iter().filter(|(address, _)| is_usable(*address)) {
        let (family, bytes) = family_and_bytes(address);
        let header = [[family, prefix_len, libc::IFA_F_NODAD as u8, 0], index.to_ne_bytes()];
        let mut attributes = vec![(libc::IFA_LOCAL, bytes)];
        if let (IpAddr::V4(address), ..31) = (address, prefix_len) {
            let broadcast = address.to_bits() | u32::MAX >> prefix_len;
            attributes.push((libc::IFA_BROADCAST, broadcast.to_be_bytes().into()));
        }
        request(libc::RTM_NEWADDR, header.as_flattened(), &attributes)?;
    }
    // On-link routes come first, since Linux refuses a gateway that it has no route to.
    let (on_link, via_gateway): (Vec<_>, Vec<_>) = routes
        .iter()
        .filter(|((network, _), _)| is_usable(*network))
        .partition(|(_, via)| via.is_none());
    for &((network, prefix_len), gateway) in on_link.into_iter().chain(via_gateway) {
        let (family, bytes) = family_and_bytes(network);
        let scope = if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK };
        let header = [
            [family, prefix_len, 0, 0],
            [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, scope, libc::RTN_UNICAST],
            [0; 4],
        ];
        let mut attributes =
            vec![(libc::RTA_DST, bytes), (libc::RTA_OIF, index.to_ne_bytes().into())];
        if let Some(gateway) = gateway {
            attributes.push((libc::RTA_GATEWAY, family_and_bytes(gateway).1));
        }
        request(libc::RTM_NEWROUTE, header.as_flattened(), &attributes)?;
    }
    Ok(())
}
