//! What a restored VM takes over from its snapshot, and what it may change.

use super::{Connection, Console, Init, VmConfig};
use crate::Result;
use crate::error::invalid;
use crate::machine::layout::MIB;

/// A list that is given takes the place of the saved one.
fn replace<T>(given: &mut Vec<T>, saved: Vec<T>, name: &str) -> Result<()> {
    if given.is_empty() {
        *given = saved;
    } else if given.len() != saved.len() {
        invalid!(
            "the snapshot's {name} number {}, not {}; give all or none",
            saved.len(),
            given.len()
        );
    }
    Ok(())
}

impl VmConfig {
    /// Leaves out the devices that a builder adds to a list.
    pub(super) fn without_lists(self) -> Self {
        let (disks, pmem, shares, networks) = Default::default();
        Self { disks, pmem, shares, networks, ..self }
    }

    /// What a guest can't be given another of.
    fn shape(&self) -> [String; 7] {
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
        replace(&mut self.disks, saved.disks, "disks")?;
        replace(&mut self.pmem, saved.pmem, "pmem images")?;
        replace(&mut self.shares, saved.shares, "shares")?;
        replace(&mut self.networks, saved.networks, "networks")?;
        for (network, mac) in self.networks.iter_mut().zip(addresses) {
            network.mac = network.mac.or(mac);
            if matches!(&network.connection, Connection::TapQueues(queues) if queues.is_empty()) {
                invalid!("the snapshot's tap came as descriptors; give its networks again");
            }
        }
        Ok(())
    }
}
