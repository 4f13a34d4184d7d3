//! One boot of a guest on KVM, from its first instruction or a snapshot to its power-off or reset.

use std::io;
use std::sync::Arc;

use kvm_ioctls::Kvm;
use ringlet_state::machine as saved;
use ringlet_virtqueue::{Layout, Memory};

use crate::arch::{self, Buses, Entry, HostCpu, PlatformDevices, StateReader, layout};
use crate::config::{CpuConfig, Latency, Transport};
use crate::cpu::{CpuManager, Vcpu, VcpuEvent, VcpuEventSink};
use crate::device_manager::{DeviceManager, OpenDevices};
use crate::error::{Context, Error, Result};
use crate::kvm::{Counters, IrqRouting, KvmStats, KvmVm};
use crate::memory::{MemoryManager, WriteProtection};
use crate::outcome::Outcome;
use crate::platform::{ConsoleFiles, Ged, PvPanic, Serial, vmgenid};
use crate::snapshot::Snapshot;

/// What each [`Machine`] of a VM is built from. It outlives a reboot.
pub struct VmResources {
    pub cpus: u8,
    pub cpu_config: CpuConfig,
    pub transport: Transport,
    pub ring: Layout,
    pub devices: OpenDevices,
    /// The end of the guest physical addresses for pmem.
    pub pmem_end: u64,
    pub serial: ConsoleFiles,
    pub protection: Arc<WriteProtection>,
}

/// Filled guest memory, and the state that the vCPUs start in.
pub struct InitialState {
    pub memory: Memory,
    pub start: Start,
}

pub enum Start {
    Boot(Entry),
    Restore(Arc<Snapshot>),
}

/// A running guest. Dropping it stops the guest.
pub struct Machine {
    // Fields are dropped in this order. The serial port is first, since it may be blocking a vCPU.
    serial: Serial,
    cpus: CpuManager,
    pub devices: DeviceManager,
    power_button: Ged,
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
        let snapshot = match &initial.start {
            Start::Boot(_) => None,
            Start::Restore(snapshot) => Some(snapshot),
        };
        vmgenid::renew(&initial.memory).context("choose the VM's generation ID")?;
        let host_cpu = HostCpu::new(kvm).context("ask KVM for its processor features")?;
        let vm = Arc::new(KvmVm::new(kvm, initial.memory.clone()).context("create a KVM VM")?);
        let protection = resources.protection.clone();
        let memory = Arc::new(MemoryManager::new(vm.clone(), protection, host_cpu.max_gpa())?);
        set_idle_behavior(&vm, &resources.cpu_config)?;
        let irq_routing = Arc::new(IrqRouting::new(vm.clone()).context("route interrupts")?);
        // A restored device interrupts at once, so the vCPUs' interrupt controllers come first.
        let vcpus = create_vcpus(&vm, &host_cpu, resources.cpus, &initial.start)?;
        let stats = KvmStats::open(&vm.fd, vcpus.iter().map(|vcpu| &vcpu.arch.fd));
        let stats = stats.context("open KVM's statistics")?;

        let serial_irqfd = irq_routing.pin_irqfd(layout::SERIAL_GSI);
        let serial = Serial::new(
            resources.serial.clone(),
            snapshot.map(|snapshot| &snapshot.vm.machine.serial),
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
        for (&slot, device) in &resources.devices {
            devices.attach(slot, device)?;
        }
        memory.assign_bars(devices.pci(), resources.pmem_end)?;
        // A snapshot has these addresses.
        if snapshot.is_none() {
            devices.place_mmio_regions(resources.pmem_end)?;
        }

        let platform = PlatformDevices {
            serial: serial.bus_device(),
            pvpanic: Arc::new(PvPanic),
            virtio: devices.virtio_bus(),
        };
        let buses = Buses::new(platform, memory.memory(), resources.pmem_end);
        let mut cpus = CpuManager::new(buses, memory.clone(), events);
        for vcpu in vcpus {
            let host_cpus = resources.cpu_config.affinity.get(&vcpu.index.into()).cloned();
            cpus.add(vcpu, host_cpus)?;
        }

        let machine = Self { serial, cpus, devices, power_button, stats, memory, vm };
        if let Some(snapshot) = snapshot {
            let restored = machine.restore_devices(&snapshot.vm.machine, &irq_routing);
            restored.map_err(Error::restoring(&snapshot.directory))?;
        }
        Ok(machine)
    }

    fn restore_devices(&self, state: &saved::Machine, irq_routing: &IrqRouting) -> io::Result<()> {
        let pages = &state.protected_pages;
        self.memory.protection().restore(self.memory.memory(), pages).map_err(io::Error::other)?;
        self.memory.trap_writes(&pages.keys().copied().collect())?;
        self.devices.restore(state)?;
        vmgenid::notify_guest(irq_routing)
    }

    /// Reads the state of a paused machine. The devices stay suspended until `while_suspended` has
    /// returned, so that it sees guest memory and images that nothing changes.
    pub fn save<T>(
        &self,
        kvm: &Kvm,
        while_suspended: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(saved::Machine, T)> {
        let reader = StateReader::new(kvm, &self.vm.fd)?;
        let vcpus = self.cpus.lock_for_snapshot()?;
        // Devices come first, so that their last interrupts have reached the interrupt controllers.
        let result = self.devices.suspend().and_then(|(pci, mmio)| {
            let state = saved::Machine {
                pci,
                mmio,
                serial: self.serial.save(),
                irqchip: reader.irqchip()?,
                clock: reader.clock(&Vec::from_iter(vcpus.iter().map(|vcpu| &vcpu.arch.fd)))?,
                vcpus: (vcpus.iter())
                    .map(|vcpu| reader.vcpu(&vcpu.arch, vcpu.writes_to_save()))
                    .collect::<io::Result<_>>()?,
                protected_pages: self.memory.protection().save(),
            };
            Ok((state, while_suspended()?))
        });
        self.devices.resume();
        result
    }

    pub fn set_paused(&self, paused: bool) {
        if paused {
            self.cpus.pause();
        } else {
            self.memory.expect_pmem_writes();
            self.cpus.resume();
        }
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

fn create_vcpus(vm: &KvmVm, host_cpu: &HostCpu, count: u8, start: &Start) -> Result<Vec<Vcpu>> {
    match start {
        Start::Boot(entry) => {
            let vcpus = host_cpu.create_vcpus(&vm.fd, count, entry).context("create the vCPUs")?;
            Ok((0..count)
                .zip(vcpus)
                .map(|(index, vcpu)| Vcpu::new(index, vcpu, Vec::new()))
                .collect())
        }
        Start::Restore(snapshot) => {
            let state = &snapshot.vm.machine;
            let vcpus = arch::restore_vcpus(&vm.fd, host_cpu, count, state)
                .map_err(Error::restoring(&snapshot.directory))?;
            let vcpus = (0..count).zip(vcpus).zip(&state.vcpus);
            Ok(vcpus
                .map(|((index, vcpu), saved)| Vcpu::new(index, vcpu, saved.pending_writes.clone()))
                .collect())
        }
    }
}
