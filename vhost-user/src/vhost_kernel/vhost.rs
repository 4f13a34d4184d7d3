//! An open vhost device, which has two rings.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use ringlet_devices::{Activation, Fault, QueueSetup};
use ringlet_sys::event;
use ringlet_virtqueue::{Layout, Memory, PackedRing, Position, Ring, SplitRing, features};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::{FromBytes, IntoBytes};

const VHOST: u32 = 0xaf;
const GET_FEATURES: libc::Ioctl = libc::_IOR::<u64>(VHOST, 0x00);
const SET_FEATURES: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x00);
const SET_OWNER: libc::Ioctl = libc::_IO(VHOST, 0x01);
const SET_MEM_TABLE: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x03);
const SET_VRING_NUM: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x10);
const SET_VRING_ADDR: libc::Ioctl = libc::_IOW::<[u64; 5]>(VHOST, 0x11);
const SET_VRING_BASE: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x12);
const GET_VRING_BASE: libc::Ioctl = libc::_IOWR::<[u32; 2]>(VHOST, 0x12);
const SET_VRING_KICK: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x20);
const SET_VRING_CALL: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x21);
const NET_SET_BACKEND: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x30);
const VSOCK_SET_GUEST_CID: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x60);
const VSOCK_SET_RUNNING: libc::Ioctl = libc::_IOW::<u32>(VHOST, 0x61);

const NO_FILE: RawFd = -1;
/// Receive and transmit.
const RINGS: [u32; 2] = [0, 1];

pub(super) struct Vhost {
    file: File,
    features: u64,
}

/// What one device is to serve.
pub(super) fn rings(activation: &Activation, first: usize) -> Result<[QueueSetup; 2], Fault> {
    let queue = |index: usize| activation.queues.get(index).cloned().flatten();
    let rings = queue(first).zip(queue(first + 1));
    rings.map(Into::into).ok_or(Fault::Driver("a required queue is not set up"))
}

impl Vhost {
    /// `name` is that of its file in `/dev`.
    pub fn open(name: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/dev/{name}"));
        let file = file.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "join the group that owns it".into(),
                _ => format!("root can load its driver with `modprobe {name}`"),
            };
            io::Error::new(error.kind(), format!("/dev/{name}: {error}; {advice}"))
        })?;
        let vhost = Self { file, features: 0 };
        vhost.call(SET_OWNER, 0u64)?;
        Ok(Self { features: vhost.call(GET_FEATURES, 0)?, ..vhost })
    }

    fn call<T: FromBytes + IntoBytes>(
        &self,
        request: libc::Ioctl,
        mut argument: T,
    ) -> io::Result<T> {
        self.call_with(request, argument.as_mut_bytes()).map(|()| argument)
    }

    fn call_with(&self, request: libc::Ioctl, argument: &mut [u8]) -> io::Result<()> {
        assert!(argument.len() >= (request >> 16 & 0x3fff) as usize);
        // SAFETY: the argument is as large as the request says, and a table as its count says. The
        // addresses in it are guest memory, which those who start the rings keep until they stop.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, argument.as_mut_ptr()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// Those that it has of the ring's features, and of the device's `own`.
    pub fn offer(&self, ring: Layout, own: u64) -> u64 {
        self.features & (ring.offered_features() | own)
    }

    /// Gets stopped rings ready, which are at their setups' positions.
    pub fn prepare(
        &self,
        memory: &Memory,
        accepted: u64,
        rings: &[QueueSetup; 2],
    ) -> Result<(), Fault> {
        self.call(SET_FEATURES, accepted & self.features)?;
        let regions = memory.mapping().iter();
        let regions =
            regions.flat_map(|it| [it.start_addr().0, it.len(), it.as_ptr().addr() as u64, 0]);
        let mut table: Vec<_> =
            [memory.mapping().num_regions() as u64].into_iter().chain(regions).collect();
        self.call_with(SET_MEM_TABLE, table.as_mut_bytes())?;

        for (index, QueueSetup { ring, position, kick, interrupt, .. }) in (0..).zip(rings) {
            // Our own rings check the addresses, and know where a new one begins.
            let base = match Layout::negotiated(accepted) {
                Layout::Packed => {
                    let at = PackedRing::new(memory, ring, accepted, *position)?.position();
                    u32::from(at.next_available) | u32::from(at.next_used) << 16
                }
                Layout::Split => SplitRing::new(memory, ring, accepted, *position)?
                    .position()
                    .next_available
                    .into(),
            };
            let [descriptors, device, driver] =
                [ring.descriptors, ring.device_area, ring.driver_area].map(|it| {
                    memory
                        .mapping()
                        .get_host_address(GuestAddress(it))
                        .expect("it was checked")
                        .addr() as u64
                });
            self.call(SET_VRING_NUM, [index, ring.size.into()])?;
            self.call(SET_VRING_ADDR, [index.into(), descriptors, device, driver, 0])?;
            self.call(SET_VRING_BASE, [index, base])?;
            self.call(SET_VRING_CALL, [index, interrupt.as_raw_fd() as u32])?;
            self.call(SET_VRING_KICK, [index, kick.as_raw_fd() as u32])?;
        }
        Ok(())
    }

    /// A kick that came while the rings were stopped has been dropped.
    pub fn kick(rings: &[QueueSetup; 2]) -> io::Result<()> {
        rings.iter().try_for_each(|ring| event::signal(&ring.kick))
    }

    /// Where the stopped rings are. Every request that was taken is then complete.
    pub fn positions(&self, accepted: u64) -> io::Result<[Option<Position>; 2]> {
        let [receive, transmit] = RINGS.map(|index| {
            let [_, base] = self.call(GET_VRING_BASE, [index, 0])?;
            let next_used = if accepted & features::PACKED == 0 { base } else { base >> 16 } as u16;
            io::Result::Ok(Some(Position { next_available: base as u16, next_used }))
        });
        Ok([receive?, transmit?])
    }

    /// Has stopped rings let go of their eventfds.
    pub fn release(&self) -> io::Result<()> {
        let mut requests =
            RINGS.into_iter().flat_map(|it| [(SET_VRING_KICK, it), (SET_VRING_CALL, it)]);
        requests
            .try_for_each(|(request, index)| self.call(request, [index, NO_FILE as u32]).map(drop))
    }

    /// Starts vhost-net on a tap, or stops it.
    pub fn set_tap(&self, tap: Option<RawFd>) -> io::Result<()> {
        let set =
            |index| self.call(NET_SET_BACKEND, [index, tap.unwrap_or(NO_FILE) as u32]).map(drop);
        let [receive, transmit] = RINGS.map(set);
        receive.and(transmit)
    }

    pub fn set_guest_cid(&self, cid: u32) -> io::Result<()> {
        self.call(VSOCK_SET_GUEST_CID, u64::from(cid)).map(drop)
    }

    /// Starts or stops vhost-vsock.
    pub fn set_running(&self, is_running: bool) -> io::Result<()> {
        self.call(VSOCK_SET_RUNNING, u32::from(is_running)).map(drop)
    }
}
