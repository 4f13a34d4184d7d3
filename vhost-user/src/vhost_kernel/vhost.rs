//! The ioctls of an open vhost device, which serves two virtqueues.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_devices::{Activation, Fault, QueueSetup};
use ringlet_sys::event;
use ringlet_virtqueue::{
    DirtyLog, Layout, Memory, PackedRing, Position, Ring, RingConfig, SplitRing, features,
};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::LOG_ALL;

const VHOST: u32 = 0xaf;
const GET_FEATURES: libc::Ioctl = libc::_IOR::<u64>(VHOST, 0x00);
const SET_FEATURES: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x00);
const SET_OWNER: libc::Ioctl = libc::_IO(VHOST, 0x01);
const SET_MEM_TABLE: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x03);
const SET_LOG_BASE: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x04);
const SET_VRING_NUM: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x10);
const SET_VRING_ADDR: libc::Ioctl = libc::_IOW::<[u64; 5]>(VHOST, 0x11);
const SET_VRING_BASE: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x12);
const GET_VRING_BASE: libc::Ioctl = libc::_IOWR::<[u32; 2]>(VHOST, 0x12);
const SET_VRING_KICK: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x20);
const SET_VRING_CALL: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x21);
const NET_SET_BACKEND: libc::Ioctl = libc::_IOW::<[u32; 2]>(VHOST, 0x30);
const VSOCK_SET_GUEST_CID: libc::Ioctl = libc::_IOW::<u64>(VHOST, 0x60);
const VSOCK_SET_RUNNING: libc::Ioctl = libc::_IOW::<u32>(VHOST, 0x61);

/// `VHOST_VRING_F_LOG`: the kernel marks its writes to the ring in the dirty log.
const LOG_RING: u64 = 1;
const NO_FD: RawFd = -1;
/// Receive and transmit.
const RINGS: [u32; 2] = [0, 1];

pub(super) struct Vhost {
    file: File,
    features: u64,
    /// Keeps the log mapped for as long as the kernel writes to it.
    dirty_log: Mutex<Option<Arc<DirtyLog>>>,
}

/// The two virtqueues from index `first` on, which one vhost device serves.
pub(super) fn rings(activation: &Activation, first: usize) -> Result<[QueueSetup; 2], Fault> {
    let queue = |index: usize| activation.queues.get(index).cloned().flatten();
    let rings = queue(first).zip(queue(first + 1));
    rings.map(Into::into).ok_or(Fault::Driver("a required queue is not set up"))
}

