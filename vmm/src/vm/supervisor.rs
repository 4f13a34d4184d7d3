//! The thread that owns a running VM: its machine, and the resources that outlive a reboot.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvm_ioctls::Kvm;
use parking_lot::Mutex;
use ringlet_devices::fs::AgentRequest;
use ringlet_devices::vsock::Connector;
use ringlet_state::snapshot::{DevicePlacement, Placement};
use ringlet_sys::threads::catch_panic;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::Memory;

use super::events::{Event, EventBroadcaster};
use super::machine::{InitialState, Machine, VmResources};
use super::migrate::Departure;
use super::payload::Payload;
use super::thread_scope::ThreadScope;
use super::warm;
use crate::arch::registers::watchdog;
use crate::config::{Device, VmConfig};
use crate::cpu::VcpuEvent;
use crate::device_manager::{DeviceEvent, DeviceEventSink, OpenDevice, pmem_ranges};
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::guest::ShareRequests;
use crate::kvm::{Counters, teardown};
use crate::memory::PageProtection;
use crate::migration::Status;
use crate::outcome::Outcome;
use crate::snapshot::images::{self, Purpose};
use crate::snapshot::{SavedVm, Writer};

/// A guest that is still booting misses a hotplug interrupt, so it is repeated at this interval.
const HOTPLUG_RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub type Reply<T> = mpsc::Sender<T>;

/// A message to the supervisor.
pub enum Request {
    /// From the machine that started after this many `reboots`.
    Vcpu {
        reboots: u64,
        event: VcpuEvent,
    },
    Device(DeviceEvent),
    Stop,
    Reboot(Reply<Result<()>>),
    PressPowerButton,
    SetPaused(bool, Reply<Result<()>>),
    Counters(Reply<Result<Counters>>),
    Memory(Reply<Memory>),
    ProtectPage(u64, PageProtection, Reply<Result<()>>),
    /// The writer comes back with guest memory written.
    Save(Box<Writer>, Purpose, Reply<io::Result<(Box<Writer>, SavedVm)>>),
    AddDevice(Box<NewDevice>, Reply<Result<()>>),
    /// The reply comes once the guest has ejected the device with this id.
    RemoveDevice(String, Reply<Result<()>>),
    ResizeCpus(u32, Reply<Result<bool>>),
    ResizeMemory(u64, Reply<Result<()>>),
    ResizeDisk(String, u64, Reply<Result<()>>),
    Migration(MigrationStep),
    /// From the supervisor's own timer.
    WatchdogExpired,
}

type MigrationStep = Box<dyn FnOnce(&mut Supervisor, &Machine) + Send>;

impl Request {
    /// Answers a request that would change a VM which is migrating, and returns any other.
    fn refuse_change(self) -> Option<Self> {
        match self {
            Self::Reboot(reply)
            | Self::ProtectPage(_, _, reply)
            | Self::AddDevice(_, reply)
            | Self::RemoveDevice(_, reply)
            | Self::ResizeMemory(_, reply)
            | Self::ResizeDisk(_, _, reply) => drop(reply.send(Err(Error::Migrating))),
            Self::ResizeCpus(_, reply) => drop(reply.send(Err(Error::Migrating))),
            Self::Save(_, _, reply) => drop(reply.send(Err(io::Error::other(Error::Migrating)))),
            harmless => return Some(harmless),
        }
        None
    }
}

/// Forwards the events of devices to the supervisor.
pub fn device_event_sink(requests: mpsc::Sender<Request>) -> DeviceEventSink {
    Arc::new(move |event| drop(requests.send(Request::Device(event))))
}

/// An open device for hotplug.
pub struct NewDevice {
    pub config: Device,
    pub device: OpenDevice,
    pub placement: DevicePlacement,
    pub vsock: Option<Connector>,
}

/// What the supervisor keeps up to date for the [`Vm`](super::Vm).
#[derive(Default)]
pub struct SharedState {
    /// The current config. It is cleared when the VM ends, since it may hold file descriptors.
    pub config: Mutex<VmConfig>,
    pub placement: Mutex<Placement>,
    pub vsock: Mutex<Option<Connector>>,
    pub paused: AtomicBool,
    /// Present during a migration, and after one that has succeeded.
    pub migration: Mutex<Option<Arc<Status>>>,
    pub outcome: Arc<Outcome>,
    pub events: EventBroadcaster,
}

