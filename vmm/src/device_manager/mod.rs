//! Opens a VM's devices, and attaches them to a machine, at boot or by hotplug.

mod activation_thread;
mod exhaustion;
mod held;
mod host_ends;
mod hypervisor;
mod mmio;
mod open;
mod vfio;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, LazyLock};

use activation_thread::ActivationThread;
use exhaustion::FatalOnExhaustion;
pub use exhaustion::{FatalErrorSink, check_threads_available};
use held::HeldAfterLoad;
pub use host_ends::{HostEnds, Inheritance, lend_listener};
use hypervisor::KvmHypervisor;
use mmio::MmioDevices;
pub use open::{
    DeviceEvent, DeviceEventSink, DeviceOpener, RateLimiters, reset_scratch_disk, temporary_file,
};
use ringlet_bus::mmio::VirtioMmio;
use ringlet_bus::pci::{PciBus, VirtioPci};
use ringlet_devices::block;
use ringlet_devices::image::Image;
use ringlet_devices::{DEFAULT_POLL, GuestDevice, Handover};
use ringlet_state::{machine as saved, pci, virtio};
use ringlet_vfio::Location;
use ringlet_virtqueue::Layout;
use vfio::VfioDevices;

use crate::arch::VirtioBus;
use crate::arch::layout::{self, HOTPLUG_GSI};
use crate::config::Transport;
use crate::error::{Context, Error, Result};
use crate::kvm::{Counters, IrqRouting, KvmVm};
use crate::memory::{MemoryManager, PmemRange};
use crate::passt::Passt;
use crate::platform::Ged;

pub enum Backend {
    Virtio(Arc<dyn GuestDevice>),
    /// A host device. Each machine opens it again, which is how VFIO resets a device.
    Vfio(Location),
}

/// A device with its files open. It outlives a reboot.
pub struct OpenDevice {
    pub id: String,
    pub backend: Backend,
    pub pmem: Option<PmemRange>,
    pub passt: Option<Passt>,
    /// For a resize, if it is a user's disk that this process serves.
    pub disk: Option<Arc<block::Disk>>,
    pub host_ends: HostEnds,
    /// Whether it is one function of a PCI device that may have more.
    pub is_multifunction: bool,
}

impl OpenDevice {
    /// The image of a disk or of pmem, unless a daemon has it.
    pub fn image(&self) -> Option<&Image> {
        match (&self.pmem, &self.backend) {
            (Some(pmem), _) => Some(pmem.image.image()),
            (None, Backend::Virtio(device)) => device.image(),
            (None, Backend::Vfio(_)) => None,
        }
    }

    /// The device, unless it is passed through.
    pub fn virtio(&self) -> Option<&Arc<dyn GuestDevice>> {
        match &self.backend {
            Backend::Virtio(device) => Some(device),
            Backend::Vfio(_) => None,
        }
    }

    fn handover(&self) -> Option<&dyn Handover> {
        self.virtio()?.handover()
    }

    /// See [`Handover::begin_release`].
    pub fn begin_release(&self) -> io::Result<()> {
        if let Some(pmem) = &self.pmem {
            pmem.image.sync()?;
            pmem.image.image().release()?;
        }
        self.handover().map_or(Ok(()), Handover::begin_release)
    }

    pub fn finish_release(&self) -> io::Result<()> {
        self.handover().map_or(Ok(()), Handover::release)
    }

    /// See [`Handover::acquire`].
    pub fn acquire(&self) -> io::Result<()> {
        if let Some(pmem) = &self.pmem {
            pmem.image.image().acquire(|| Ok(()))?;
        }
        self.handover().map_or(Ok(()), Handover::acquire)
    }
}

/// A VM's devices, by slot.
pub type OpenDevices = BTreeMap<u8, OpenDevice>;

/// The pmem among `devices`, in address order.
pub fn pmem_ranges(devices: &OpenDevices) -> Vec<PmemRange> {
    let mut ranges: Vec<_> = devices.values().filter_map(|device| device.pmem.clone()).collect();
    ranges.sort_by_key(|range| range.address);
    ranges
}

/// The devices of one machine, and what they need of KVM.
pub struct DeviceManager {
    transport: Transport,
    /// With virtio-mmio, this stays empty, and the guest doesn't see it.
    pci: Arc<PciBus>,
    mmio: MmioDevices,
    hotplug_ged: Ged,
    hypervisor: KvmHypervisor,
    /// `None` if a vCPU's thread has nothing that workers must not inherit.
    activation_thread: Option<Arc<ActivationThread>>,
    vfio: VfioDevices,
    ring: Layout,
    has_firmware: bool,
    holds_loaded_devices: bool,
    on_fatal_error: FatalErrorSink,
}

impl DeviceManager {
    pub fn new(
        vm: Arc<KvmVm>,
        memory: Arc<MemoryManager>,
        irq_routing: Arc<IrqRouting>,
        transport: Transport,
        ring: Layout,
        has_pinned_vcpus: bool,
        on_fatal_error: FatalErrorSink,
    ) -> Result<Self> {
        if has_pinned_vcpus {
            // The default depends on how many CPUs the thread that computes it may use.
            LazyLock::force(&DEFAULT_POLL);
        }
        let needs_thread = ringlet_sandbox::is_on() || has_pinned_vcpus;
        let activation_thread = needs_thread.then(ActivationThread::start);
        Ok(Self {
            transport,
            pci: Arc::default(),
            mmio: MmioDevices::default(),
            hotplug_ged: Ged::new(&irq_routing, HOTPLUG_GSI).context("connect an interrupt")?,
            activation_thread: activation_thread.transpose().context("start a thread")?,
            hypervisor: KvmHypervisor { vm, memory, irq_routing, requester_id: 0 },
            vfio: VfioDevices::default(),
            ring,
            has_firmware: false,
            holds_loaded_devices: false,
            on_fatal_error,
        })
    }

