//! The scratch disk.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ringlet_devices::block::{self, Block};
use ringlet_devices::image::{Image, ImageOptions};

use super::{DeviceEvent, DeviceOpener};
use crate::config::{ScratchDisk, VmConfig};
use crate::device_manager::OpenDevices;
use crate::error::{Context, Error, Result};
use crate::guest::{self, ext4};

/// Not `/tmp`, which is often in memory.
fn temporary_directory() -> PathBuf {
    std::env::var_os("TMPDIR").filter(|path| !path.is_empty()).unwrap_or("/var/tmp".into()).into()
}

/// A file with no name, which vanishes however this process ends.
pub fn temporary_file(fill: impl FnOnce(&File) -> io::Result<()>) -> Result<File> {
    let directory = temporary_directory();
    let file = tempfile::tempfile_in(&directory).and_then(|file| fill(&file).map(|()| file));
    file.map_err(|source| Error::TemporaryDisk { directory, source })
}

/// Empties the scratch disk of a guest that will boot, instead of being restored as planned.
pub fn reset_scratch_disk(devices: &OpenDevices, config: &VmConfig) -> Result<()> {
    let device = devices.values().find(|device| device.id == ScratchDisk::ID);
    let (Some(image), Some(disk)) = (device.and_then(|device| device.image()), &config.scratch)
    else {
        return Ok(());
    };
    let file = image.file();
    let reset = file.set_len(0).and_then(|()| ext4::format(file, disk.size, disk.has_journal));
    reset.context("empty the scratch disk")
}

impl DeviceOpener {
    /// Call this after adding the root.
    pub fn add_scratch_disk(&mut self, disk: &ScratchDisk) -> Result<()> {
        const ROLE: &str = "the scratch disk";
        let options = ImageOptions { raw: true, ..Default::default() };
        let image = match (self.restored_image(ScratchDisk::ID, options), &disk.path) {
            (Some(image), _) => image?,
            (None, Some(path)) => self.open_image(ScratchDisk::ID, ROLE, path, options)?,
            (None, None) => {
                let file = temporary_file(|file| ext4::format(file, disk.size, disk.has_journal))?;
                adopt_temporary(file, options)?
            }
        };
        let directory: PathBuf = match &disk.path {
            Some(path) => path.parent().unwrap_or(Path::new("")).into(),
            None => temporary_directory(),
        };
        // The guest's programs were told long ago that their writes had succeeded. If the guest went on,
        // they would read zeroes.
        let events = self.events.clone();
        let on_full = move |source| {
            events(DeviceEvent::Failed(Error::HostFull { directory: directory.clone(), source }))
        };
        let block =
            Block::new(image, block::Options::default()).context("open the scratch disk")?;
        self.add(ScratchDisk::ID, block.on_full(on_full))?;
        self.drivers.push(guest::DISK_DRIVER);
        let setup = self.agent_setup.as_mut().expect("the root was added");
        setup.add_scratch_disk(self.disk_count, disk.has_journal);
        Ok(())
    }

    /// The temporary copy that the device `id` gets of its image in a snapshot.
    pub(super) fn restored_image(
        &mut self,
        id: &str,
        options: ImageOptions,
    ) -> Option<Result<Image>> {
        Some(adopt_temporary(self.restored_images.remove(id)?, options))
    }
}

fn adopt_temporary(file: File, options: ImageOptions) -> Result<Image> {
    let image = Image::adopt(file, "a temporary disk".as_ref(), options);
    image.map(Image::into_temporary).context("open a temporary disk")
}