impl SharedState {
    fn set_outcome(&self, result: Result<Exit>) {
        *self.config.lock() = VmConfig::default();
        let event = result.as_ref().map_or(Event::Failed, |&exit| Event::Ended(exit));
        // The process may exit as soon as the outcome is known.
        self.events.send_after(event, || self.outcome.set(result));
    }
}

pub struct Supervisor {
    pub kvm: Kvm,
    pub resources: VmResources,
    pub payload: Payload,
    /// The protocol version of the agent. `None` for a guest with its own init.
    pub agent_version: Option<u32>,
    pub reboots: u64,
    pub inbox: mpsc::Receiver<Request>,
    /// The other end of the inbox.
    pub requests: mpsc::Sender<Request>,
    pub shared: Arc<SharedState>,
    /// The callers that wait for the guest to eject each slot.
    pub eject_waiters: BTreeMap<u8, Vec<Reply<Result<()>>>>,
    /// The warm-start entry that the guest came from, if that has no working set yet.
    pub needs_working_set: Option<warm::CacheEntry>,
    /// Started on first use. It is dropped after the devices, whose end interrupts its wait.
    pub share_requests: Option<ShareRequests>,
    pub threads: ThreadScope,
    /// When the watchdog counts down next.
    pub next_tick: Instant,
    /// A reboot ends a migration by dropping this.
    pub departure: Option<Departure>,
    /// Whether the devices are suspended, and their files free for a migration's receiver.
    pub is_released: bool,
    pub has_migrated: bool,
    /// When a guest that has arrived is yet to announce itself.
    pub announcements: VecDeque<Instant>,
}

impl Supervisor {
    pub fn create_machine(&self, initial: &InitialState) -> Result<Machine> {
        let requests = self.requests.clone();
        let reboots = self.reboots;
        let events = Arc::new(move |event| drop(requests.send(Request::Vcpu { reboots, event })));
        let outcome = &self.shared.outcome;
        let machine = Machine::new(&self.kvm, &self.resources, initial, outcome, events)?;
        self.resume_unless_paused(&machine);
        Ok(machine)
    }

    /// Serves requests until the VM ends. Its locks and sockets are released before anyone is told.
    pub fn run(self, machine: Machine) {
        let shared = self.shared.clone();
        let protection = self.resources.protection.clone();
        let threads = self.threads.clone();
        let result = catch_panic(|| self.serve(machine)).unwrap_or_else(|panic| {
            threads.report(panic);
            Ok(Exit::Stopped)
        });
        teardown::close_inotify();
        // All threads are joined by now, so this sees even a panic during the last writes.
        shared.set_outcome(threads.check().and(result));
        protection.close();
    }

    fn next_request(&mut self, machine: &Machine) -> Request {
        while let Some(at) = self.announcements.front() {
            if let Ok(request) =
                self.inbox.recv_timeout(at.saturating_duration_since(Instant::now()))
            {
                return request;
            }
            self.announcements.pop_front();
            if !self.is_released {
                self.announce();
            }
        }
        while machine.has_hotplug_events() || machine.watchdog.is_some() {
            if let Some(watchdog) = &machine.watchdog
                && Instant::now() >= self.next_tick
            {
                self.next_tick = Instant::now() + watchdog::TICK;
                if !self.shared.paused.load(SeqCst) && watchdog.tick() {
                    return Request::WatchdogExpired;
                }
            }
            match self.inbox.recv_timeout(HOTPLUG_RETRY_INTERVAL) {
                Ok(request) => return request,
                Err(_) if machine.has_hotplug_events() => machine.raise_hotplug_irqs(),
                Err(_) => {}
            }
        }
        self.inbox.recv().unwrap_or(Request::Stop)
    }

