//! The memslots of pmem images.
#![allow(unsafe_code)]

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ringlet_devices::pmem::{MappedImage, Writes};
use ringlet_virtqueue::DeviceMemory;

use super::memslots::{HostRange, MemslotId, Memslots};
use crate::error::{Error, Result};

/// KVM treats a page that a file can't provide as an asynchronous page fault, and has the guest
/// retry for ever. So a vCPU checks the images whenever it has used this much CPU time. Counting
/// CPU time wakes no idle guest.
pub const PMEM_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A pmem image and its guest physical address.
#[derive(Clone)]
pub struct PmemRange {
    pub path: PathBuf,
    pub address: u64,
    pub image: Arc<MappedImage>,
}

impl PmemRange {
    pub fn end(&self) -> u64 {
        self.address + self.image.size()
    }
}

pub struct PmemMemslot {
    range: PmemRange,
    id: MemslotId,
}

impl PmemMemslot {
    pub fn new(memslots: &Memslots, range: &PmemRange) -> io::Result<Self> {
        let PmemRange { address, image, .. } = range;
        let read_only = image.writes() == Writes::Refused;
        let host = HostRange { address: image.start(), size: image.size(), read_only };
        // SAFETY: from the next line on, the guest's memory holds the image until the memslot is
        // deleted. That memory outlives the VM.
        let id = unsafe { memslots.create(*address, host) }?;
        memslots.memory().place(&(image.clone() as _), Some(*address));
        Ok(Self { range: range.clone(), id })
    }

    pub fn remove(self, memslots: &Memslots) {
        if memslots.delete(&self.id).is_ok() {
            memslots.memory().place(&(self.range.image as _), None);
        }
    }

    /// The memslot, if the guest's writes to it exist only in this process.
    pub fn if_private(&self) -> Option<&MemslotId> {
        (self.range.image.writes() == Writes::Discarded).then_some(&self.id)
    }

    pub fn expect_writes(&self) {
        self.range.image.expect_writes();
    }

    pub fn check(&self) -> Result<()> {
        let PmemRange { path, image, .. } = &self.range;
        image.check().map_err(|source| Error::ImageLost { path: path.clone(), source })
    }
}
