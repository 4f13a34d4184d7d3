//! The config in a snapshot: what a restored VM inherits from it, and what it may change.

use std::io;
use std::os::fd::OwnedFd;

use super::{Connection, Console, Disk, ImageFormat, Network, Pmem, Share, Source, VmConfig};
use crate::arch::layout::MIB;
use crate::error::{Result, invalid};

/// A kind of device of which a restore replaces either all or none.
trait Replaceable {
    const PLURAL: &str;

    fn id_mut(&mut self) -> &mut String;

    /// Whether the saved VM was given this device as an fd, which no snapshot can hold.
    fn has_lost_fd(&self) -> bool;
}

impl Replaceable for Disk {
    const PLURAL: &str = "disks";

    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }

    fn has_lost_fd(&self) -> bool {
        !self.is_temporary && self.path.as_ref().is_some_and(Source::is_lost_fd)
    }
}

impl Replaceable for Pmem {
    const PLURAL: &str = "pmem images";

    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }

    fn has_lost_fd(&self) -> bool {
        !self.is_temporary && self.path.is_lost_fd()
    }
}

impl Replaceable for Share {
    const PLURAL: &str = "shares";

    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }

    fn has_lost_fd(&self) -> bool {
        self.path.as_ref().is_some_and(Source::is_lost_fd)
    }
}

impl Replaceable for Network {
    const PLURAL: &str = "networks";

    fn id_mut(&mut self) -> &mut String {
        &mut self.id
    }

    fn has_lost_fd(&self) -> bool {
        matches!(self.connection(), Connection::TapFds([]))
    }
}

/// Inherits the `saved` devices if none are `given`. Otherwise the given devices inherit their ids.
fn inherit_list<T: Replaceable>(given: &mut Vec<T>, mut saved: Vec<T>) -> Result<()> {
    let name = T::PLURAL;
    if given.is_empty() {
        if saved.iter().any(T::has_lost_fd) {
            invalid!("the snapshot's {name} came as file descriptors; give them again");
        }
        *given = saved;
        return Ok(());
    }
    if given.len() != saved.len() {
        invalid!(
            "the snapshot's {name} number {}, not {}; give all or none",
            saved.len(),
            given.len()
        );
    }
    for (given, saved) in given.iter_mut().zip(&mut saved) {
        inherit_id(given.id_mut(), saved.id_mut())?;
    }
    Ok(())
}

fn inherit_id(given: &mut String, saved: &str) -> Result<()> {
    if !given.is_empty() && given != saved {
        invalid!("the snapshot's device in the place of {given:?} is {saved:?}; leave out the id");
    }
    *given = saved.into();
    Ok(())
}

impl VmConfig {
    /// The config as a snapshot stores it. Each share's kind of owners is spelled out, since the
    /// files on the host depend on it, and so must not follow a change of the default.
    pub(crate) fn for_snapshot(&self) -> Self {
        let mut config = self.clone();
        for share in config.shares.iter_mut().filter(|share| share.socket.is_none()) {
            share.owners.get_or_insert_default();
        }
        config
    }

    /// Records that a snapshot has the images of the devices for which `is_stored` holds.
    pub(crate) fn mark_stored_images(&mut self, is_stored: impl Fn(&str) -> bool) {
        for disk in &mut self.disks {
            disk.is_temporary = is_stored(&disk.id);
        }
        for pmem in &mut self.pmem {
            pmem.is_temporary = is_stored(&pmem.id);
        }
    }

    /// The paths of the images of which the guest has temporary copies.
    pub(crate) fn temporary_images(&self) -> impl Iterator<Item = &Source> {
        let disks = self.disks.iter().filter(|disk| disk.is_temporary).flat_map(|disk| &disk.path);
        disks.chain(self.pmem.iter().filter(|pmem| pmem.is_temporary).map(|pmem| &pmem.path))
    }

    /// Whether the disk or pmem `id` is a temporary copy.
    pub(crate) fn has_temporary_image(&self, id: &str) -> bool {
        self.disks.iter().any(|disk| disk.id == id && disk.is_temporary)
            || self.pmem.iter().any(|pmem| pmem.id == id && pmem.is_temporary)
    }

