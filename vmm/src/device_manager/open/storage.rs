//! Disks, shares and the root file system.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use ringlet_devices::block::{self, Block, DiskFormat};
use ringlet_devices::fs::{self, Access, Filter, Fs, IdMap};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_devices::pmem::{MappedImage, Writes};
use ringlet_devices::vsock::Forward;
use ringlet_vhost_user::frontend::Kind;
use rustix::process::{getegid, geteuid};

use super::{DeviceEvent, DeviceOpener};
use crate::config::{
    Backend, Cache, Disk, ImageFormat, LockGranularity, Owners, Root, Share, Source, Target,
    VmConfig,
};
use crate::error::{Error, Result, invalid};
use crate::guest::{self, AgentSetup};
use crate::{host, kernel};

const SHARE: &str = "a shared directory";
const ROOT: &str = "the root";
const ROOT_ID: &str = "__root";

fn fs_options(share: &Share) -> io::Result<fs::Options> {
    let owners = share.owners.unwrap_or_default();
    let mut users = IdMap::new(&share.users).map_err(io::Error::other)?;
    let mut groups = IdMap::new(&share.groups).map_err(io::Error::other)?;
    // Commands run as root, and programs such as git expect to own the files that they work on.
    if owners == Owners::Virtual
        && share.mount_point.is_some()
        && share.users.is_empty()
        && share.groups.is_empty()
    {
        let (uid, gid) = if share.keeps_ids { host::user_ids() } else { (0, 0) };
        users = IdMap::with_alias(geteuid().as_raw(), uid);
        groups = IdMap::with_alias(getegid().as_raw(), gid);
    }
    Ok(fs::Options {
        access: if share.is_served_read_only() { Access::ReadOnly } else { Access::ReadWrite },
        cache: match share.cache_mode() {
            _ if share.is_overlay => fs::Cache::Layer,
            Cache::Never => fs::Cache::Never,
            Cache::Auto => fs::Cache::Auto(share.timeout.unwrap_or(fs::DEFAULT_TIMEOUT)),
            Cache::Always => fs::Cache::Always,
            Cache::Shared => fs::Cache::Shared,
        },
        owners: match owners {
            Owners::Virtual => fs::Owners::Virtual,
            Owners::Real => fs::Owners::Real,
        },
        writeback: share.writeback,
        xattr: true,
        window: share.window,
        users,
        groups,
        queues: share.queues,
        queue_size: share.queue_size,
        ..Default::default()
    })
}

/// RHEL's kernel has no virtio-pmem. A kernel that has yet to be downloaded has it.
fn kernel_has_pmem(config: &VmConfig) -> bool {
    let kernel = config.payload.kernel.as_deref().map(Path::to_owned).or_else(kernel::at_hand);
    kernel.is_none_or(|kernel| ringlet_kernel::modules(&kernel, &guest::PMEM_DRIVERS).is_ok())
}

impl DeviceOpener {
    /// Opens the image of the device `id`: its temporary copy if it has one, and otherwise `path`.
    pub(super) fn open_image(
        &mut self,
        id: &str,
        role: &'static str,
        path: &Source,
        options: ImageOptions,
    ) -> Result<Image> {
        if let Some(copy) = self.restored_image(id, options) {
            return copy;
        }
        let file = match self.inheritance.images.remove(id) {
            Some(file) => Some(file),
            None => path.duplicate_fd().map_err(Error::unusable(role, path))?,
        };
        let image = match file {
            Some(file) => Image::adopt(file, path, options),
            None => Image::open(path, options),
        };
        image.map_err(|error| Error::unusable(role, path)(error.into()))
    }

    /// A new disk's format and serial number are written to its config.
    pub fn add_disk(&mut self, disk: &mut Disk) -> Result<()> {
        if !self.is_restore {
            disk.choose_format();
        }
        if disk.is_permanent {
            self.permanent_disks.insert(disk.id.clone());
        }
        match disk.backend()? {
            Backend::VhostUser(socket) => {
                let remote = self.connect(&disk.id, socket, Kind::Block { queues: disk.queues })?;
                self.add_remote(
                    &disk.id,
                    remote.with_queue_size(disk.queue_size, block::QUEUE_SIZE),
                )?;
            }
            Backend::InProcess(path) => disk.serial = self.add_local_disk(disk, path)?,
        }
        self.drivers.push(guest::DISK_DRIVER);
        self.disk_count += 1;
        Ok(())
    }

    /// Returns the disk's serial number.
    fn add_local_disk(&mut self, disk: &Disk, path: &Source) -> Result<Option<String>> {
        const ROLE: &str = "a disk";
        let options = ImageOptions {
            read_only: disk.read_only,
            direct: disk.direct,
            // A saved guest may have written anything to its raw image's first sectors.
            raw: disk.format.is_some() || self.is_restore,
            locks_byte_range: disk.lock_granularity == LockGranularity::ByteRange,
            starts_released: false,
        };
        let image = self.open_image(&disk.id, ROLE, path, options)?;
        let serial = disk.serial.clone().or((!self.is_restore).then(|| image.default_serial()));
        let options = block::Options {
            queues: disk.queues,
            queue_size: disk.queue_size,
            serial: serial.clone().unwrap_or_default(),
            format: match disk.format {
                Some(ImageFormat::Qcow2) => DiskFormat::qcow2(path, disk.backing_files),
                Some(ImageFormat::Raw) | None => DiskFormat::Raw,
            },
            limiter: self.rate_limiters.for_disk(disk),
        };
        let block = Block::new(image, options).map_err(Error::unusable(ROLE, path))?;
        let resizable = block.disk();
        self.add(&disk.id, block)?.disk = Some(resizable);
        Ok(serial)
    }

