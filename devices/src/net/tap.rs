//! A link over one queue of a tap interface.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_VNET_HDR, c_int};
use ringlet_virtqueue::{Chain, Readable};
use rustix::event::epoll::EventFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use virtio_bindings::virtio_net::*;
use zerocopy::FromZeros;

use super::tap_batch::BatchWriter;
use super::tap_interface::{Ifreq, TapInterface, checked, with_advice};
use super::{Header, Link, OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP, ReceiveSpace};
use crate::runtime::Poller;

/// Fewer frames cost less with a `writev` each.
const MIN_BATCH: usize = 4;

/// One queue of a tap, opened with `IFF_VNET_HDR`.
pub struct Tap {
    fd: Arc<OwnedFd>,
    /// The host spreads frames over all attached queues of a multiqueue tap, so a queue is attached
    /// only while it is served.
    is_multiqueue: bool,
    readable: bool,
    writable: bool,
    /// `None` if the host forbids io_uring, or if the tap's send buffer has a limit.
    batch_writer: Option<BatchWriter>,
}

impl Tap {
    /// The offloads that a tap supports, as feature bits.
    pub const OFFLOADS: u64 = OFFLOAD_CHECKSUM | OFFLOAD_TCP | OFFLOAD_UDP;

    /// Opens `count` queues of a tap, creating the tap if it doesn't exist. Sets the host's end up, and fills
    /// in its name if that was empty.
    pub fn open(interface: &mut TapInterface, count: usize) -> io::Result<Vec<Self>> {
        let mut request = Ifreq::for_tap(&interface.name)?;
        let mut open = || {
            let fd =
                rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
                    .map_err(|errno| {
                        with_advice(errno, "a tap takes /dev/net/tun, from the tun module")
                    })?;
            let attach = |flags| {
                request.send(&fd, libc::TUNSETIFF, flags | IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
            };
            // TUNSETIFF fails with EINVAL unless IFF_MULTI_QUEUE matches how an existing tap was
            // created, so try both.
            let single = if count == 1 { attach(0) } else { Err(Errno::INVAL) };
            let attached = match single {
                Err(Errno::INVAL) => attach(IFF_MULTI_QUEUE),
                outcome => outcome,
            };
            match attached {
                Ok(reply) => {
                    request = reply;
                    Ok(fd)
                }
                Err(errno @ Errno::BUSY) => Err(with_advice(errno, "stop the tap's other user")),
                Err(errno) => {
                    let multiqueue = if count > 1 { " multi_queue" } else { "" };
                    let command = format!("ip tuntap add NAME mode tap user $USER{multiqueue}");
                    Err(with_advice(
                        errno,
                        &format!("root can make a suitable tap with `{command}`"),
                    ))
                }
            }
        };
        let taps = Self::adopt((0..count).map(|_| open()).collect::<io::Result<_>>()?)?;
        interface.name = request.name();
        interface.configure(request)?;
        Ok(taps)
    }

    /// Uses the queues of a tap that another program has opened and configured.
    pub fn adopt(fds: Vec<OwnedFd>) -> io::Result<Vec<Self>> {
        let multiqueue = fds.len() > 1;
        let adopt = |fd: OwnedFd| {
            let flags =
                Ifreq::new_zeroed().send(&fd, libc::TUNGETIFF, 0).map_or(0, |reply| reply.value);
            if !flags & (IFF_TAP | IFF_VNET_HDR) != 0 {
                let needs = "IFF_TAP, IFF_NO_PI and IFF_VNET_HDR";
                return Err(io::Error::other(format!("it is not a tap opened with {needs}")));
            }
            let size = Header::SIZE as c_int;
            // SAFETY: TUNSETVNETHDRSZ only reads one `c_int`.
            checked(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNSETVNETHDRSZ, &size) })?;
            rustix::io::ioctl_fionbio(&fd, true)?;
            let mut send_buffer: c_int = 0;
            // SAFETY: TUNGETSNDBUF only writes one `c_int`.
            checked(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNGETSNDBUF, &mut send_buffer) })?;
            let batch_writer =
                (send_buffer == c_int::MAX).then(BatchWriter::new).and_then(Result::ok);
            let mut tap = Self {
                fd: fd.into(),
                is_multiqueue: multiqueue,
                readable: false,
                writable: true,
                batch_writer,
            };
            tap.stop();
            Ok(tap)
        };
        fds.into_iter().map(adopt).collect()
    }

    /// The queue's fd, which another process can [adopt](Self::adopt).
    pub fn shared_fd(&self) -> Arc<OwnedFd> {
        self.fd.clone()
    }

    /// Attaches this queue, and enables the offloads that a driver with `features` can receive.
    pub fn attach(&self, features: u64) -> io::Result<()> {
        let flag = |feature: u32, flag| if features & 1 << feature != 0 { flag } else { 0 };
        let tcp = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        let ecn = if tcp != 0 { flag(VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN) } else { 0 };
        let segmentation = tcp | ecn | flag(VIRTIO_NET_F_GUEST_UFO, libc::TUN_F_UFO);
        let offloads = flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | segmentation);
        self.set_queue(libc::IFF_ATTACH_QUEUE)?;
        let fd = self.fd.as_raw_fd();
        let offloads = libc::c_ulong::from(offloads);
        // SAFETY: TUNSETOFFLOAD takes its flags by value.
        Ok(checked(unsafe { libc::ioctl(fd, libc::TUNSETOFFLOAD, offloads) })?)
    }

    /// Detaches this queue of a multiqueue tap, so that frames go to the other queues.
    pub fn detach(&self) {
        // This fails if the queue is already detached, or if the interface is gone.
        let _ = self.set_queue(libc::IFF_DETACH_QUEUE);
    }

    fn set_queue(&self, state: c_int) -> Result<(), Errno> {
        if self.is_multiqueue {
            Ifreq::new_zeroed().send(&self.fd, libc::TUNSETQUEUE, state)?;
        }
        Ok(())
    }
}

