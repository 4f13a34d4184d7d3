//! Shared memory regions in a backend, which asks the frontend to map files into the guest.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_devices::regions::{Mapper, Region, Source, Window};
use ringlet_virtqueue::Memory;
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};
use vhost::vhost_user::{Backend as FrontendChannel, VhostUserFrontendReqHandler};

pub(super) struct RemoteRegions {
    channel: FrontendChannel,
    /// The writable region's ID, and a copy of its mappings in this process, since buffers may lie
    /// in it.
    mirror: Option<(u8, Arc<Window>)>,
    address: Mutex<Option<u64>>,
}

impl RemoteRegions {
    pub(super) fn new(channel: FrontendChannel, regions: &[Region]) -> io::Result<Self> {
        let mirror = match regions.iter().find(|region| region.writable) {
            Some(region) => Some((region.id, Arc::new(Window::new(region.size)?))),
            None => None,
        };
        Ok(Self { channel, mirror, address: Mutex::default() })
    }

    /// Records the guest address of the writable region.
    pub(super) fn set_address(&self, address: u64) {
        *self.address.lock() = Some(address);
    }

    /// Lets buffers in `memory` lie in the writable region.
    pub(super) fn add_to(&self, memory: &Memory) {
        if let Some((id, window)) = &self.mirror {
            memory.place(&(window.clone() as _), self.address(*id));
        }
    }
}

impl Mapper for RemoteRegions {
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        if let Some((_, window)) = self.mirror.as_ref().filter(|(id, _)| *id == region) {
            window.map(range.clone(), source)?;
        }
        let request = VhostUserMMap {
            shmid: region,
            shm_offset: range.start,
            len: range.end - range.start,
            ..Default::default()
        };
        let Some(Source { file, offset: fd_offset, writable }) = source else {
            return self.channel.shmem_unmap(&request).map(drop);
        };
        let flags = if writable { VhostUserMMapFlags::WRITABLE.bits() } else { 0 };
        self.channel.shmem_map(&VhostUserMMap { fd_offset, flags, ..request }, &file).map(drop)
    }

    fn address(&self, region: u8) -> Option<u64> {
        self.mirror.as_ref().filter(|(id, _)| *id == region).and(*self.address.lock())
    }
}
