//! The thread that sees a VM through to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use kvm_ioctls::Kvm;
use parking_lot::Mutex;
use ringlet_devices::fs::AgentRequest;
use ringlet_devices::vsock::Connector;
use ringlet_sys::threads::catch_panic;
use ringlet_sys::warn_limited;

use crate::config::{Place, SavedConfig, VmConfig};
use crate::ending::Ending;
use crate::events::Audience;
use crate::guest::ShareRequests;
use crate::machine::{Attached, Hardware, Machine, Report, Reporter, Start};
use crate::payload::Payload;
use crate::snapshot::images::{self, Purpose};
use crate::snapshot::{SavedVm, Writer};
use crate::thread_scope::ThreadScope;
use crate::{Counters, Device, Error, Event, Exit, PageProtection, Result, warm};

/// A guest that is still booting misses the interrupt for a new device, so that is repeated.
const REMINDER: Duration = Duration::from_millis(500);

pub enum Order {
    /// From a vCPU of the machine that followed so many resets.
    Report {
        resets: u64,
        report: Report,
    },
    /// Something that outlasts a reset failed.
    Failed(Error),
    Stop,
    Reboot(mpsc::Sender<()>),
    PowerButton,
    SetPaused(bool, mpsc::Sender<()>),
    Count(mpsc::Sender<Result<Counters>>),
    Protect(u64, PageProtection, mpsc::Sender<Result<()>>),
    /// The writer comes back with the memory in it.
    Save(Box<Writer>, Purpose, mpsc::Sender<io::Result<(Box<Writer>, SavedVm)>>),
    Plug(Box<Arrival>, mpsc::Sender<Result<()>>),
    /// The reply comes when the device is gone.
    Unplug(String, mpsc::Sender<Result<()>>),
    /// From a file server.
    AskAgent(AgentRequest),
}

/// A device that is open, and has a place waiting.
pub struct Arrival {
    pub device: Device,
    pub attached: Attached,
    pub place: Place,
    pub vsock: Option<Connector>,
}

/// What the supervisor keeps up to date for the VM's handle.
#[derive(Default)]
pub struct Shared {
    /// As it is now. The end empties it, since it may hold descriptors.
    pub config: Mutex<VmConfig>,
    pub vsock: Mutex<Option<Connector>>,
    pub paused: AtomicBool,
    pub ending: Arc<Ending>,
    pub audience: Audience,
}

/// Owns all of a VM that outlasts a reset.
pub struct Supervisor {
    pub kvm: Kvm,
    pub hardware: Hardware,
    pub payload: Payload,
    pub reboots: bool,
    pub resets: u64,
    pub inbox: mpsc::Receiver<Order>,
    pub orders: mpsc::Sender<Order>,
    pub shared: Arc<Shared>,
    /// Who waits for the guest to eject each slot.
    pub recalled: BTreeMap<u8, Vec<mpsc::Sender<Result<()>>>>,
    /// The cached snapshot that the guest came from, if its working set is not known yet.
    pub untrained: Option<warm::Entry>,
    /// Started by the first such request. It comes after the devices, whose end ends its wait.
    pub share_requests: Option<ShareRequests>,
    pub threads: ThreadScope,
}

impl Shared {
    fn end(&self, outcome: Result<Exit>) {
        *self.config.lock() = VmConfig::default();
        let event = outcome.as_ref().map_or(Event::Failed, |&exit| Event::Ended(exit));
        self.ending.end(outcome);
        self.audience.tell(event);
    }
}

