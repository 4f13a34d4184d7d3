//! One boot of a guest on KVM, from its first instruction or a snapshot to its power-off or reset.

use std::io;
use std::sync::Arc;

use kvm_ioctls::Kvm;
use ringlet_devices::mem::Mem;
use ringlet_state::arch::Processor;
use ringlet_state::machine as saved;
use ringlet_state::migration::FinalState;
use ringlet_virtqueue::{DirtyLog, Layout, Memory};

use crate::arch::{self, Buses, Entry, HostCpu, PlatformDevices, StateReader, Topology, layout};
use crate::config::{CpuConfig, Latency, Transport};
use crate::cpu::{CpuManager, Vcpu, VcpuEvent, VcpuEventSink};
use crate::device_manager::{DeviceManager, OpenDevices};
use crate::error::{Context, Error, Result};
use crate::kvm::{Counters, IrqRouting, KvmStats, KvmVm};
use crate::memory::{MemoryManager, WriteProtection};
use crate::outcome::Outcome;
use crate::platform::{
    Cmos, ConsoleFiles, CpuHotplug, Ged, PvPanic, Relay, Serial, Watchdog, vmgenid,
};
use crate::snapshot::Snapshot;

/// What each [`Machine`] of a VM is built from. It outlives a reboot.
pub struct VmResources {
    /// How many vCPUs the guest should have now.
    pub cpus: u8,
    pub cpu_config: CpuConfig,
    pub transport: Transport,
    pub ring: Layout,
    pub devices: OpenDevices,
    /// The end of the guest physical addresses for pmem.
    pub pmem_end: u64,
    pub serial: ConsoleFiles,
    pub protection: Arc<WriteProtection>,
    pub mem: Option<Mem>,
    pub has_watchdog: bool,
    /// If the guest boots through firmware, the size of RAM that this is told.
    pub firmware_ram_size: Option<u64>,
    /// They are dropped after the devices, and so get the last output.
    pub relays: Vec<Relay>,
}

/// Filled guest memory, and the state that the vCPUs start in.
pub struct InitialState {
    pub memory: Memory,
    pub start: Start,
}

pub enum Start {
    Boot(Entry),
    Restore(Arc<Snapshot>),
    /// The devices stay suspended until the sender has committed.
    Migration(Box<FinalState>),
}

impl Start {
    /// The state of a guest that has run before.
    fn saved(&self) -> Option<&saved::Machine> {
        match self {
            Self::Boot(_) => None,
            Self::Restore(snapshot) => Some(&snapshot.vm.machine),
            Self::Migration(state) => Some(&state.machine),
        }
    }

    /// The error for a saved state that can't be used.
    fn unusable(&self, source: io::Error) -> Error {
        match self {
            Self::Restore(snapshot) => Error::restoring(&snapshot.directory)(source),
            _ => Error::receiving(source),
        }
    }
}

/// A running guest. Dropping it stops the guest.
pub struct Machine {
    // Fields are dropped in this order. The serial port is first, since it may be blocking a vCPU.
    serial: Serial,
    cpus: CpuManager,
    pub devices: DeviceManager,
    power_button: Ged,
    cpu_hotplug: Option<(Arc<CpuHotplug>, Ged)>,
    pub watchdog: Option<Arc<Watchdog>>,
    cmos: Option<Arc<Cmos>>,
    stats: KvmStats,
    pub memory: Arc<MemoryManager>,
    vm: Arc<KvmVm>,
}

