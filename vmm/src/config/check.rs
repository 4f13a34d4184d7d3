//! Validation: everything that can be found wrong with a config without opening a file.

use ringlet_bus::pci::{MAX_DEVICES, MAX_FUNCTIONS};

use super::Latency;
use super::{Console, Disk, Pmem, Source, Transport, VmConfig};
use crate::arch::Feature;
use crate::error::{Result, invalid};

const MAX_QUEUES: usize = 64;
/// With fewer descriptors, Linux can't send a frame with all of its fragments.
const QUEUE_SIZES: std::ops::RangeInclusive<u16> = 32..=1024;

/// The key of an option, and whether the option is given.
type Key = (&'static str, bool);

pub(super) fn check_queues(device: &str, queues: usize) -> Result<()> {
    if !(1..=MAX_QUEUES).contains(&queues) {
        invalid!("{device} has 1 to {MAX_QUEUES} queues, not {queues}");
    }
    Ok(())
}

pub(super) fn check_queue_size(size: u16) -> Result<()> {
    if !size.is_power_of_two() || !QUEUE_SIZES.contains(&size) {
        invalid!("queue_size is a power of two from 32 to 1024, unlike {size}");
    }
    Ok(())
}

pub(super) fn check_exactly_one(keys: &[Key]) -> Result<()> {
    let mut given = keys.iter().filter(|(_, is_given)| *is_given);
    match (given.next(), given.next()) {
        (Some(_), None) => Ok(()),
        (Some((one, _)), Some((other, _))) => {
            invalid!("`{one}=` and `{other}=` exclude each other")
        }
        (None, _) => {
            let names: Vec<_> = keys.iter().map(|&(name, _)| name).collect();
            invalid!("`{}=` is missing", names.join("=` or `"))
        }
    }
}

/// Checks that a device has either `vhost_user=on` and a socket, or exactly one of the `local` keys.
pub(super) fn check_vhost_user_keys(
    vhost_user: bool,
    socket: &Option<Source>,
    local: &[Key],
) -> Result<()> {
    match (vhost_user, socket) {
        (true, Some(_)) => check_exactly_one(&[local, &[("socket", true)]].concat()),
        (true, None) => invalid!("`socket=` is missing"),
        (false, Some(_)) => invalid!("`socket=` goes with vhost_user=on"),
        (false, None) => check_exactly_one(local),
    }
}

impl VmConfig {
    fn check_architecture(&self) -> Result<()> {
        let features = [
            (Feature::Firmware, self.payload.firmware.is_some()),
            (Feature::CpuHotplug, self.cpus.max() > self.cpus.count),
            (Feature::Watchdog, self.watchdog),
            (Feature::Smbios, self.platform.is_some()),
            (Feature::Passthrough, !self.passthrough.is_empty()),
            (Feature::LowLatency, self.cpus.latency == Latency::Low),
        ];
        let mut used = features.into_iter().filter(|(_, is_used)| *is_used);
        used.try_for_each(|(feature, _)| feature.require())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let has_agent = self.has_agent();
        self.check_architecture()?;
        self.cpus.check()?;
        if let Some(vsock) = &self.vsock {
            vsock.check(has_agent)?;
        }
        if self.memory.shared == Some(false) && self.uses_daemons() {
            invalid!("a vhost-user daemon needs shared memory; leave out shared=off");
        }
        self.memory.check()?;
        self.check_device_count()?;
        self.check_payload()?;
        self.check_rate_limits()?;
        if let Some(platform) = &self.platform {
            platform.system_info()?;
        }
        if self.memory.hotplug_region().is_some() && !self.passthrough.is_empty() {
            invalid!("a device that is passed through pins all memory; leave out hotplug_size");
        }
        if matches!(self.serial, Console::Socket(_)) && self.serial == self.console {
            invalid!("the serial port and the console each need a socket of their own");
        }
        if let Some(disk) = self.scratch_disk() {
            disk.check()?;
        }
        if self.transport() == Transport::Mmio && !self.passthrough.is_empty() {
            invalid!("a device of the host needs a PCI bus; use the transport pci");
        }
        if self.permanent_disks().next().is_some() {
            self.check_hotplug()?;
        }
        self.disks.iter().try_for_each(Disk::check)?;
        self.pmem.iter().try_for_each(Pmem::check)?;
        if let Some(balloon) = &self.balloon {
            balloon.check(self)?;
        }
        for network in &self.networks {
            network.check(has_agent)?;
        }
        if self.networks.iter().filter(|network| network.is_user()).count() > 1 {
            invalid!("a VM has at most one user network");
        }
        for (index, share) in self.shares.iter().enumerate() {
            share.check(&self.shares[..index], has_agent)?;
        }
        let mount_points = self.shares.iter().filter_map(|share| share.mount_point.as_deref());
        self.guest.check(mount_points.collect(), has_agent)
    }

    pub(crate) fn permanent_disks(&self) -> impl Iterator<Item = &Disk> {
        self.disks.iter().filter(|disk| disk.is_permanent)
    }

    /// The devices that a user lists. Permanent disks count as the PCI devices that they fill.
    pub(super) fn listed_device_count(&self) -> usize {
        let permanent = self.permanent_disks().count();
        (self.disks.len() - permanent)
            + permanent.div_ceil(MAX_FUNCTIONS)
            + self.pmem.len()
            + self.shares.len()
            + self.networks.len()
            + self.passthrough.len()
    }

    /// All devices that take a slot.
    pub(crate) fn device_count(&self) -> usize {
        let has_root = self.has_agent();
        let has_vsock = self.has_agent() || self.vsock.is_some();
        let has_console = self.console != Console::Off;
        let has_scratch = self.scratch_disk().is_some();
        let others = [
            self.rng.enabled,
            has_root,
            has_scratch,
            has_vsock,
            has_console,
            self.balloon.is_some(),
            self.memory.hotplug_region().is_some(),
        ];
        self.listed_device_count() + others.into_iter().filter(|&is_present| is_present).count()
    }

    fn check_device_count(&self) -> Result<()> {
        let wanted = self.listed_device_count();
        let room = MAX_DEVICES - (self.device_count() - wanted);
        if wanted > room {
            invalid!(
                "this VM has room for {room} disks, pmem images, shares, networks and devices of the \
                 host, not {wanted}"
            );
        }
        Ok(())
    }
}