impl Supervisor {
    pub fn start(&self, start: &Start) -> Result<Machine> {
        let (orders, resets) = (self.orders.clone(), self.resets);
        let reporter: Reporter =
            Arc::new(move |report| drop(orders.send(Order::Report { resets, report })));
        let ending = &self.shared.ending;
        let machine = Machine::new(&self.kvm, &self.hardware, start, ending, &reporter)?;
        self.follow_pause(&machine);
        Ok(machine)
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

    fn next_order(&self, machine: &Machine) -> Order {
        while machine.has_news() {
            match self.inbox.recv_timeout(REMINDER) {
                Ok(order) => return order,
                Err(_) => machine.tell_news(),
            }
        }
        self.inbox.recv().unwrap_or(Order::Stop)
    }

    /// By the time anyone hears of the end, locks and sockets have been released.
    pub fn run(self, machine: Machine) {
        let shared = self.shared.clone();
        let protection = self.hardware.protection.clone();
        let threads = self.threads.clone();
        let outcome = catch_panic(|| self.take_orders(machine)).unwrap_or_else(|panic| {
            threads.report(panic);
            Ok(Exit::Stopped)
        });
        crate::machine::teardown::close_inotify();
        // All threads are joined by now, so even a panic during the last writes shows.
        shared.end(threads.check().and(outcome));
        protection.close();
    }

    fn take_orders(mut self, mut machine: Machine) -> Result<Exit> {
        loop {
            match self.next_order(&machine) {
                // Several vCPUs may report the end of one machine.
                Order::Report { resets, .. } if resets != self.resets => {}
                Order::Report { report, .. } => match report {
                    Report::Ended(Ok(Exit::Reset)) if self.reboots => {
                        machine = self.reboot(machine)?;
                    }
                    Report::Ended(outcome) => return outcome.inspect(|_| self.train(&machine)),
                    Report::Caught(write, _hold) => {
                        // The page may have changed since, and then nobody expects to resume.
                        if self.hardware.protection.pauses_at(write.address) {
                            self.set_paused(&machine, true);
                        }
                        self.hardware.protection.record(write);
                    }
                    Report::Ejected => {
                        machine.take_ejected().for_each(|slot| self.unplug(&mut machine, slot));
                    }
                },
                Order::Failed(error) => return Err(error),
                Order::Stop => {
                    self.train(&machine);
                    return Ok(Exit::Stopped);
                }
                Order::Reboot(done) => {
                    machine = self.reboot(machine)?;
                    self.set_paused(&machine, false);
                    let _ = done.send(());
                }
                Order::AskAgent(request) => self.ask_agent(request),
                Order::PowerButton => machine.press_power_button(),
                Order::SetPaused(paused, done) => {
                    self.set_paused(&machine, paused);
                    let _ = done.send(());
                }
                Order::Count(reply) => drop(reply.send(machine.counters(&self.hardware))),
                Order::Protect(page, protection, reply) => {
                    drop(reply.send(self.protect(&mut machine, page, protection)?));
                }
                Order::Save(mut writer, purpose, reply) => {
                    let saved = self.save(&machine, &mut writer, purpose);
                    drop(reply.send(saved.map(|state| (writer, state))));
                }
                Order::Plug(arrival, reply) => drop(reply.send(self.plug(&mut machine, *arrival))),
                Order::Unplug(id, reply) => match self.recall(&machine, &id) {
                    Ok(slot) => self.recalled.entry(slot).or_default().push(reply),
                    Err(error) => drop(reply.send(Err(error))),
                },
            }
        }
    }

    fn reboot(&mut self, machine: Machine) -> Result<Machine> {
        let memory = machine.memory().clone();
        machine.dismantle();
        self.resets += 1;
        self.hardware.protection.clear();
        while let Some((&slot, _)) = self.recalled.first_key_value() {
            self.forget(slot);
        }
        let guest = self.payload.software()?.reload(memory, self.hardware.cpus)?;
        let machine = self.start(&Start::Boot(guest))?;
        self.shared.audience.tell(Event::Rebooted);
        Ok(machine)
    }

    pub fn set_paused(&self, machine: &Machine, paused: bool) {
        machine.set_paused(paused);
        if self.shared.paused.swap(paused, SeqCst) != paused {
            self.shared.audience.tell(if paused { Event::Paused } else { Event::Resumed });
        }
    }

    /// Ends a pause of our own.
    fn follow_pause(&self, machine: &Machine) {
        machine.set_paused(self.shared.paused.load(SeqCst));
    }

    fn train(&mut self, machine: &Machine) {
        self.untrained.take().inspect(|entry| entry.learn(machine.memory()));
    }

    fn save(
        &self,
        machine: &Machine,
        writer: &mut Writer,
        purpose: Purpose,
    ) -> io::Result<SavedVm> {
        let devices = &self.hardware.devices;
        images::read_ahead(devices, purpose)?;
        machine.set_paused(true);
        let state = machine.save(&self.kvm, &self.hardware, || {
            writer.add_memory(machine.memory(), &self.hardware.pmem())?;
            images::fingerprints(devices, purpose)
        });
        // A thread that has panicked has taken requests with it.
        self.threads.check().map_err(io::Error::other)?;
        self.follow_pause(machine);
        let (machine, images) = state?;
        let config = SavedConfig::new(&self.shared.config.lock());
        Ok(SavedVm { config, machine, images: Some(images) })
    }

    /// The inner error is the caller's. The outer one leaves a hole in RAM, and ends the VM.
    fn protect(&self, machine: &mut Machine, page: u64, new: PageProtection) -> Result<Result<()>> {
        let protection = &self.hardware.protection;
        let mut outcome = protection.check(machine.memory(), page, new.map);
        let before: BTreeSet<_> = protection.pages().into_keys().collect();
        let changes_slots = outcome.is_ok() && before.contains(&page) == (new.map == 0);
        if changes_slots {
            machine.set_paused(true);
            outcome = machine.trap_writes(&(&before ^ &[page].into()));
            if outcome.is_err() {
                machine.trap_writes(&before)?;
            }
        }
        if outcome.is_ok() {
            protection.set(page, new);
        }
        self.follow_pause(machine);
        Ok(outcome)
    }

    fn plug(&mut self, machine: &mut Machine, arrival: Arrival) -> Result<()> {
        let Arrival { device, attached, place, vsock } = arrival;
        if attached.pmem.is_some() {
            machine.set_paused(true);
        }
        let plugged = machine.plug(place.slot, &attached, self.hardware.ring);
        self.follow_pause(machine);
        plugged?;
        let id = attached.id.clone();
        self.hardware.devices.insert(place.slot, attached);
        vsock.into_iter().for_each(|it| *self.shared.vsock.lock() = Some(it));
        let mut config = self.shared.config.lock();
        config.insert(device);
        config.places.insert(id.clone(), place);
        config.anchor_paths();
        self.shared.audience.tell(Event::DeviceAdded(id));
        Ok(())
    }

    fn recall(&self, machine: &Machine, id: &str) -> Result<u8> {
        let mut config = self.shared.config.lock();
        config.check_hotplug().and_then(|()| config.check_removable(id))?;
        if self.shared.paused.load(SeqCst) {
            return Err(Error::Paused);
        }
        let slot = config.places[id].slot;
        machine.recall(slot);
        Ok(slot)
    }

    /// A guest may eject any slot, but only some devices can go.
    fn unplug(&mut self, machine: &mut Machine, slot: u8) {
        let can_go = |Attached { id, .. }: &Attached| {
            let mut config = self.shared.config.lock();
            config.hotplug && config.check_removable(id).is_ok()
        };
        if self.hardware.devices.get(&slot).is_some_and(can_go) {
            machine.unplug(slot);
            self.forget(slot);
        }
    }

    fn forget(&mut self, slot: u8) {
        if let Some(id) = self.hardware.devices.remove(&slot).map(|it| it.id) {
            let mut config = self.shared.config.lock();
            config.remove(&id);
            self.shared.vsock.lock().take_if(|_| config.vsock.is_none());
            self.shared.audience.tell(Event::DeviceRemoved(id));
        }
        self.recalled.remove(&slot).into_iter().flatten().for_each(|it| drop(it.send(Ok(()))));
    }
}