impl Machine {
    /// The machine starts paused.
    pub fn new(
        kvm: &Kvm,
        resources: &VmResources,
        initial: &InitialState,
        outcome: &Arc<Outcome>,
        events: VcpuEventSink,
    ) -> Result<Self> {
        let saved = initial.start.saved();
        // A guest that migrates is no clone, so it keeps its generation.
        let is_migration = matches!(initial.start, Start::Migration(_));
        if !is_migration {
            vmgenid::renew(&initial.memory).context("choose the VM's generation ID")?;
        }
        let cpu_config = &resources.cpu_config;
        let host_cpu = HostCpu::new(kvm, cpu_config.max_address_bits)
            .context("ask KVM for its processor features")?;
        let vm = Arc::new(KvmVm::new(kvm, initial.memory.clone()).context("create a KVM VM")?);
        let protection = resources.protection.clone();
        let memory = Arc::new(MemoryManager::new(vm.clone(), protection, host_cpu.max_gpa())?);
        set_idle_behavior(&vm, &resources.cpu_config)?;
        let irq_routing = Arc::new(IrqRouting::new(vm.clone()).context("route interrupts")?);
        // A restored device interrupts at once, so the vCPUs' interrupt controllers come first.
        let vcpus = create_vcpus(&vm, &host_cpu, cpu_config.topology(), &initial.start)?;
        let stats = KvmStats::open(&vm.fd, vcpus.iter().map(|vcpu| &vcpu.arch.fd));
        let stats = stats.context("open KVM's statistics")?;

        let serial_irqfd = irq_routing.pin_irqfd(layout::SERIAL_GSI);
        let serial = Serial::new(
            resources.serial.clone(),
            saved.map(|saved| &saved.serial),
            serial_irqfd.context("connect an interrupt")?,
            outcome.clone(),
        )
        .context("create the serial port")?;
        let power_button = Ged::new(&irq_routing, layout::POWER_BUTTON_GSI);
        let power_button = power_button.context("connect an interrupt")?;

        let on_fatal_error = {
            let events = events.clone();
            Arc::new(move |error| events(VcpuEvent::Exited(Err(error))))
        };
        let mut devices = DeviceManager::new(
            vm.clone(),
            memory.clone(),
            irq_routing.clone(),
            resources.transport,
            resources.ring,
            !resources.cpu_config.affinity.is_empty(),
            on_fatal_error,
        )?;
        if resources.firmware_ram_size.is_some() {
            devices.expect_firmware();
        }
        if is_migration {
            devices.expect_migration();
        }
        for (&slot, device) in &resources.devices {
            devices.attach(slot, device)?;
        }
        memory.assign_bars(devices.pci(), resources.pmem_end)?;
        // A snapshot has these addresses.
        if saved.is_none() {
            devices.place_mmio_regions(resources.pmem_end)?;
        }

        let mut cpu_hotplug = None;
        if cpu_config.has_hotplug {
            let state = saved.and_then(|saved| saved.cpu_hotplug.clone());
            let ged =
                Ged::new(&irq_routing, layout::CPU_HOTPLUG_GSI).context("connect an interrupt")?;
            cpu_hotplug = Some((Arc::new(CpuHotplug::new(resources.cpus, state)), ged));
        }
        let watchdog = (resources.has_watchdog)
            .then(|| Arc::new(Watchdog::new(saved.and_then(|saved| saved.watchdog))));
        let cmos = (resources.firmware_ram_size)
            .map(|size| Arc::new(Cmos::new(size, saved.and_then(|saved| saved.cmos))));
        let platform = PlatformDevices {
            cpu_hotplug: cpu_hotplug.as_ref().map(|(controller, _)| controller.clone() as _),
            watchdog: watchdog.clone().map(|watchdog| watchdog as _),
            cmos: cmos.clone().map(|cmos| cmos as _),
            serial: serial.bus_device(),
            pvpanic: Arc::new(PvPanic),
            virtio: devices.virtio_bus(),
        };
        let buses = Buses::new(platform, memory.memory(), resources.pmem_end);
        let mut cpus = CpuManager::new(buses, memory.clone(), events, cpu_config.core_scheduling);
        for vcpu in vcpus {
            let host_cpus = resources.cpu_config.affinity.get(&vcpu.index.into()).cloned();
            cpus.add(vcpu, host_cpus)?;
        }

        let machine = Self {
            serial,
            cpus,
            devices,
            power_button,
            cpu_hotplug,
            watchdog,
            cmos,
            stats,
            memory,
            vm,
        };
        machine.stop_absent_cpus();
        if let Some(saved) = saved {
            let mut restored = machine.restore_devices(saved);
            if !is_migration {
                restored = restored.and_then(|()| vmgenid::notify_guest(&irq_routing));
            }
            restored.map_err(|error| initial.start.unusable(error))?;
        }
        Ok(machine)
    }

    fn restore_devices(&self, state: &saved::Machine) -> io::Result<()> {
        let pages = &state.protected_pages;
        self.memory.protection().restore(self.memory.memory(), pages).map_err(io::Error::other)?;
        self.memory.trap_writes(&pages.keys().copied().collect())?;
        self.devices.restore(state)
    }

