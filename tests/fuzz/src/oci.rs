//! A container's `config.json`, with its seccomp profile, resources and mount options, and what a
//! pod's guest tells the runtime.

// The library keeps this module private.
#[allow(dead_code)]
#[path = "../../../vmm/src/containers/network/netlink.rs"]
mod netlink;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::{Result, Unstructured};
use ringlet::containers::Stats;
use ringlet_agent::relay::sockets::send_datagram;
use serde_json::json;

pub fn configuration(input: &mut Unstructured) -> Result<()> {
    // The seccomp compiler checks its own jumps, with a debug assertion.
    let _ = ringlet::containers::check_config(crate::rest(input)?);
    Ok(())
}

pub fn netlink_replies(input: &mut Unstructured) -> Result<()> {
    let is_framed: bool = input.arbitrary()?;
    let body = crate::rest(input)?;
    // The socket's buffer must hold everything.
    let body = &body[..body.len().min(16 << 10)];
    // A header has the length, the type, and ten bytes that nothing here looks at.
    let message = |kind: u16, body: &[u8]| {
        let len = 16 + body.len() as u32;
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10], body].concat()
    };
    let first = if is_framed { message(libc::RTM_NEWLINK, body) } else { body.into() };
    let (host, guest) = UnixStream::pair().unwrap();
    for datagram in [first, message(libc::NLMSG_DONE as u16, &[0; 4])] {
        send_datagram(&guest, &datagram).unwrap();
    }
    guest.shutdown(Shutdown::Write).unwrap();
    let _ = netlink::Netlink::in_guest(host).links();
    Ok(())
}

pub fn stats(input: &mut Unstructured) -> Result<()> {
    let text = String::from_utf8_lossy(crate::rest(input)?);
    let stats: Stats = serde_json::from_value(json!({ "files": { "cpu.stat": text } })).unwrap();
    stats.number("cpu.stat");
    if let Some((key, value)) = stats.fields("cpu.stat").next() {
        assert_eq!(stats.field("cpu.stat", key), value);
    }
    Ok(())
}
