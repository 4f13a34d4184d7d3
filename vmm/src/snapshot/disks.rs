//! The images that a snapshot has in its own file: temporary ones, and on request all writable ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use ringlet_devices::image::{Image, ImageOptions, copy_range, data_ranges};
use ringlet_state::snapshot::StoredImage;
use ringlet_sys::MIN_PAGE_SIZE;

use super::file::damaged;
use super::{Snapshot, Writer};
use crate::config::{ScratchDisk, Source, VmConfig};
use crate::device_manager::temporary_file;
use crate::error::{Error, Result};

impl Writer {
    /// Stores the image of the device `id`. This must follow [`add_memory`](Self::add_memory), in the
    /// same pause.
    pub fn add_image(&mut self, id: &str, image: &Image) -> io::Result<()> {
        let mut extents = Vec::new();
        for range in data_ranges(image.file(), image.size())? {
            let len = range.end - range.start;
            // Only whole blocks can be shared.
            let (file, offset) = self.draft.reserve_for_image(len.next_multiple_of(MIN_PAGE_SIZE));
            extents.push([range.start, len, offset]);
            copy_range(image.file(), range, file, offset)?;
        }
        self.images.insert(id.into(), StoredImage { len: image.size(), extents });
        Ok(())
    }
}

impl Snapshot {
    /// Makes the empty `file` a copy of a stored image.
    fn extract(&self, image: &StoredImage, file: &File) -> io::Result<()> {
        file.set_len(image.len)?;
        for &[start, len, offset] in &image.extents {
            let end = offset.saturating_add(len);
            if start.saturating_add(len) > image.len || offset < self.image_area.start {
                return Err(damaged("a disk's extent is impossible"));
            }
            if end > self.image_area.end {
                return Err(damaged("a disk's extent lies outside the file"));
            }
            copy_range(self.chain.own_file(), offset..end, file, start)?;
        }
        Ok(())
    }

    fn temporary_copy(&self, id: &str, image: &StoredImage) -> Result<File> {
        // Beside the snapshot, the copy can share its blocks. The snapshot may be read-only, though.
        if id != ScratchDisk::ID
            && let Ok(file) = tempfile::tempfile_in(&self.directory)
        {
            self.extract(image, &file).map_err(Error::restoring(&self.directory))?;
            return Ok(file);
        }
        temporary_file(|file| self.extract(image, file))
    }

    /// Creates the file that a user has named for a stored image. A file that is there already must
    /// have the same contents.
    fn copy_to(&self, image: &StoredImage, path: &Source) -> io::Result<()> {
        let directory = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
        if !path.exists() {
            let copy = tempfile::NamedTempFile::new_in(directory)?;
            self.extract(image, copy.as_file())?;
            copy.as_file().sync_all()?;
            copy.persist_noclobber(&**path)?;
            return File::open(directory)?.sync_all();
        }
        let copy = tempfile::tempfile_in(&self.directory).or_else(|_| tempfile::tempfile())?;
        self.extract(image, &copy)?;
        let options = ImageOptions { read_only: true, raw: true, ..Default::default() };
        let [given, stored] = [File::open(&**path)?, copy].map(|file| {
            let image = Image::adopt(file, path, options)?;
            io::Result::Ok((image.size(), image.read_digest()?))
        });
        if given? != stored? {
            return Err(io::Error::other(format!(
                "{} differs from the snapshot's own copy of that image; give a path that doesn't \
                 exist yet, which gets that copy",
                path.display()
            )));
        }
        Ok(())
    }

    /// Gives each device of `config` its stored image. Returns the temporary copies, by device id.
    pub fn restore_images(&self, config: &VmConfig) -> Result<BTreeMap<String, File>> {
        let mut copies = BTreeMap::new();
        for (id, image) in &self.images {
            match config.lasting_image(id) {
                Some(path) => {
                    self.copy_to(image, path).map_err(Error::restoring(&self.directory))?
                }
                None => drop(copies.insert(id.clone(), self.temporary_copy(id, image)?)),
            }
        }
        Ok(copies)
    }
}
