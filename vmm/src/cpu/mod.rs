//! The vCPU threads.

mod affinity;
mod core_scheduling;
mod kick;
mod run_control;
mod vcpu;

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use core_scheduling::Cookies;
use kick::CpuTimeTimer;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use ringlet_sandbox as sandbox;
use run_control::RunControl;
use vcpu::VcpuContext;
pub use vcpu::{Vcpu, VcpuEvent, VcpuEventSink};

use crate::arch::Buses;
use crate::config::CoreScheduling;
use crate::error::{Context, Result};
use crate::exit::Exit;
use crate::memory::{MemoryManager, PMEM_CHECK_INTERVAL};
use crate::roles;

/// How long a snapshot waits for a vCPU that is blocked in a device.
const BLOCKED_VCPU_TIMEOUT: Duration = Duration::from_secs(10);

/// Its thread locks a vCPU for each exit, and leaves `None` after a guest exit, an error or a panic.
type SharedVcpu = Arc<Mutex<Option<Vcpu>>>;

/// Runs a machine's vCPUs. Dropping it stops them.
pub struct CpuManager {
    context: Arc<VcpuContext>,
    threads: Vec<JoinHandle<()>>,
    vcpus: Vec<SharedVcpu>,
}

impl CpuManager {
    /// The manager starts paused, and without vCPUs.
    pub fn new(
        buses: Buses,
        memory: Arc<MemoryManager>,
        events: VcpuEventSink,
        core_scheduling: CoreScheduling,
    ) -> Self {
        let cookies = Cookies::new(core_scheduling);
        let run_control = Arc::<RunControl>::default();
        let context = Arc::new(VcpuContext { buses, memory, run_control, events, cookies });
        let manager = Self { context, threads: Vec::new(), vcpus: Vec::new() };
        manager.pause();
        manager
    }

    /// Starts a thread for `vcpu`, pinned to `host_cpus` if those are given.
    pub fn add(&mut self, vcpu: Vcpu, host_cpus: Option<Vec<usize>>) -> Result<()> {
        let name = format!("vcpu{}", vcpu.index);
        let context = self.context.clone();
        let vcpu = Arc::new(Mutex::new(Some(vcpu)));
        self.vcpus.push(vcpu.clone());
        let thread = sandbox::spawn(name, roles::VCPU, move || {
            if let Some(result) = run(&vcpu, host_cpus, &context).transpose() {
                (context.events)(VcpuEvent::Exited(result));
            }
        });
        self.threads.push(thread.context("start a vCPU's thread")?);
        Ok(())
    }

    /// How many vCPUs there are, present or not.
    pub fn count(&self) -> u8 {
        self.vcpus.len() as u8
    }

    /// Stops a vCPU until it is [plugged](Self::plug).
    pub fn unplug(&self, index: u8) {
        if self.context.run_control.set_present(index, false) {
            kick::kick(&self.threads[usize::from(index)]);
        }
    }

    /// Lets an unplugged vCPU run again, once the guest starts it.
    pub fn plug(&self, index: u8) -> io::Result<()> {
        if !self.context.run_control.is_present(index) {
            let blocked = || io::Error::other("it is still held up in a device");
            let vcpu = self.vcpus[usize::from(index)].try_lock_for(BLOCKED_VCPU_TIMEOUT);
            vcpu.ok_or_else(blocked)?.iter().try_for_each(|vcpu| vcpu.arch.await_init())?;
            self.context.run_control.set_present(index, true);
        }
        Ok(())
    }

    fn kick_all(&self) {
        self.threads.iter().for_each(kick::kick);
    }

    /// Returns once no vCPU runs guest code.
    pub fn pause(&self) {
        self.context.run_control.pause(|| self.kick_all());
    }

    pub fn resume(&self) {
        self.context.run_control.resume();
    }

    /// Locks the paused vCPUs, and has each complete its current instruction.
    pub fn lock_for_snapshot(&self) -> io::Result<Vec<MappedMutexGuard<'_, Vcpu>>> {
        let blocked = "a vCPU is held up, as by a serial port that nobody reads; read its output";
        let exited = "the guest is just ending or rebooting";
        let mut vcpus = Vec::new();
        for vcpu in &self.vcpus {
            let guard = vcpu.try_lock_for(BLOCKED_VCPU_TIMEOUT);
            let guard = guard.ok_or_else(|| io::Error::other(blocked))?;
            let vcpu = MutexGuard::try_map(guard, Option::as_mut);
            vcpus.push(vcpu.map_err(|_| io::Error::other(exited))?);
        }
        for vcpu in &mut vcpus {
            vcpu.complete_instruction(&self.context.buses)?;
        }
        Ok(vcpus)
    }
}

impl Drop for CpuManager {
    fn drop(&mut self) {
        self.context.run_control.stop();
        self.kick_all();
        for thread in self.threads.drain(..) {
            // A thread reports its own panic.
            let _ = thread.join();
        }
    }
}

/// A vCPU's thread. Returns how the guest ended, or `None` if the vCPU was told to stop.
fn run(
    shared: &SharedVcpu,
    host_cpus: Option<Vec<usize>>,
    context: &VcpuContext,
) -> Result<Option<Exit>> {
    const PRESENT: &str = "only this thread takes the vCPU away";
    if let Some(host_cpus) = host_cpus {
        affinity::pin_this_thread(&host_cpus)?;
    }
    kick::set_signal_mask(&shared.lock().as_ref().expect(PRESENT).arch.fd)
        .context("set a vCPU's signal mask")?;
    context.cookies.tag_this_thread().context("turn on core scheduling")?;
    let index = shared.lock().as_ref().expect(PRESENT).index;
    let mut pmem_timer = None;
    while let Some(permit) = context.run_control.permit(index) {
        if pmem_timer.is_none() && context.memory.has_pmem() {
            let timer = CpuTimeTimer::start(PMEM_CHECK_INTERVAL);
            pmem_timer = Some(timer.context("start a vCPU's timer")?);
        }
        let mut guard = shared.lock();
        let mut vcpu = guard.take().expect(PRESENT);
        if let Some(exit) = vcpu.run_once(permit, context)? {
            return Ok(Some(exit));
        }
        *guard = Some(vcpu);
    }
    Ok(None)
}
