//! What a restored VM takes over from its snapshot, and what it may change.

use super::{Connection, Console, Init, Network, VmConfig};
use crate::Result;
use crate::arch::layout::MIB;
use crate::error::invalid;

/// A list that is given takes the place of the saved one.
fn replace<T>(
    given: &mut Vec<T>,
    mut saved: Vec<T>,
    name: &str,
    id: fn(&mut T) -> &mut String,
    is_lost: fn(&T) -> bool,
) -> Result<()> {
    if given.is_empty() && saved.iter().any(is_lost) {
        invalid!("the snapshot's {name} came as descriptors; give them again");
    } else if given.is_empty() {
        *given = saved;
        return Ok(());
    } else if given.len() != saved.len() {
        invalid!(
            "the snapshot's {name} number {}, not {}; give all or none",
            saved.len(),
            given.len()
        );
    }
    given.iter_mut().zip(&mut saved).try_for_each(|(given, saved)| keep_id(id(given), id(saved)))
}

fn keep_id(given: &mut String, saved: &str) -> Result<()> {
    if !given.is_empty() && given != saved {
        invalid!("the snapshot's device in the place of {given:?} is {saved:?}; leave out the id");
    }
    *given = saved.into();
    Ok(())
}

impl VmConfig {
    /// Leaves out the devices that a builder adds to a list.
    pub(crate) fn without_lists(self) -> Self {
        let (disks, pmem, shares, networks) = Default::default();
        Self { disks, pmem, shares, networks, ..self }
    }

    /// What a guest can't be given another of.
    fn shape(&self) -> [String; 8] {
        let with = |has: bool, part| format!("{} {part}", if has { "a" } else { "no" });
        let has_agent = matches!(self.init, Init::Agent(_));
        [
            format!("{} vCPUs", self.cpus),
            format!("{} MiB of memory", self.memory.size as f64 / MIB as f64),
            format!("{:?} rings", self.ring).to_lowercase(),
            if has_agent { "Ringlet's init" } else { "its own init" }.into(),
            with(self.balloon.is_some(), "balloon"),
            with(self.vsock.is_some() || has_agent, "vsock device"),
            with(self.console != Console::Off, "virtio console"),
            with(self.hotplug, "hotplug controller"),
        ]
    }

    /// Fills in what wasn't given. Each device later checks itself against what the guest knows.
    pub(crate) fn inherit(&mut self, saved: Self) -> Result<()> {
        if let Some((has, given)) = saved.shape().iter().zip(self.shape()).find(|it| *it.0 != it.1)
        {
            invalid!(
                "the snapshot's guest has {has}, and can't go on with {given}; leave that out"
            );
        }
        let addresses: Vec<_> = saved.networks.iter().map(|it| it.mac).collect();
        replace(&mut self.disks, saved.disks, "disks", |it| &mut it.id, |it| it.path.is_lost())?;
        replace(
            &mut self.pmem,
            saved.pmem,
            "pmem images",
            |it| &mut it.id,
            |it| it.path.is_lost(),
        )?;
        replace(&mut self.shares, saved.shares, "shares", |it| &mut it.id, |it| it.path.is_lost())?;
        let lacks_tap = |it: &Network| matches!(&it.connection, Connection::TapQueues(queues) if queues.is_empty());
        replace(&mut self.networks, saved.networks, "networks", |it| &mut it.id, lacks_tap)?;
        for (network, mac) in self.networks.iter_mut().zip(addresses) {
            network.mac = network.mac.or(mac);
        }
        let mut vsock = self.vsock.iter_mut().zip(saved.vsock);
        vsock.try_for_each(|(given, saved)| keep_id(&mut given.id, &saved.id))
    }
}
