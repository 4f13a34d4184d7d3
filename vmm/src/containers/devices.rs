//! The devices of `linux.devices`. A block device of the host becomes a disk of the VM, and a character
//! device that needs no hardware becomes the guest's own.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, ensure};

use super::channel::MAX_FDS;
use super::error::warn_ignored;
use super::pod::SharedDisk;
use super::spec::{Device, Spec};
use crate::Container;

/// The message that starts a container has its disks and its three standard streams.
const MAX_DISKS: usize = MAX_FDS - 3;

/// /dev/null and its kin, kmsg, tty, tun, fuse and loop-control.
fn is_in_every_kernel(device: &Device) -> bool {
    let numbers = (device.major, device.minor);
    matches!(numbers, (1, 3 | 5 | 7 | 8 | 9 | 11) | (5, 0) | (10, 200 | 229 | 237))
}

fn open_disk(Device { major, minor, .. }: &Device, is_writable: bool) -> Result<File> {
    let facts = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/uevent"))?;
    let name = facts.lines().find_map(|line| line.strip_prefix("DEVNAME="));
    let path = format!("/dev/{}", name.ok_or(io::Error::from(io::ErrorKind::NotFound))?);
    let file = File::options().read(true).write(is_writable).open(&path)?;
    let metadata = file.metadata()?;
    ensure!(
        metadata.file_type().is_block_device() && metadata.rdev() == libc::makedev(*major, *minor),
        "{path} is another device"
    );
    Ok(file)
}

/// Adds the nodes to `container`, and opens the disks that they need.
pub fn add(spec: &Spec, mut container: Container) -> Result<(Container, Vec<(SharedDisk, File)>)> {
    let mut disks = Vec::new();
    let mut ignored = Vec::new();
    for device in &spec.linux.devices {
        let &Device { ref path, major, minor, file_mode, uid, gid, .. } = device;
        let mode = file_mode.unwrap_or(0o666) & 0o7777;
        // A privileged container lists all of the host's disks, but has no rule that names one.
        match (&*device.r#type, spec.linux.resources.access_to_disk(major, minor)) {
            ("b", Some(access)) => {
                let is_writable = access.contains('w');
                let serial = format!("{major}:{minor}");
                let file = open_disk(device, is_writable).with_context(|| {
                    format!("can't open the block device {serial} for {}", path.display())
                })?;
                container = container.disk(path, &serial, is_writable, mode, (uid, gid));
                disks.push((SharedDisk { serial, is_writable }, file));
            }
            ("c" | "u", _) if is_in_every_kernel(device) => {
                container = container.character_device(path, (major, minor), mode, (uid, gid))
            }
            _ => ignored.push(path.display().to_string()),
        }
    }
    ensure!(disks.len() <= MAX_DISKS, "a container can have up to {MAX_DISKS} block devices");
    if !ignored.is_empty() {
        warn_ignored(ignored.join(", "), "the host's hardware can't enter a VM");
    }
    Ok((container, disks))
}
