//! Refuses to restore a guest onto a disk or pmem image that has changed since its snapshot.
//!
//! The guest's page cache holds the image's old contents, so its next writes would corrupt the image.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use ringlet_devices::image::{Comparison, Image, changed_since_snapshot, copy_sparse};
use ringlet_devices::pmem::Writes;
use ringlet_state::image::{Digest, Fingerprint, Stamp};
use ringlet_state::{decode, encode};

use super::file::{IMAGE_RECEIPTS_NAME, write_receipt};
use super::{Snapshot, Writer};
use crate::config::ScratchDisk;
use crate::device_manager::{Backend, OpenDevice, OpenDevices};
use crate::error::{Error, Result};

const MAX_RECEIPTS: usize = 256;

/// By device id.
pub type Fingerprints = BTreeMap<String, Fingerprint>;

/// What a snapshot is made for.
#[derive(Clone)]
pub enum Purpose {
    /// A restore from any faithful copy of the images.
    Any,
    /// A restore that needs none of the writable images, since the snapshot has them.
    WithDisks,
    /// A warm start, which accepts only the same files, so that they needn't be hashed.
    WarmStart,
    /// A restore right away, while this VM still has its read-only images locked. The scratch disk is
    /// copied into this file.
    Fork(Arc<File>),
}

impl Purpose {
    /// Whether the device's image is copied, and so needs no fingerprint.
    fn copies(&self, device: &OpenDevice) -> bool {
        device.image().is_some_and(|image| {
            let is_wanted = matches!(self, Self::WithDisks) && !image.is_read_only();
            is_wanted || image.is_temporary() || device.id == ScratchDisk::ID
        })
    }
}

fn unreadable(image: &Image) -> impl Fn(io::Error) -> io::Error {
    |error| io::Error::new(error.kind(), format!("can't read {}: {error}", image.path().display()))
}

/// Hashes the images while the guest still runs, so that the pause covers only its last writes.
pub fn read_ahead(devices: &OpenDevices, purpose: &Purpose) -> io::Result<()> {
    if matches!(purpose, Purpose::WarmStart | Purpose::Fork(_)) {
        return Ok(());
    }
    // Nothing tracks which pages of writable pmem change, so that is hashed whole during the pause.
    let is_mapped_for_writing = |device: &OpenDevice| {
        device.pmem.as_ref().is_some_and(|pmem| pmem.image.writes() == Writes::Kept)
    };
    // The first round is long, and the second takes what was written meanwhile.
    for _round in 0..2 {
        let hashed =
            |device: &&OpenDevice| !is_mapped_for_writing(device) && !purpose.copies(device);
        for image in devices.values().filter(hashed).filter_map(OpenDevice::image) {
            image.update_digest().map_err(unreadable(image))?;
        }
    }
    Ok(())
}

/// Copies or fingerprints each image. The guest must be paused, and the devices suspended.
pub fn save(
    devices: &OpenDevices,
    purpose: &Purpose,
    writer: &mut Writer,
) -> io::Result<Fingerprints> {
    let wants_digest = !matches!(purpose, Purpose::WarmStart);
    let mut fingerprints = Fingerprints::new();
    for device in devices.values() {
        let Some(image) = device.image() else { continue };
        if let Purpose::Fork(copy) = purpose {
            if device.id == ScratchDisk::ID {
                copy_sparse(image.file(), image.size(), copy)?;
            }
            continue;
        }
        if purpose.copies(device) {
            writer.add_image(&device.id, image)?;
            continue;
        }
        let fingerprint = match &device.pmem {
            Some(pmem) => pmem.image.fingerprint(wants_digest),
            None => image.fingerprint(wants_digest),
        };
        fingerprints.insert(device.id.clone(), fingerprint.map_err(unreadable(image))?);
    }
    Ok(fingerprints)
}

impl Snapshot {
    /// Fails if the image of one of the `devices`, which are open but not started, has changed.
    pub fn check_images(&self, devices: &OpenDevices) -> Result<()> {
        let checked = devices.values().try_for_each(|device| self.check_image(device));
        checked.map_err(Error::restoring(&self.directory))
    }

    fn check_image(&self, device: &OpenDevice) -> io::Result<()> {
        let role = if device.pmem.is_some() { "the pmem image" } else { "the disk" };
        let Some(fingerprints) = &self.vm.images else {
            return device
                .image()
                .map_or(Ok(()), |image| self.check_times(&device.id, role, image));
        };
        // A disk that a daemon served has its fingerprint in the device's state.
        let Some(saved) = fingerprints.get(&device.id) else { return Ok(()) };
        match (device.image(), &device.backend) {
            (Some(image), _) => {
                if !is_unchanged(image, saved, &self.directory).map_err(unreadable(image))? {
                    return Err(changed_since_snapshot(role, image.path()));
                }
            }
            (None, Backend::Virtio(daemon)) => daemon.expect_image(saved),
            (None, Backend::Vfio(_)) => {}
        }
        Ok(())
    }
}

/// A copy of the image is hashed once. After that, its receipt in `directory` vouches for it.
fn is_unchanged(image: &Image, saved: &Fingerprint, directory: &Path) -> io::Result<bool> {
    let stamp = Stamp::of(image.metadata_at_open());
    let path = directory.join(IMAGE_RECEIPTS_NAME);
    let mut receipts: Vec<(Digest, Stamp)> = Vec::new();
    if stamp != saved.stamp {
        receipts = fs::read(&path).and_then(|bytes| decode(&bytes)).unwrap_or_default();
    }
    let has_receipt = saved.digest.zip(stamp).is_some_and(|receipt| receipts.contains(&receipt));
    let expected = if has_receipt { Fingerprint { stamp, ..*saved } } else { *saved };
    let comparison = image.compare(&expected, stamp)?;
    if let (Comparison::SameContents(Some(stamp)), Some(digest)) = (&comparison, saved.digest) {
        receipts.insert(0, (digest, *stamp));
        receipts.truncate(MAX_RECEIPTS);
        write_receipt(&path, &encode(&receipts));
    }
    Ok(comparison != Comparison::Changed)
}