impl Vhost {
    /// Opens `/dev/{name}` and becomes its owner.
    pub fn open(name: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/dev/{name}"));
        let file = file.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "join the group that owns it".into(),
                _ => format!("root can load its driver with `modprobe {name}`"),
            };
            io::Error::new(error.kind(), format!("/dev/{name}: {error}; {advice}"))
        })?;
        let vhost = Self { file, features: 0, dirty_log: Mutex::default() };
        vhost.ioctl(SET_OWNER, 0u64)?;
        Ok(Self { features: vhost.ioctl(GET_FEATURES, 0)?, ..vhost })
    }

    fn ioctl<T: FromBytes + IntoBytes>(
        &self,
        request: libc::Ioctl,
        mut argument: T,
    ) -> io::Result<T> {
        self.ioctl_bytes(request, argument.as_mut_bytes()).map(|()| argument)
    }

    fn ioctl_bytes(&self, request: libc::Ioctl, argument: &mut [u8]) -> io::Result<()> {
        assert!(argument.len() >= (request >> 16 & 0x3fff) as usize);
        // SAFETY: the argument has at least the size that the request encodes, and a memory table
        // has as many regions as its count says. Addresses in the argument are guest memory, which
        // each session keeps mapped until its virtqueues have stopped.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, argument.as_mut_ptr()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// The features to offer: those of the layout `ring` and of `device_features` that the kernel
    /// supports.
    pub fn offer(&self, ring: Layout, device_features: u64) -> u64 {
        self.features & (ring.offered_features() | device_features)
    }

    /// Gives the kernel the features, the memory table and the virtqueues, which must be stopped.
    pub fn prepare(
        &self,
        memory: &Memory,
        accepted: u64,
        rings: &[QueueSetup; 2],
    ) -> Result<(), Fault> {
        self.set_features(memory, accepted)?;
        // A `vhost_memory`: the count, then each region's guest address, size, host address and flags.
        let mut table = vec![memory.mapping().num_regions() as u64];
        for region in memory.mapping().iter() {
            table.extend([region.start_addr().0, region.len(), region.as_ptr().addr() as u64, 0]);
        }
        self.ioctl_bytes(SET_MEM_TABLE, table.as_mut_bytes())?;

        for (index, QueueSetup { ring, position, kick, interrupt, .. }) in (0..).zip(rings) {
            // Creating a ring checks its addresses, and gives the initial position of a new one.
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
            self.ioctl(SET_VRING_NUM, [index, ring.size.into()])?;
            self.set_ring_addresses(memory, index, ring)?;
            self.ioctl(SET_VRING_BASE, [index, base])?;
            self.ioctl(SET_VRING_CALL, [index, interrupt.as_raw_fd() as u32])?;
            self.ioctl(SET_VRING_KICK, [index, kick.as_raw_fd() as u32])?;
        }
        Ok(())
    }

    /// Also turns logging on or off, according to whether the memory has a dirty log.
    fn set_features(&self, memory: &Memory, accepted: u64) -> io::Result<()> {
        let log = memory.dirty_log();
        let mut features = accepted & self.features;
        let mut kept_log = self.dirty_log.lock();
        if let Some(log) = &log {
            self.ioctl(SET_LOG_BASE, log.region().as_ptr().addr() as u64)?;
            *kept_log = Some(log.clone());
            features |= LOG_ALL;
        }
        self.ioctl(SET_FEATURES, features).map(drop)
    }

    /// The ring must have been checked.
    fn set_ring_addresses(&self, memory: &Memory, index: u32, ring: &RingConfig) -> io::Result<()> {
        let [descriptors, device, driver] = [ring.descriptors, ring.device_area, ring.driver_area]
            .map(|address| {
                let host = memory.mapping().get_host_address(GuestAddress(address));
                host.expect("it was checked").addr() as u64
            });
        let flags = if memory.dirty_log().is_some() { LOG_RING } else { 0 };
        let index_and_flags = u64::from(index) | flags << 32;
        let addresses = [index_and_flags, descriptors, device, driver, ring.device_area];
        self.ioctl(SET_VRING_ADDR, addresses).map(drop)
    }

    /// See [`Active::follow_dirty_log`](ringlet_devices::Active::follow_dirty_log).
    pub fn follow_dirty_log(
        &self,
        memory: &Memory,
        accepted: u64,
        rings: &[QueueSetup; 2],
    ) -> io::Result<()> {
        self.set_features(memory, accepted)?;
        for (index, setup) in (0..).zip(rings) {
            self.set_ring_addresses(memory, index, &setup.ring)?;
        }
        *self.dirty_log.lock() = memory.dirty_log();
        Ok(())
    }

    /// Kicks the virtqueues after a start, since the kernel drops kicks that arrive while they are
    /// stopped.
    pub fn kick(rings: &[QueueSetup; 2]) -> io::Result<()> {
        rings.iter().try_for_each(|ring| event::signal(&ring.kick))
    }

    /// The positions of the stopped virtqueues, which have no request in flight.
    pub fn positions(&self, accepted: u64) -> io::Result<[Option<Position>; 2]> {
        let [receive, transmit] = RINGS.map(|index| {
            let [_, base] = self.ioctl(GET_VRING_BASE, [index, 0])?;
            let next_used = if accepted & features::PACKED == 0 { base } else { base >> 16 } as u16;
            io::Result::Ok(Some(Position { next_available: base as u16, next_used }))
        });
        Ok([receive?, transmit?])
    }

    /// Makes the kernel release the eventfds of the stopped virtqueues.
    pub fn release(&self) -> io::Result<()> {
        for index in RINGS {
            self.ioctl(SET_VRING_KICK, [index, NO_FD as u32])?;
            self.ioctl(SET_VRING_CALL, [index, NO_FD as u32])?;
        }
        Ok(())
    }

    /// Starts vhost-net on a tap, or stops it.
    pub fn set_tap(&self, tap: Option<RawFd>) -> io::Result<()> {
        let set =
            |index| self.ioctl(NET_SET_BACKEND, [index, tap.unwrap_or(NO_FD) as u32]).map(drop);
        let [receive, transmit] = RINGS.map(set);
        receive.and(transmit)
    }

    pub fn set_guest_cid(&self, cid: u32) -> io::Result<()> {
        self.ioctl(VSOCK_SET_GUEST_CID, u64::from(cid)).map(drop)
    }

    /// Starts or stops vhost-vsock.
    pub fn set_running(&self, is_running: bool) -> io::Result<()> {
        self.ioctl(VSOCK_SET_RUNNING, u32::from(is_running)).map(drop)
    }
}