    /// Makes the PCI bus one that firmware can use. Call this before attaching devices.
    pub fn expect_firmware(&mut self) {
        self.pci = Arc::new(PciBus::for_firmware());
        self.has_firmware = true;
    }

    /// Makes a [`restore`](Self::restore) leave the devices suspended. Call this before attaching them.
    pub fn expect_migration(&mut self) {
        self.holds_loaded_devices = true;
    }

    pub fn pci(&self) -> &Arc<PciBus> {
        &self.pci
    }

    /// What the vCPUs' accesses must reach.
    pub fn virtio_bus(&self) -> VirtioBus {
        match self.transport {
            Transport::Pci => VirtioBus::Pci(self.pci.clone()),
            Transport::Mmio => VirtioBus::Mmio(self.mmio.0.clone()),
        }
    }

    /// Gives the shared memory regions of virtio-mmio devices their addresses.
    pub fn place_mmio_regions(&self, pmem_end: u64) -> Result<()> {
        self.mmio.place_regions(&self.hypervisor.memory, pmem_end)
    }

    /// Stops every device, and returns the state. Call [`resume`](Self::resume) even after an error.
    pub fn suspend(&self) -> io::Result<(pci::Bus, Vec<virtio::Mmio>)> {
        Ok((self.pci.suspend()?, self.mmio.suspend()?))
    }

    pub fn resume(&self) {
        self.pci.resume();
        self.mmio.resume();
    }

    /// Has every device mark its writes in the dirty log that guest memory has now, if any.
    pub fn follow_dirty_log(&self) -> io::Result<()> {
        self.pci.follow_dirty_log().and(self.mmio.follow_dirty_log())
    }

    pub fn restore(&self, state: &saved::Machine) -> io::Result<()> {
        self.pci.restore(&state.pci)?;
        self.mmio.restore(&state.mmio)
    }

    /// Puts `device` in `slot` without telling the guest. The slot stays empty after an error. For
    /// pmem, the vCPUs must be paused.
    pub fn attach(&mut self, slot: u8, device: &OpenDevice) -> Result<()> {
        match &device.backend {
            Backend::Virtio(virtio) => {
                self.attach_virtio(slot, virtio.clone(), device.is_multifunction)
                    .context("create a virtio device")?;
                if let Some(range) = &device.pmem {
                    let added = self.hypervisor.memory.add_pmem(slot, range);
                    added.inspect_err(|_| self.pci.remove(slot))?;
                }
            }
            Backend::Vfio(location) => {
                let function = self.vfio.open(location, &self.hypervisor.for_slot(slot));
                self.pci.insert(slot, function.map_err(Error::passing_through(location.name()))?);
            }
        }
        Ok(())
    }

    fn attach_virtio(
        &mut self,
        slot: u8,
        mut device: Arc<dyn GuestDevice>,
        is_multifunction: bool,
    ) -> io::Result<()> {
        if self.holds_loaded_devices {
            device = Arc::new(HeldAfterLoad(device));
        }
        if let Some(thread) = &self.activation_thread {
            device = thread.wrap(device);
        }
        let device = FatalOnExhaustion { device, on_fatal_error: self.on_fatal_error.clone() };
        let device = Arc::new(device);
        let hypervisor = &self.hypervisor;
        let memory = hypervisor.memory.memory();
        match self.transport {
            Transport::Pci => {
                let mut function =
                    VirtioPci::new(device, self.ring, memory, hypervisor.for_slot(slot))?;
                if is_multifunction {
                    function.set_multifunction();
                }
                if self.has_firmware {
                    function.keep_registers_below_4_gib();
                }
                self.pci.insert(slot, function);
            }
            Transport::Mmio => {
                let (registers, gsi) = layout::virtio_mmio(slot);
                let irqfd = hypervisor.irq_routing.pin_irqfd(gsi)?;
                let device =
                    VirtioMmio::new(device, self.ring, memory, hypervisor, registers.start, irqfd)?;
                self.mmio.0.insert(slot, Arc::new(device));
            }
        }
        Ok(())
    }

    /// Attaches `device` and tells the guest, which then assigns its BARs.
    pub fn hotplug(&mut self, slot: u8, device: &OpenDevice) -> Result<()> {
        self.attach(slot, device)?;
        self.pci.hotplug().report_added(slot);
        self.raise_ged_irq();
        Ok(())
    }

    /// Asks the guest to eject the device in `slot`.
    pub fn request_eject(&self, slot: u8) {
        self.pci.hotplug().request_eject(slot);
        self.raise_ged_irq();
    }

    /// Has the guest read the hotplug controller.
    pub fn raise_ged_irq(&self) {
        self.hotplug_ged.raise_irq();
    }

    pub fn detach(&self, slot: u8) {
        self.pci.remove(slot);
        self.hypervisor.memory.remove_pmem(slot);
    }

    /// Adds the counters of each virtio device and of its queues.
    pub fn add_counters(&self, devices: &OpenDevices, counters: &mut Counters) {
        for (&slot, OpenDevice { id, backend, .. }) in devices {
            let Backend::Virtio(device) = backend else { continue };
            let queues = match self.mmio.0.get(&slot) {
                Some(device) => device.queue_counts(),
                None => self.pci.queue_counts(slot),
            };
            let queues =
                queues.into_iter().map(|(index, counts)| (format!("{id}/queue{index}"), counts));
            for (source, counts) in queues.chain([(id.clone(), device.counts())]) {
                for (name, count) in counts {
                    counters.entry(source.clone()).or_default().insert(name.into(), count);
                }
            }
        }
    }
}
