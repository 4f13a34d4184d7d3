//! The threads that run a guest's processors.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use ringlet_sandbox as sandbox;

use super::gate::Gate;
use super::platform::Platform;
use super::signals::{self, Metronome};
use super::vcpu::{Report, Reporter, Surroundings, Vcpu};
use super::{pmem, timing};
use crate::error::Doing;
use crate::roles;
use crate::{Exit, Result};

/// How long a snapshot waits for a vCPU that a device holds up.
const PATIENCE: Duration = Duration::from_secs(10);

/// A thread locks its vCPU for each step. It leaves none after a step that ends the guest or panics.
type Shared = Arc<Mutex<Option<Vcpu>>>;

/// Running vCPUs. Dropping this stops them.
pub struct Vcpus {
    gate: Arc<Gate>,
    threads: Vec<JoinHandle<()>>,
    vcpus: Vec<Shared>,
}

impl Vcpus {
    pub fn paused() -> Self {
        let vcpus = Self { gate: Arc::default(), threads: Vec::new(), vcpus: Vec::new() };
        vcpus.pause();
        vcpus
    }

    pub fn add(
        &mut self,
        vcpu: Vcpu,
        host_cpus: Option<Vec<usize>>,
        platform: Arc<Platform>,
        reporter: Reporter,
    ) -> Result<()> {
        let name = format!("vcpu{}", vcpu.index);
        let (around, vcpu) =
            (Surroundings { platform, gate: self.gate.clone(), reporter }, Some(vcpu));
        let vcpu = Arc::new(Mutex::new(vcpu));
        self.vcpus.push(vcpu.clone());
        let thread = sandbox::spawn(name, roles::VCPU, move || {
            let pinned = host_cpus.map_or(Ok(()), |it| timing::pin_this_thread(&it));
            if let Some(exit) = pinned.and_then(|()| run(&vcpu, &around)).transpose() {
                (around.reporter)(Report::Ended(exit));
            }
        });
        self.threads.push(thread.doing("start a vCPU's thread")?);
        Ok(())
    }

    pub fn pause(&self) {
        self.gate.close(|| self.threads.iter().for_each(signals::kick));
    }

    pub fn resume(&self) {
        self.gate.open();
    }

    /// Brings each of the paused vCPUs between two instructions.
    pub fn settle(&self, platform: &Platform) -> io::Result<Vec<MappedMutexGuard<'_, Vcpu>>> {
        let stalled = "a vCPU is held up, as by a serial port that nobody reads; read its output";
        let mut vcpus = Vec::new();
        for vcpu in &self.vcpus {
            let guard = vcpu.try_lock_for(PATIENCE).ok_or_else(|| io::Error::other(stalled))?;
            let vcpu = MutexGuard::try_map(guard, Option::as_mut);
            vcpus
                .push(vcpu.map_err(|_| io::Error::other("the guest is just ending or rebooting"))?);
        }
        vcpus.iter_mut().try_for_each(|vcpu| vcpu.settle(platform))?;
        Ok(vcpus)
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.gate.turn_away();
        self.threads.iter().for_each(signals::kick);
        for thread in self.threads.drain(..) {
            // A panic has been reported by its thread already.
            let _ = thread.join();
        }
    }
}

/// Returns how the guest ended, or nothing if the vCPU was told to stop.
fn run(shared: &Shared, around: &Surroundings) -> Result<Option<Exit>> {
    const PRESENT: &str = "only this thread takes the vCPU away";
    signals::prepare(&shared.lock().as_ref().expect(PRESENT).fd)
        .doing("set a vCPU's signal mask")?;
    let mut metronome = None;
    while let Some(pass) = around.gate.enter() {
        if metronome.is_none() && !around.platform.pmem.read().is_empty() {
            metronome = Some(Metronome::start(pmem::CHECK_INTERVAL).doing("start a vCPU's timer")?);
        }
        let mut place = shared.lock();
        let mut vcpu = place.take().expect(PRESENT);
        if let Some(exit) = vcpu.step(pass, around)? {
            return Ok(Some(exit));
        }
        *place = Some(vcpu);
    }
    Ok(None)
}
