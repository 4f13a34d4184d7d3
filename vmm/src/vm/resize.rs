//! Resizes a running VM's vCPUs, memory and disks.

use std::thread;
use std::time::{Duration, Instant};

use ringlet_agent::protocol;

use super::events::Event;
use super::handle::Vm;
use super::machine::Machine;
use super::supervisor::{Request, Supervisor};
use crate::error::{Context, Error, Result, invalid};

/// How long the agent's guest may take to follow.
const CPU_TIMEOUT: Duration = Duration::from_secs(30);
const CPU_CHECK_INTERVAL: Duration = Duration::from_millis(2);

impl Vm {
    /// Gives the guest `count` vCPUs, up to its [`max_cpus`](crate::VmBuilder::max_cpus).
    ///
    /// In a VM that takes commands, that many are online on return. Any other guest learns of the
    /// change a moment later, and must put new vCPUs online itself. It may keep those that should go.
    pub fn resize_cpus(&self, count: u32) -> Result<()> {
        let _one_at_a_time = self.hotplug_lock.lock();
        if self.agent.is_some() {
            self.check_not_paused()?;
        }
        let can_change = self.ask(|reply| Request::ResizeCpus(count, reply))??;
        if self.agent.is_none() || !can_change {
            return Ok(());
        }
        let deadline = Instant::now() + CPU_TIMEOUT;
        loop {
            let online: u32 = self.connect_to_agent()?.ask_to(&protocol::Request::OnlineCpus)?;
            if online == count {
                return Ok(());
            }
            if Instant::now() > deadline {
                invalid!("the guest stays at {online} vCPUs; its kernel needs ACPI's CPU hotplug");
            }
            thread::sleep(CPU_CHECK_INTERVAL);
        }
    }

    /// Asks the guest to have `bytes` of RAM in all: from its [`memory`](crate::VmBuilder::memory) to
    /// that plus its [`hotplug_memory`](crate::VmBuilder::hotplug_memory), in steps of 2 MiB. This
    /// doesn't wait, and the guest may keep memory that it uses.
    pub fn resize_memory(&self, bytes: u64) -> Result<()> {
        self.ask(|reply| Request::ResizeMemory(bytes, reply))?
    }

    /// The bytes of RAM that the guest has now, with those in its balloon.
    pub fn memory_size(&self) -> u64 {
        self.ram_size + self.mem.as_ref().map_or(0, |mem| mem.plugged_size())
    }

    /// Grows the disk `id` and its image to `bytes`, and tells the guest. A disk can't shrink.
    pub fn resize_disk(&self, id: &str, bytes: u64) -> Result<()> {
        self.ask(|reply| Request::ResizeDisk(id.into(), bytes, reply))?
    }
}

impl Supervisor {
    /// Returns whether the VM has CPU hotplug at all.
    pub(super) fn resize_cpus(&mut self, machine: &Machine, count: u32) -> Result<bool> {
        let max = self.resources.cpu_config.max();
        if !(1..=max).contains(&count) || !machine.has_cpu_hotplug() && count != max {
            invalid!(
                "this VM can have {} vCPUs, not {count}; to change their number, start it with a \
                 max above boot",
                if machine.has_cpu_hotplug() { format!("1 to {max}") } else { max.to_string() }
            );
        }
        machine.resize_cpus(count as u8).context("add a vCPU")?;
        self.resources.cpus = count as u8;
        self.shared.config.lock().cpus.count = count;
        self.shared.events.send(Event::Resized);
        Ok(machine.has_cpu_hotplug())
    }

    pub(super) fn resize_memory(&self, machine: &Machine, bytes: u64) -> Result<()> {
        let mut config = self.shared.config.lock().memory.clone();
        config.resize(bytes)?;
        if let (Some(mem), Some(end)) = (&self.resources.mem, config.usable_end()) {
            machine.memory.grow_ram(end).context("give the guest more memory")?;
            mem.request(config.hotplugged_size.unwrap_or(0), end);
        }
        self.shared.config.lock().memory = config;
        self.shared.events.send(Event::Resized);
        Ok(())
    }

    pub(super) fn resize_disk(&self, id: &str, bytes: u64) -> Result<()> {
        let Some(device) = self.resources.devices.values().find(|device| device.id == id) else {
            return Err(self.shared.config.lock().no_device(id));
        };
        let Some(disk) = &device.disk else {
            invalid!("{id:?} is no disk of this process; only those can be resized");
        };
        disk.resize(bytes).map_err(|source| match source.kind() {
            std::io::ErrorKind::InvalidInput => Error::Config(format!("{id}: {source}")),
            _ => Error::System { task: "resize the disk", source },
        })
    }
}