    fn serve(mut self, mut machine: Machine) -> Result<Exit> {
        let exit = loop {
            let request = self.next_request(&machine);
            let request = if self.is_migrating() { request.refuse_change() } else { Some(request) };
            let Some(request) = request else { continue };
            match request {
                // Several vCPUs may report the same reset.
                Request::Vcpu { reboots, .. } if reboots != self.reboots => {}
                Request::Vcpu { event, .. } => match event {
                    VcpuEvent::Exited(Ok(Exit::Reset)) if self.agent_version.is_none() => {
                        machine = self.reboot(machine)?;
                    }
                    VcpuEvent::Exited(result) => break result?,
                    VcpuEvent::ProtectedWrite(write, _hold) => {
                        // If the protection has changed since, nobody expects to resume the VM.
                        if self.resources.protection.pauses_at(write.address) {
                            self.set_paused(&machine, true);
                        }
                        self.resources.protection.record(write);
                    }
                    VcpuEvent::EjectedCpu => machine.stop_absent_cpus(),
                    VcpuEvent::Ejected => {
                        for slot in machine.devices.pci().hotplug().take_ejected() {
                            self.handle_eject(&machine, slot);
                        }
                    }
                },
                Request::Device(DeviceEvent::Failed(error)) => return Err(error),
                Request::Device(DeviceEvent::AskAgent(request)) => self.ask_agent(request),
                Request::WatchdogExpired => {
                    tracing::warn!("the guest has not fed its watchdog, and is reset");
                    self.shared.events.send(Event::WatchdogExpired);
                    if self.agent_version.is_some() {
                        break Exit::Reset;
                    }
                    machine = self.reboot(machine)?;
                }
                Request::ResizeCpus(count, reply) => {
                    drop(reply.send(self.resize_cpus(&machine, count)))
                }
                Request::ResizeMemory(bytes, reply) => {
                    drop(reply.send(self.resize_memory(&machine, bytes)))
                }
                Request::ResizeDisk(id, bytes, reply) => {
                    drop(reply.send(self.resize_disk(&id, bytes)))
                }
                Request::Migration(step) => {
                    step(&mut self, &machine);
                    if self.has_migrated {
                        break Exit::Migrated;
                    }
                }
                Request::Stop => break Exit::Stopped,
                Request::Reboot(reply) => {
                    machine = self.reboot(machine)?;
                    self.set_paused(&machine, false);
                    let _ = reply.send(Ok(()));
                }
                Request::PressPowerButton => machine.press_power_button(),
                Request::SetPaused(paused, reply) => {
                    let result =
                        if paused { Ok(()) } else { self.take_back(&machine, Duration::ZERO) };
                    let _ = reply.send(result.map(|()| self.set_paused(&machine, paused)));
                }
                Request::Counters(reply) => {
                    let _ = reply.send(machine.counters(&self.resources.devices));
                }
                Request::Memory(reply) => drop(reply.send(machine.memory.memory().clone())),
                Request::ProtectPage(page, protection, reply) => {
                    let _ = reply.send(self.protect_page(&machine, page, protection)?);
                }
                Request::Save(mut writer, purpose, reply) => {
                    let saved = self.save(&machine, &mut writer, &purpose);
                    let _ = reply.send(saved.map(|saved| (writer, saved)));
                }
                Request::AddDevice(device, reply) => {
                    let _ = reply.send(self.add_device(&mut machine, *device));
                }
                Request::RemoveDevice(id, reply) => match self.request_eject(&machine, &id) {
                    Ok(slot) => self.eject_waiters.entry(slot).or_default().push(reply),
                    Err(error) => drop(reply.send(Err(error))),
                },
            }
        };
        if let Some(entry) = &self.needs_working_set {
            entry.record_working_set(machine.memory.memory());
        }
        Ok(exit)
    }

    fn reboot(&mut self, machine: Machine) -> Result<Machine> {
        let memory = machine.into_memory();
        self.reboots += 1;
        self.departure = None;
        self.resources.protection.clear();
        while let Some((&slot, _)) = self.eject_waiters.first_key_value() {
            self.close_device(slot);
        }
        let initial = self.payload.reload(memory, self.resources.cpus)?;
        let machine = self.create_machine(&initial)?;
        self.shared.events.send(Event::Rebooted);
        Ok(machine)
    }

    /// Pauses or resumes the VM, as its users see it.
    pub fn set_paused(&self, machine: &Machine, paused: bool) {
        machine.set_paused(paused);
        if self.shared.paused.swap(paused, SeqCst) != paused {
            self.shared.events.send(if paused { Event::Paused } else { Event::Resumed });
        }
    }

    /// Ends an internal pause, unless a user has paused the VM too.
    pub(super) fn resume_unless_paused(&self, machine: &Machine) {
        machine.set_paused(self.shared.paused.load(SeqCst));
    }

    fn ask_agent(&mut self, request: AgentRequest) {
        if self.share_requests.is_none()
            && let Some(vsock) = self.shared.vsock.lock().clone()
        {
            self.share_requests = ShareRequests::start(vsock)
                .inspect_err(|error| warn_limited!("can't reach the guest's agent: {error}"))
                .ok();
        }
        if let Some(share_requests) = &self.share_requests {
            share_requests.push(request);
        }
    }

