//! A guest on KVM, from its first instruction or from a snapshot to its power-off or reset.

mod acpi;
pub mod boot;
mod counters;
mod cpuid;
mod essential;
mod gate;
mod generation;
mod ioctl;
pub mod layout;
mod memory;
mod movable;
mod mp_table;
mod passthrough;
mod platform;
mod plugging;
mod pmem;
mod ram_slots;
mod regions;
mod saving;
mod serial;
mod signals;
pub mod teardown;
mod threads;
mod timing;
mod truncation;
mod vcpu;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

pub use acpi::Bus;
use boot::Loaded;
use counters::KvmCounters;
pub use cpuid::has_virtualization;
pub use ioctl::IoctlError;
use ioctl::Named;
use kvm_bindings::CpuId;
use kvm_ioctls::{Kvm, VmFd};
use memory::VmWithMemory;
pub use memory::{HUGE_PAGE_SIZE, Overlay, allocate};
use passthrough::HostDevices;
use platform::Platform;
pub use plugging::{Attached, Backend};
pub use pmem::PmemRange;
use ram_slots::RamSlots;
use ringlet_sandbox as sandbox;
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Layout, Memory};
pub use saving::MachineState;
pub use serial::Ends;
use serial::{SerialLine, SerialRegisters};
use threads::Vcpus;
use truncation::Guard;
use vcpu::Vcpu;
pub use vcpu::{Report, Reporter};
use vm_memory::GuestMemoryBackend;
use wiring::KvmWiring;

use crate::config::Timing;
use crate::ending::Ending;
use crate::error::{Doing, invalid};
use crate::keeper::Keeper;
use crate::protection::Protection;
use crate::snapshot::Snapshot;
use crate::{Counters, Error, Result};

/// What a machine is made of. It outlasts a reset.
pub struct Hardware {
    pub cpus: u8,
    pub timing: Timing,
    pub ring: Layout,
    /// By their slots.
    pub devices: BTreeMap<u8, Attached>,
    /// Where the room for pmem ends.
    pub end_of_pmem: u64,
    pub serial: Ends,
    pub protection: Arc<Protection>,
}

impl Hardware {
    pub fn pmem(&self) -> Vec<PmemRange> {
        pmem_of(&self.devices)
    }
}

/// In the order of their addresses.
pub fn pmem_of(devices: &BTreeMap<u8, Attached>) -> Vec<PmemRange> {
    let mut pmem: Vec<_> = devices.values().filter_map(|it| it.pmem.clone()).collect();
    pmem.sort_by_key(|it| it.address);
    pmem
}

/// Memory that is ready for a machine, and how its vCPUs begin.
pub enum Start {
    Boot(Loaded),
    Restore(Memory, Arc<Snapshot>),
}

/// A running guest. Dropping it stops the guest.
pub struct Machine {
    // Dropped in this order: the serial line may be holding up a vCPU.
    serial: SerialLine,
    vcpus: Vcpus,
    power_button: Arc<EventFd>,
    hotplug_interrupt: Arc<EventFd>,
    counters: KvmCounters,
    ram: RamSlots,
    platform: Arc<Platform>,
    wiring: Arc<KvmWiring>,
    keeper: Option<Arc<Keeper>>,
    host_devices: HostDevices,
    vm: Arc<VmWithMemory>,
    /// The end of the addresses that the guest can use.
    reach: u64,
}

impl Machine {
    /// The machine is paused at first.
    pub fn new(
        kvm: &Kvm,
        hardware: &Hardware,
        start: &Start,
        ending: &Arc<Ending>,
        reporter: &Reporter,
    ) -> Result<Self> {
        let (Start::Boot(Loaded { memory, .. }) | Start::Restore(memory, _)) = start;
        generation::renew(memory).doing("choose the VM's generation ID")?;
        let supported = kvm
            .get_supported_cpuid(kvm_bindings::KVM_MAX_CPUID_ENTRIES)
            .named("KVM_GET_SUPPORTED_CPUID");
        let supported = supported.doing("ask KVM for its processor features")?;
        let reach = 1 << cpuid::address_bits(&supported).min(63);
        check_reach(reach, memory.mapping().last_addr().0 + 1, "pmem")?;

        let vm = Arc::new(create_vm(kvm, memory).doing("create a KVM VM")?);
        let ram = RamSlots::new(vm.clone()).doing("give KVM the memory")?;
        timing::set_up(&vm.fd, &hardware.timing)?;
        let guard = Arc::<Guard>::default();
        let wiring = Arc::new(KvmWiring::new(vm.clone(), guard.clone()).doing("route interrupts")?);
        // A restored device interrupts at once, so the APICs must be there before it.
        let (vcpus, registers) = match start {
            Start::Boot(guest) => {
                let vcpus = new_vcpus(&vm.fd, &supported, hardware.cpus, guest);
                (vcpus.doing("create the vCPUs")?, &SerialRegisters::default())
            }
            Start::Restore(_, snapshot) => {
                let state = &snapshot.vm.machine;
                let vcpus = state.create_vcpus(&vm.fd, &supported, hardware.cpus);
                (vcpus.map_err(Error::restoring(&snapshot.directory))?, &state.serial)
            }
        };

        let pin = |pin| wiring.pin(pin).doing("connect an interrupt");
        let (ends, interrupt) = (hardware.serial.clone(), pin(layout::SERIAL_IRQ)?);
        let serial = SerialLine::new(ends, registers, interrupt, ending.clone());
        let serial = serial.doing("create the serial port")?;
        let platform =
            Platform::new(guard, hardware, serial.port.clone(), vm.clone(), reporter.clone());
        let platform = Arc::new(platform);

        let counters = KvmCounters::open(&vm.fd, vcpus.iter().map(|vcpu| &vcpu.fd));
        let mut machine = Self {
            serial,
            vcpus: Vcpus::paused(),
            ram,
            power_button: pin(layout::POWER_BUTTON_IRQ)?,
            counters: counters.doing("open KVM's statistics")?,
            hotplug_interrupt: pin(layout::HOTPLUG_IRQ)?,
            platform: platform.clone(),
            keeper: sandbox::is_on().then(Keeper::start).transpose().doing("start a thread")?,
            host_devices: HostDevices::default(),
            wiring,
            vm,
            reach,
        };
        for (&slot, device) in &hardware.devices {
            machine.attach(slot, device, hardware.ring, Some(reporter.clone()))?;
        }
        machine.place_bars(hardware.end_of_pmem)?;
        for vcpu in vcpus {
            let host_cpus = hardware.timing.affinity.get(&vcpu.index.into()).cloned();
            machine.vcpus.add(vcpu, host_cpus, platform.clone(), reporter.clone())?;
        }
        if let Start::Restore(_, snapshot) = start {
            let restored = machine.restore(&snapshot.vm.machine, hardware);
            restored.map_err(Error::restoring(&snapshot.directory))?;
        }
        Ok(machine)
    }

