//! The thread that sees a VM through to its end.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use kvm_ioctls::Kvm;

use crate::ending::Ending;
use crate::machine::{Hardware, Machine, MachineState, Report, Reporter, Start};
use crate::passt::Passt;
use crate::payload::Payload;
use crate::snapshot::Writer;
use crate::{Counters, Error, Exit, PageProtection, Result, warm};

pub enum Event {
    /// From a vCPU of the machine that followed so many resets.
    Report {
        resets: u64,
        report: Report,
    },
    /// Something that outlasts a reset failed.
    Failed(Error),
    Stop,
    PowerButton,
    SetPaused(bool, mpsc::Sender<()>),
    Count(mpsc::Sender<Result<Counters>>),
    Protect(u64, PageProtection, mpsc::Sender<Result<()>>),
    /// The writer comes back with the memory in it.
    Save(Box<Writer>, mpsc::Sender<io::Result<(Box<Writer>, MachineState)>>),
}

/// Owns all of a VM that outlasts a reset.
pub struct Supervisor {
    pub kvm: Kvm,
    pub hardware: Hardware,
    pub payload: Payload,
    pub reboots: bool,
    pub inbox: mpsc::Receiver<Event>,
    pub events: mpsc::Sender<Event>,
    pub ending: Arc<Ending>,
    pub paused: Arc<AtomicBool>,
    /// The cached snapshot that the guest came from, if its working set is not known yet.
    pub untrained: Option<warm::Entry>,
    pub _passt: Option<Passt>,
}

impl Supervisor {
    pub fn start(&self, start: &Start, resets: u64) -> Result<Machine> {
        let events = self.events.clone();
        let reporter: Reporter =
            Arc::new(move |report| drop(events.send(Event::Report { resets, report })));
        let machine = Machine::new(&self.kvm, &self.hardware, start, &self.ending, &reporter)?;
        machine.set_paused(self.paused.load(SeqCst));
        Ok(machine)
    }

    pub fn run(mut self, mut machine: Machine) -> Result<Exit> {
        let mut current = 0;
        loop {
            match self.inbox.recv().unwrap_or(Event::Stop) {
                // Several vCPUs may report the end of one machine.
                Event::Report { resets, .. } if resets != current => {}
                Event::Report { report, .. } => match report {
                    Report::Ended(Ok(Exit::Reset)) if self.reboots => {
                        let memory = machine.memory().clone();
                        drop(machine);
                        current += 1;
                        self.hardware.protection.clear();
                        let guest = self.payload.software()?.reload(memory, self.hardware.cpus)?;
                        machine = self.start(&Start::Boot(guest), current)?;
                    }
                    Report::Ended(outcome) => return outcome.inspect(|_| self.train(&machine)),
                    Report::Caught(write, _hold) => {
                        // The page may have changed since, and then nobody expects to resume.
                        if self.hardware.protection.pauses_at(write.address) {
                            self.set_paused(&machine, true);
                        }
                        self.hardware.protection.record(write);
                    }
                },
                Event::Failed(error) => return Err(error),
                Event::Stop => {
                    self.train(&machine);
                    return Ok(Exit::Stopped);
                }
                Event::PowerButton => machine.press_power_button(),
                Event::SetPaused(paused, done) => {
                    self.set_paused(&machine, paused);
                    let _ = done.send(());
                }
                Event::Count(reply) => drop(reply.send(self.count(&machine))),
                Event::Protect(page, protection, reply) => {
                    drop(reply.send(self.protect(&mut machine, page, protection)?));
                }
                Event::Save(mut writer, reply) => {
                    drop(reply.send(self.save(&machine, &mut writer).map(|state| (writer, state))));
                }
            }
        }
    }

    pub fn set_paused(&self, machine: &Machine, paused: bool) {
        machine.set_paused(paused);
        self.paused.store(paused, SeqCst);
    }

    fn train(&mut self, machine: &Machine) {
        self.untrained.take().inspect(|entry| entry.learn(machine.memory()));
    }

    fn count(&self, machine: &Machine) -> Result<Counters> {
        let mut counters = machine.counters()?;
        for (id, device) in &self.hardware.counted {
            for (name, count) in device.counts() {
                counters.entry(id.clone()).or_default().insert(name.into(), count);
            }
        }
        Ok(counters)
    }

    fn save(&self, machine: &Machine, writer: &mut Writer) -> io::Result<MachineState> {
        machine.set_paused(true);
        let add_memory = || writer.add_memory(machine.memory(), &self.hardware.pmem);
        let state = machine.save(&self.kvm, &self.hardware, add_memory);
        machine.set_paused(self.paused.load(SeqCst));
        state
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
        machine.set_paused(self.paused.load(SeqCst));
        Ok(outcome)
    }
}