    /// Reads the state of a paused machine. The devices stay suspended until `while_suspended` has
    /// returned, so that it sees guest memory and images that nothing changes.
    pub fn save<T>(
        &self,
        kvm: &Kvm,
        while_suspended: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(saved::Machine, T)> {
        let result = self.suspend(kvm).and_then(|state| Ok((state, while_suspended()?)));
        self.devices.resume();
        result
    }

    /// Reads the state of a paused machine, and leaves its devices suspended, even after an error.
    pub fn suspend(&self, kvm: &Kvm) -> io::Result<saved::Machine> {
        let reader = StateReader::new(kvm, &self.vm.fd, &self.vm.irqchip)?;
        let vcpus = self.cpus.lock_for_snapshot()?;
        // Devices come first, so that their last interrupts have reached the interrupt controllers.
        let (pci, mmio) = self.devices.suspend()?;
        Ok(saved::Machine {
            pci,
            mmio,
            serial: self.serial.save(),
            irqchip: reader.irqchip(self.cpus.count())?,
            clock: reader.clock(&Vec::from_iter(vcpus.iter().map(|vcpu| &vcpu.arch.fd)))?,
            vcpus: (vcpus.iter())
                .map(|vcpu| reader.vcpu(&vcpu.arch, vcpu.writes_to_save()))
                .collect::<io::Result<_>>()?,
            protected_pages: self.memory.protection().save(),
            cpu_hotplug: self.cpu_hotplug.as_ref().map(|(controller, _)| controller.save()),
            watchdog: self.watchdog.as_deref().map(Watchdog::save),
            cmos: self.cmos.as_deref().map(Cmos::save),
        })
    }

    /// What the paused guest needs of another host's processor.
    pub fn processor(&self) -> io::Result<Processor> {
        arch::processor_of(&self.cpus.lock_for_snapshot()?[0].arch)
    }

    /// Has vCPUs and devices mark their writes in `log`, or stop. The devices must not be suspended.
    pub fn set_dirty_log(&self, log: Option<Arc<DirtyLog>>) -> io::Result<()> {
        let of_vcpus = self.memory.set_logging(log.is_some());
        self.memory.memory().set_dirty_log(log);
        of_vcpus.and(self.devices.follow_dirty_log())
    }

    pub fn set_paused(&self, paused: bool) {
        if paused {
            self.cpus.pause();
        } else {
            self.memory.expect_pmem_writes();
            self.cpus.resume();
        }
    }

    pub fn has_cpu_hotplug(&self) -> bool {
        self.cpu_hotplug.is_some()
    }

    pub fn stop_absent_cpus(&self) {
        if let Some((controller, _)) = &self.cpu_hotplug {
            let absent = (1..self.cpus.count()).filter(|&index| !controller.is_present(index));
            absent.for_each(|index| self.cpus.unplug(index));
        }
    }

    /// Plugs the first `count` vCPUs, and asks the guest to eject the others.
    pub fn resize_cpus(&self, count: u8) -> io::Result<()> {
        if let Some((controller, ged)) = &self.cpu_hotplug {
            (0..count).try_for_each(|index| self.cpus.plug(index))?;
            controller.resize(count);
            ged.raise_irq();
        }
        Ok(())
    }

    /// Whether a hotplug controller has an event that the guest has not read.
    pub fn has_hotplug_events(&self) -> bool {
        self.devices.pci().hotplug().has_pending_events()
            || self.cpu_hotplug.iter().any(|(controller, _)| controller.has_pending_events())
    }

    /// Has the guest read its hotplug controllers.
    pub fn raise_hotplug_irqs(&self) {
        self.devices.raise_ged_irq();
        self.cpu_hotplug.iter().for_each(|(_, ged)| ged.raise_irq());
    }

    pub fn press_power_button(&self) {
        self.power_button.raise_irq();
    }

    pub fn counters(&self, devices: &OpenDevices) -> Result<Counters> {
        let mut counters = self.stats.read().context("read KVM's statistics")?;
        self.devices.add_counters(devices, &mut counters);
        Ok(counters)
    }

    /// Stops the guest, and returns its memory for the next boot.
    pub fn into_memory(self) -> Memory {
        drop((self.serial, self.cpus));
        self.memory.remove_all_pmem();
        self.memory.memory().set_dirty_log(None);
        self.memory.memory().clone()
    }
}

/// KVM accepts these settings only before the first vCPU exists.
fn set_idle_behavior(vm: &KvmVm, config: &CpuConfig) -> Result<()> {
    if let Some(limit) = config.halt_polling {
        vm.set_halt_polling(limit).context("set halt polling, which takes Linux 5.8")?;
    }
    if config.latency == Latency::Low {
        arch::disable_idle_exits(&vm.fd).context("turn off idle exits")?;
    }
    Ok(())
}

fn create_vcpus(
    vm: &KvmVm,
    host_cpu: &HostCpu,
    topology: Topology,
    start: &Start,
) -> Result<Vec<Vcpu>> {
    let count = topology.count() as u8;
    if let Start::Boot(entry) = start {
        let vcpus = host_cpu
            .create_vcpus(&vm.fd, &vm.irqchip, topology, entry)
            .context("create the vCPUs")?;
        let vcpus = (0..count).zip(vcpus);
        return Ok(vcpus.map(|(index, vcpu)| Vcpu::new(index, vcpu, Vec::new())).collect());
    }
    let state = start.saved().expect("only a boot has no saved state");
    let vcpus = arch::restore_vcpus(&vm.fd, &vm.irqchip, host_cpu, topology, state);
    let vcpus = (0..count).zip(vcpus.map_err(|error| start.unusable(error))?).zip(&state.vcpus);
    Ok(vcpus
        .map(|((index, vcpu), saved)| Vcpu::new(index, vcpu, saved.pending_writes.clone()))
        .collect())
}