    pub fn add_share(&mut self, share: &Share) -> Result<()> {
        match (share.backend()?, share.target()?) {
            (Backend::VhostUser(socket), Target::Tag(tag)) => {
                let kind = Kind::Fs { tag: tag.into(), queues: share.queues };
                let remote = self.connect(&share.id, socket, kind)?;
                self.add_remote(&share.id, remote.with_queue_size(share.queue_size, fs::QUEUE_SIZE))
            }
            (Backend::InProcess(path), Target::Tag(tag)) => {
                self.serve(share, tag, path, Filter::hiding(share.patterns()?))
            }
            (Backend::InProcess(path), Target::MountPoint(target)) => {
                self.add_mounted_share(share, path, target)
            }
            (Backend::VhostUser(_), Target::MountPoint(_)) => {
                invalid!("a daemon's share has a tag, and no mount point")
            }
        }
    }

    /// Shares a directory, a single file or a socket, for the agent to mount.
    fn add_mounted_share(&mut self, share: &Share, path: &Path, target: &Path) -> Result<()> {
        let setup = self.agent_setup.as_mut().expect("the configuration was checked");
        let kind = path.metadata().map_err(Error::unusable(SHARE, path))?.file_type();
        if kind.is_dir() {
            let tag = setup.mount_share(share, None, target);
            return self.serve(share, &tag, path, Filter::hiding(share.patterns()?));
        }
        if !share.hidden.is_empty() {
            invalid!("{} is no directory, and so has nothing to hide", path.display());
        }
        if share.is_overlay {
            invalid!("only a directory can have an overlay, unlike {path:?}");
        }
        if kind.is_socket() {
            let port = setup.mount_socket(target);
            self.shared_sockets.push(Forward::ToHost { port, path: path.into() });
            return Ok(());
        }
        let file = path.canonicalize().map_err(Error::unusable(SHARE, path))?;
        let (true, Some(directory), Some(name)) = (kind.is_file(), file.parent(), file.file_name())
        else {
            invalid!("only a directory, a regular file or a socket can be shared, unlike {path:?}");
        };
        let tag = setup.mount_share(share, Some(name), target);
        self.serve(share, &tag, directory, Filter::Only(name.into()))
    }

    fn serve(&mut self, share: &Share, tag: &str, directory: &Path, filter: Filter) -> Result<()> {
        let open = |options| self.open_fs(tag, directory, fs::Options { filter, ..options });
        let fs = fs_options(share).and_then(open).map_err(Error::unusable(SHARE, directory))?;
        self.add_fs(&share.id, fs)
    }

    fn open_fs(&self, tag: &str, directory: &Path, mut options: fs::Options) -> io::Result<Fs> {
        if self.has_agent {
            let events = self.events.clone();
            options.agent = Some(Arc::new(move |request| events(DeviceEvent::AskAgent(request))));
        }
        options.refuses_changes = self.is_warm_start;
        Fs::new(tag, directory, options)
    }

    fn add_fs(&mut self, id: &str, fs: Fs) -> Result<()> {
        self.rules.extend(fs.rules());
        let locks = fs.locks();
        locks.inherit(self.inheritance.locks.remove(id).unwrap_or_default());
        self.add(id, fs)?.host_ends.share_locks = Some(locks);
        Ok(())
    }

    /// Call this after adding disks and pmem, so that their names in the guest don't depend on the root.
    pub fn add_root(&mut self, root: &Root, config: &VmConfig) -> Result<()> {
        let (directory, access) = match root {
            Root::Host => (Path::new("/"), Access::Partial(guest::host_view().into())),
            Root::Directory(directory) => (&**directory, Access::ReadOnly),
            Root::Image(path) => return self.add_root_image(&Source::from_path(path), config),
        };
        let options = fs::Options { access, cache: fs::Cache::Layer, ..Default::default() };
        let fs = self.open_fs(guest::ROOT_TAG, directory, options);
        self.add_fs(ROOT_ID, fs.map_err(Error::unusable(ROOT, directory))?)?;
        self.agent_setup = Some(AgentSetup::on_shared_root(*root == Root::Host));
        Ok(())
    }

    fn add_root_image(&mut self, path: &Source, config: &VmConfig) -> Result<()> {
        let options = ImageOptions { read_only: true, ..Default::default() };
        let image = self.open_image(ROOT_ID, ROOT, path, options)?;
        let unusable = Error::unusable(ROOT, path);
        let file_system = guest::identify(image.file()).map_err(&unusable)?;
        let is_affordable =
            self.pmem_allocator().ram_overhead_with(image.size()) <= self.ram_size / 8;
        // With DAX, a buffer that a program takes from its own binary lies in pmem, so every device
        // must be able to reach that.
        let prefers_pmem = file_system.suits_dax
            && is_affordable
            && !config.has_device_that_sees_only_ram()
            && kernel_has_pmem(config);
        let known = self.placement.devices.get(ROOT_ID);
        if known.map_or(prefers_pmem, |known| known.pmem.is_some()) {
            self.agent_setup = Some(AgentSetup::on_pmem(config.pmem.len(), &file_system));
            let image = MappedImage::new(image, None, Writes::Refused).map_err(unusable)?;
            self.add_mapped_image(ROOT_ID, path, image)?;
        } else {
            self.agent_setup = Some(AgentSetup::on_disk(self.disk_count, &file_system));
            self.disk_count += 1;
            self.add(ROOT_ID, Block::new(image, Default::default()).map_err(unusable)?)?;
            self.drivers.push(guest::DISK_DRIVER);
        }
        Ok(())
    }
}
