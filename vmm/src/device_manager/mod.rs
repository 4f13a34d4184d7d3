//! Opens a VM's devices, and attaches them to a machine's PCI bus, at boot or by hotplug.

mod activation_thread;
mod exhaustion;
mod hypervisor;
mod open;
mod vfio;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use activation_thread::ActivationThread;
use exhaustion::FatalOnExhaustion;
pub use exhaustion::{FatalErrorSink, check_threads_available};
use hypervisor::KvmHypervisor;
pub use open::{DeviceEvent, DeviceEventSink, DeviceOpener};
use ringlet_bus::pci::{PciBus, VirtioPci};
use ringlet_devices::{DEFAULT_POLL, GuestDevice};
use ringlet_vfio::Location;
use ringlet_virtqueue::Layout;
use vfio::VfioDevices;

use crate::arch::layout::HOTPLUG_GSI;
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
}

/// A VM's devices, by PCI slot.
pub type OpenDevices = BTreeMap<u8, OpenDevice>;

/// The pmem among `devices`, in address order.
pub fn pmem_ranges(devices: &OpenDevices) -> Vec<PmemRange> {
    let mut ranges: Vec<_> = devices.values().filter_map(|device| device.pmem.clone()).collect();
    ranges.sort_by_key(|range| range.address);
    ranges
}

/// The PCI bus of one machine, and what its devices need of KVM.
pub struct DeviceManager {
    pci: Arc<PciBus>,
    hotplug_ged: Ged,
    hypervisor: Arc<KvmHypervisor>,
    /// `None` if a vCPU's thread has nothing that workers must not inherit.
    activation_thread: Option<Arc<ActivationThread>>,
    vfio: VfioDevices,
    ring: Layout,
    on_fatal_error: FatalErrorSink,
}

impl DeviceManager {
    pub fn new(
        vm: Arc<KvmVm>,
        memory: Arc<MemoryManager>,
        irq_routing: Arc<IrqRouting>,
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
            pci: Arc::default(),
            hotplug_ged: Ged::new(&irq_routing, HOTPLUG_GSI).context("connect an interrupt")?,
            activation_thread: activation_thread.transpose().context("start a thread")?,
            hypervisor: Arc::new(KvmHypervisor { vm, memory, irq_routing }),
            vfio: VfioDevices::default(),
            ring,
            on_fatal_error,
        })
    }

    pub fn pci(&self) -> &Arc<PciBus> {
        &self.pci
    }

    /// Puts `device` in `slot` without telling the guest. The slot stays empty after an error. For
    /// pmem, the vCPUs must be paused.
    pub fn attach(&mut self, slot: u8, device: &OpenDevice) -> Result<()> {
        match &device.backend {
            Backend::Virtio(virtio) => {
                let function = self.virtio_function(virtio.clone())?;
                if let Some(range) = &device.pmem {
                    self.hypervisor.memory.add_pmem(slot, range)?;
                }
                self.pci.insert(slot, function);
            }
            Backend::Vfio(location) => {
                let function = self.vfio.open(location, &self.hypervisor);
                self.pci.insert(slot, function.map_err(Error::passing_through(location.name()))?);
            }
        }
        Ok(())
    }

    fn virtio_function(&self, mut device: Arc<dyn GuestDevice>) -> Result<VirtioPci> {
        if let Some(thread) = &self.activation_thread {
            device = thread.wrap(device);
        }
        let device = FatalOnExhaustion { device, on_fatal_error: self.on_fatal_error.clone() };
        let memory = self.hypervisor.memory.memory();
        VirtioPci::new(Arc::new(device), self.ring, memory, self.hypervisor.clone())
            .context("create a virtio device")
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
            let queues = self.pci.queue_counts(slot).into_iter();
            let queues = queues.map(|(index, counts)| (format!("{id}/queue{index}"), counts));
            for (source, counts) in queues.chain([(id.clone(), device.counts())]) {
                for (name, count) in counts {
                    counters.entry(source.clone()).or_default().insert(name.into(), count);
                }
            }
        }
    }
}