/// Broadcasts a RARP request from `mac` through a tap's queue, from which switches learn where that address
/// is. Unlike a gratuitous ARP, it needs no IP address.
pub fn send_rarp(tap: impl AsFd, mac: [u8; 6]) -> io::Result<()> {
    const MIN_FRAME: usize = 60;
    /// The EtherType; Ethernet and IPv4, with the lengths of their addresses; and "request reverse".
    const RARP_REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
    let header = [0; Header::SIZE];
    let mut frame = [&header[..], &[0xff; 6], &mac, &RARP_REQUEST, &mac, &[0; 4], &mac].concat();
    frame.resize(Header::SIZE + MIN_FRAME, 0);
    Ok(rustix::io::write(tap, &frame).map(drop)?)
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Link for Tap {
    fn offloads(&self) -> u64 {
        Self::OFFLOADS
    }

    fn start(&mut self, poller: &Poller, features: u64) -> io::Result<()> {
        self.attach(features)?;
        poller.watch(&self.fd, 0, EventFlags::IN | EventFlags::OUT)
    }

    fn stop(&mut self) {
        self.detach();
        self.readable = false;
        self.writable = true;
    }

    fn on_event(&mut self, events: EventFlags) {
        self.readable |= events != EventFlags::OUT;
        self.writable = true;
    }

    fn can_send(&self) -> bool {
        self.writable
    }

    fn can_receive(&self) -> bool {
        self.readable
    }

    fn send(&mut self, frame: Readable) -> io::Result<()> {
        let sent = frame.write_to(&self.fd);
        self.writable =
            !sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        sent.map(drop)
    }

    fn send_all(&mut self, frames: &[Chain], dropped: &mut dyn FnMut(usize, io::Error)) -> bool {
        let Some(writer) = self.batch_writer.as_mut().filter(|_| frames.len() >= MIN_BATCH) else {
            return false;
        };
        let result = writer.write(self.fd.as_fd(), frames.iter().map(Chain::readable), dropped);
        if result.is_err() {
            // The frames are sent again, one by one. A network may repeat a frame.
            self.batch_writer = None;
        }
        result.is_ok()
    }

    fn receive(&mut self, space: ReceiveSpace) -> io::Result<(Header, usize)> {
        space.read_from(&self.fd).inspect_err(|_| self.readable = false)
    }
}