    fn place_bars(&self, end_of_pmem: u64) -> Result<()> {
        let (low, high) = (layout::PCI_WINDOW, layout::high_pci_window(end_of_pmem));
        let [low_end, high_end] = self.platform.pci.place_bars(low.start.into(), high.start);
        if low_end > low.end.into() {
            invalid!("the devices' registers don't fit below 4 GiB; pass fewer devices through");
        } else if high_end > high.start {
            check_reach(self.reach, high_end, "smaller DAX windows and devices")?;
        }
        Ok(())
    }

    pub fn memory(&self) -> &Memory {
        &self.vm.memory
    }

    pub fn set_paused(&self, paused: bool) {
        if paused {
            return self.vcpus.pause();
        }
        self.platform.pmem.read().values().for_each(pmem::Registered::expect_writes);
        self.vcpus.resume();
    }

    /// Makes KVM hand over the writes to these pages, and to no others. The machine must be paused.
    pub fn trap_writes(&mut self, pages: &BTreeSet<u64>) -> Result<()> {
        self.ram.trap(pages).doing("change KVM's memory slots")
    }

    pub fn counters(&self, hardware: &Hardware) -> Result<Counters> {
        let mut counters = self.counters.read().doing("read KVM's statistics")?;
        for (&slot, Attached { id, backend, .. }) in &hardware.devices {
            let Backend::Virtio(device) = backend else { continue };
            let queues = self.platform.pci.counts(slot).into_iter();
            let queues = queues.map(|(index, counts)| (format!("{id}/queue{index}"), counts));
            for (source, counts) in queues.chain([(id.clone(), device.counts())]) {
                for (name, count) in counts {
                    counters.entry(source.clone()).or_default().insert(name.into(), count);
                }
            }
        }
        Ok(counters)
    }

    /// Stops the guest, and leaves its memory as a new machine expects to find it.
    pub fn dismantle(self) {
        let Self { serial, vcpus, platform, vm, .. } = self;
        drop((serial, vcpus));
        std::mem::take(&mut *platform.pmem.write()).into_values().for_each(|it| it.unregister(&vm));
    }

    pub fn press_power_button(&self) {
        event::signal(&self.power_button).expect("an eventfd of our own takes a write");
    }
}

fn check_reach(reach: u64, end: u64, what: &str) -> Result<()> {
    if end > reach {
        let gib = reach >> 30;
        invalid!("this host's guests can address only {gib} GiB; ask for less memory or {what}");
    }
    Ok(())
}

fn new_vcpus(vm: &VmFd, supported: &CpuId, count: u8, guest: &Loaded) -> io::Result<Vec<Vcpu>> {
    let create = |index| {
        let vcpu = Vcpu::new(vm, index, cpuid::for_vcpu(supported, index, count), [].into())?;
        guest.set_up(&vcpu.fd, index == 0).map(|()| vcpu)
    };
    (0..count).map(create).collect()
}

fn create_vm(kvm: &Kvm, memory: &Memory) -> io::Result<VmWithMemory> {
    // A signal can interrupt this, while it takes the locks of all of the process's mappings.
    let fd = loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.named("KVM_CREATE_VM")?,
        }
    };
    let vm = VmWithMemory::new(fd, memory.clone());
    vm.fd.set_identity_map_address(layout::KVM_IDENTITY_MAP).named("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.fd.set_tss_address(layout::KVM_TSS).named("KVM_SET_TSS_ADDR")?;
    vm.fd.create_irq_chip().named("KVM_CREATE_IRQCHIP")?;
    Ok(vm)
}