    /// Gives the device `id` a copy of the fd that a local migration has brought, if its sender had no path
    /// or name for it either. A tap gets one call for each queue.
    pub(crate) fn replace_lost_fd(&mut self, id: &str, fd: &OwnedFd) -> io::Result<()> {
        let disks =
            self.disks.iter_mut().filter(|disk| disk.id == id).flat_map(|disk| &mut disk.path);
        let pmem = self.pmem.iter_mut().filter(|pmem| pmem.id == id).map(|pmem| &mut pmem.path);
        for source in disks.chain(pmem).filter(|source| source.is_lost_fd()) {
            *source = Source::from_fd(fd.try_clone()?);
        }
        for network in self.networks.iter_mut().filter(|network| network.id == id) {
            if let Connection::TapFds(earlier) = network.connection() {
                let fds = earlier.iter().chain([fd]).map(OwnedFd::try_clone);
                *network = network.clone().with_tap_fds(fds.collect::<io::Result<_>>()?);
            }
        }
        Ok(())
    }

    /// The file that the disk or pmem `id` writes to, unless that is a temporary one.
    pub(crate) fn lasting_image(&self, id: &str) -> Option<&Source> {
        let disk = self.disks.iter().find(|disk| disk.id == id && !disk.is_temporary);
        let pmem = self.pmem.iter().find(|pmem| pmem.id == id && !pmem.is_temporary);
        disk.and_then(|disk| disk.path.as_ref()).or(pmem.map(|pmem| &pmem.path))
    }

    /// Empties the device lists, so that [`inherit`](Self::inherit) can tell which are given anew.
    pub(crate) fn without_device_lists(mut self) -> Self {
        self.disks.clear();
        self.pmem.clear();
        self.shares.clear();
        self.networks.clear();
        self
    }

    /// In words, the parts of the machine that a restore can't change.
    fn fixed_parts(&self) -> [String; 20] {
        let optional =
            |is_present: bool, part| format!("{} {part}", if is_present { "a" } else { "no" });
        [
            format!("{} vCPUs", self.cpus.count),
            format!("at most {} vCPUs", self.cpus.max().max(self.cpus.count)),
            format!("the topology {:?}", self.cpus.topology),
            format!("a hotplug_size of {} MiB", self.memory.hotplug_size.unwrap_or(0) / MIB),
            format!("a hotplugged_size of {} MiB", self.memory.hotplugged_size.unwrap_or(0) / MIB),
            optional(self.watchdog, "watchdog"),
            optional(self.payload.firmware.is_some(), "firmware"),
            optional(self.platform.is_some(), "platform"),
            format!("{} MiB of memory", self.memory.size as f64 / MIB as f64),
            format!("{:?} rings", self.ring).to_lowercase(),
            format!("the transport {:?}", self.transport()).to_lowercase(),
            optional(self.rng.enabled, "virtio-rng device"),
            if self.has_agent() { "Ringlet's init" } else { "its own init" }.into(),
            optional(self.balloon.is_some(), "balloon"),
            optional(self.vsock.is_some() || self.has_agent(), "vsock device"),
            optional(self.console != Console::Off, "virtio console"),
            format!("a disk size of {} MiB", self.scratch_disk().map_or(0, |disk| disk.size / MIB)),
            optional(self.hotplug, "hotplug controller"),
            format!("the host name {:?}", self.guest.hostname()),
            format!("{} tmpfs mounts", self.guest.tmpfs.len()),
        ]
    }

    /// Fills in from `saved` what wasn't given. Each device later checks itself against its saved
    /// state.
    pub(crate) fn inherit(&mut self, saved: Self) -> Result<()> {
        for (has, given) in saved.fixed_parts().into_iter().zip(self.fixed_parts()) {
            if has != given {
                invalid!(
                    "the snapshot's guest has {has}, and can't go on with {given}; leave that out"
                );
            }
        }
        for (network, saved) in self.networks.iter_mut().zip(&saved.networks) {
            network.mac = network.mac.or(saved.mac);
            network.announces = saved.announces;
        }
        // An earlier release saved a max_vcpus that a flag had overtaken.
        self.cpus.max_count.take_if(|max| *max < self.cpus.count);
        // A disk stays what the guest knows it as, whatever its new path is called.
        for (disk, saved) in self.disks.iter_mut().zip(&saved.disks) {
            if !disk.vhost_user {
                disk.serial = disk.serial.take().or(saved.serial.clone());
                disk.format = disk.format.or(saved.format.filter(|&it| it == ImageFormat::Qcow2));
            }
        }
        inherit_list(&mut self.disks, saved.disks)?;
        inherit_list(&mut self.pmem, saved.pmem)?;
        inherit_list(&mut self.shares, saved.shares)?;
        inherit_list(&mut self.networks, saved.networks)?;
        if let (Some(given), Some(saved)) = (&mut self.vsock, saved.vsock) {
            inherit_id(&mut given.id, &saved.id)?;
        }
        Ok(())
    }
}