    fn save(
        &self,
        machine: &Machine,
        writer: &mut Writer,
        purpose: &Purpose,
    ) -> io::Result<SavedVm> {
        let devices = &self.resources.devices;
        images::read_ahead(devices, purpose)?;
        machine.set_paused(true);
        let state = machine.save(&self.kvm, || {
            writer.add_memory(machine.memory.memory(), &pmem_ranges(devices))?;
            images::save(devices, purpose, writer)
        });
        // A worker that has panicked has lost its requests, so the rings can't be trusted.
        self.threads.check().map_err(io::Error::other)?;
        self.resume_unless_paused(machine);
        let (machine, images) = state?;
        let placement = self.shared.placement.lock().clone();
        let mut config = self.shared.config.lock().for_snapshot();
        config.mark_stored_images(|id| writer.has_image(id));
        Ok(SavedVm {
            config,
            placement,
            machine,
            images: Some(images),
            agent_version: self.agent_version.unwrap_or(ringlet_agent::protocol::VERSION),
        })
    }

    /// The inner error goes to the caller. The outer one means that a part of RAM has no memslot,
    /// and ends the VM.
    fn protect_page(
        &self,
        machine: &Machine,
        page: u64,
        new: PageProtection,
    ) -> Result<Result<()>> {
        const TASK: &str = "change KVM's memslots";
        let protection = &self.resources.protection;
        let mut result = protection.check(machine.memory.memory(), page, new.map);
        let before: BTreeSet<_> = protection.pages().into_keys().collect();
        let changes_memslots = result.is_ok() && before.contains(&page) == (new.map == 0);
        if changes_memslots {
            machine.set_paused(true);
            let after = &before ^ &BTreeSet::from([page]);
            result = machine.memory.trap_writes(&after).context(TASK);
            if result.is_err() {
                machine.memory.trap_writes(&before).context(TASK)?;
            }
        }
        if result.is_ok() {
            protection.set(page, new);
        }
        self.resume_unless_paused(machine);
        Ok(result)
    }

    fn add_device(&mut self, machine: &mut Machine, new: NewDevice) -> Result<()> {
        let NewDevice { config: device_config, device, placement, vsock } = new;
        if device.pmem.is_some() {
            machine.set_paused(true);
        }
        let result = machine.devices.hotplug(placement.slot, &device);
        self.resume_unless_paused(machine);
        result?;
        let id = device.id.clone();
        self.resources.devices.insert(placement.slot, device);
        self.shared.placement.lock().devices.insert(id.clone(), placement);
        if vsock.is_some() {
            *self.shared.vsock.lock() = vsock;
        }
        let mut config = self.shared.config.lock();
        config.insert(device_config);
        config.make_paths_absolute();
        self.shared.events.send(Event::DeviceAdded(id));
        Ok(())
    }

    /// Returns the device's slot.
    fn request_eject(&self, machine: &Machine, id: &str) -> Result<u8> {
        let mut config = self.shared.config.lock();
        config.check_hotplug()?;
        config.check_removable(id)?;
        if self.shared.paused.load(SeqCst) {
            return Err(Error::Paused);
        }
        let slot = self.shared.placement.lock().devices[id].slot;
        machine.devices.request_eject(slot);
        Ok(slot)
    }

    /// A guest may eject any slot, but only removable devices go.
    fn handle_eject(&mut self, machine: &Machine, slot: u8) {
        let Some(device) = self.resources.devices.get(&slot) else { return };
        let is_removable = {
            let mut config = self.shared.config.lock();
            config.hotplug && config.check_removable(&device.id).is_ok()
        };
        if is_removable {
            machine.devices.detach(slot);
            self.close_device(slot);
        }
    }

    /// Drops a device that no machine has any more, and tells those who wait for that.
    fn close_device(&mut self, slot: u8) {
        if let Some(id) = self.resources.devices.remove(&slot).map(|device| device.id) {
            self.shared.placement.lock().devices.remove(&id);
            let mut config = self.shared.config.lock();
            config.remove(&id);
            if config.vsock.is_none() {
                *self.shared.vsock.lock() = None;
            }
            self.shared.events.send(Event::DeviceRemoved(id));
        }
        for waiter in self.eject_waiters.remove(&slot).unwrap_or_default() {
            let _ = waiter.send(Ok(()));
        }
    }
}
