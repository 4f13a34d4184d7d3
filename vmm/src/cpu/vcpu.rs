//! A vCPU, and the handling of its exits.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use kvm_ioctls::VcpuExit;
use ringlet_bus::GuestRequest;
use ringlet_state::vcpu::PendingWrite;

use super::core_scheduling::Cookies;
use super::kick;
use super::run_control::{Hold, RunControl, RunPermit};
use crate::arch::{self, ArchVcpu, Buses};
use crate::error::{Context, Error, IoctlContext, Result};
use crate::exit::Exit;
use crate::memory::{MemoryManager, ProtectedWrite};

/// What a vCPU thread leaves to the supervisor.
pub enum VcpuEvent {
    Exited(Result<Exit>),
    /// A write to a protected page asks for a pause. No vCPU runs until the hold is dropped.
    ProtectedWrite(ProtectedWrite, Hold),
    /// The guest has ejected some PCI devices.
    Ejected,
    /// The guest has ejected a vCPU.
    EjectedCpu,
}

pub type VcpuEventSink = Arc<dyn Fn(VcpuEvent) + Send + Sync>;

/// What the vCPUs of a machine share.
pub struct VcpuContext {
    pub buses: Buses,
    pub memory: Arc<MemoryManager>,
    pub run_control: Arc<RunControl>,
    pub events: VcpuEventSink,
    pub cookies: Cookies,
}

/// The guest physical address and the data of a write that has paused the VM.
type HeldWrite = (u64, Vec<u8>);

impl VcpuContext {
    /// Returns how the guest ends, if the request ends it.
    fn handle_request(&self, request: Option<GuestRequest>) -> Option<Exit> {
        match request? {
            GuestRequest::PowerOff => Some(Exit::PowerOff),
            GuestRequest::Reset => Some(Exit::Reset),
            GuestRequest::Panic => Some(Exit::Panic),
            GuestRequest::Eject => {
                (self.events)(VcpuEvent::Ejected);
                None
            }
            GuestRequest::EjectCpu => {
                (self.events)(VcpuEvent::EjectedCpu);
                None
            }
        }
    }

    fn pio_write(&self, port: u16, data: &[u8]) -> Option<Exit> {
        self.handle_request(self.buses.pio.write(port.into(), data))
    }

    /// An MMIO exit in RAM is a write to a protected page. If it pauses the VM, it is left in `held`.
    fn mmio_write(
        &self,
        vcpu: u8,
        address: u64,
        data: &[u8],
        held: &mut Option<HeldWrite>,
    ) -> Option<Exit> {
        if !self.memory.is_ram(address) {
            return self.handle_request(self.buses.mmio.write(address, data));
        }
        let memory = self.memory.memory();
        if let Some(write) = self.memory.protection().write(memory, vcpu, address, data) {
            (self.events)(VcpuEvent::ProtectedWrite(write, self.run_control.hold()));
            *held = Some((address, data.into()));
        }
        None
    }
}

pub struct Vcpu {
    pub index: u8,
    pub arch: ArchVcpu,
    held_write: Option<HeldWrite>,
    /// Writes that KVM completed for a snapshot, and that have not reached their devices yet.
    pending_writes: VecDeque<PendingWrite>,
    /// KVM completes an instruction that caused an exit only in the next `KVM_RUN`.
    is_mid_instruction: bool,
    has_run: bool,
    pauses_seen: u64,
    /// See [`MemoryManager::handle_efault`].
    dax_generation: u64,
}

impl Vcpu {
    pub fn new(index: u8, arch: ArchVcpu, pending_writes: Vec<PendingWrite>) -> Self {
        Self {
            index,
            arch,
            held_write: None,
            pending_writes: pending_writes.into(),
            is_mid_instruction: false,
            has_run: false,
            pauses_seen: 0,
            dax_generation: 0,
        }
    }

    /// Runs the guest until its next exit, and handles that. Returns how the guest ended, if it did.
    pub(super) fn run_once(
        &mut self,
        permit: RunPermit,
        context: &VcpuContext,
    ) -> Result<Option<Exit>> {
        let memory = &context.memory;
        if let Some((address, data)) = self.held_write.take() {
            memory.protection().release(memory.memory(), address, &data);
        }
        if let Some(write) = self.pending_writes.pop_front() {
            drop(permit);
            return Ok(match write {
                PendingWrite::Pio(port, data) => context.pio_write(port, &data),
                PendingWrite::Mmio(address, data) => {
                    context.mmio_write(self.index, address, &data, &mut self.held_write)
                }
            });
        }
        if std::mem::replace(&mut self.pauses_seen, permit.pauses) != permit.pauses {
            self.arch.notify_paused();
        }
        let exit = self.arch.fd.run();
        drop(permit);
        self.is_mid_instruction = exit.is_ok();
        let is_first_run = !std::mem::replace(&mut self.has_run, true);
        match exit {
            Ok(VcpuExit::IoOut(port, data)) => {
                return Ok(match context.pio_write(port, data) {
                    Some(Exit::Panic) if self.arch.has_shut_down() => Some(Exit::Reset),
                    exit => exit,
                });
            }
            Ok(VcpuExit::IoIn(port, data)) => context.buses.pio.read(port.into(), data),
            Ok(VcpuExit::MmioWrite(address, data)) => {
                return Ok(context.mmio_write(self.index, address, data, &mut self.held_write));
            }
            Ok(VcpuExit::MmioRead(address, data)) => context.buses.mmio.read(address, data),
            Ok(exit) if let Some(exit) = arch::guest_exit(&exit, memory.memory()) => {
                return Ok(Some(exit));
            }
            // The VM's first `KVM_RUN` starts a kernel thread, which counts against the task limit.
            Err(error) if error.errno() == libc::EAGAIN && is_first_run && self.index == 0 => {
                return Err(error).ioctl("KVM_RUN").context("start KVM's own thread");
            }
            // EINTR is a kick. EAGAIN means that a secondary vCPU has just been woken by its INIT.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                kick::clear_pending();
                memory.check_pmem()?;
            }
            Err(error)
                if error.errno() == libc::EFAULT
                    && memory.handle_efault(&mut self.dax_generation) => {}
            unhandled => {
                let reason = describe_exit(unhandled);
                memory.check_pmem()?;
                let address = self.arch.instruction_pointer();
                return Err(Error::Vcpu { index: self.index, address, reason });
            }
        }
        Ok(None)
    }

    /// Has KVM complete the current instruction, without starting another.
    ///
    /// Its writes are only queued, since a write could block, pause the VM or end it.
    pub(super) fn complete_instruction(&mut self, buses: &Buses) -> io::Result<()> {
        self.arch.fd.set_kvm_immediate_exit(1);
        let mut result = Ok(());
        while self.is_mid_instruction && result.is_ok() {
            match self.arch.fd.run() {
                Ok(VcpuExit::IoOut(port, data)) => {
                    self.pending_writes.push_back(PendingWrite::Pio(port, data.into()));
                }
                Ok(VcpuExit::MmioWrite(address, data)) => {
                    self.pending_writes.push_back(PendingWrite::Mmio(address, data.into()));
                }
                Ok(VcpuExit::IoIn(port, data)) => buses.pio.read(port.into(), data),
                Ok(VcpuExit::MmioRead(address, data)) => buses.mmio.read(address, data),
                Err(error) if error.errno() == libc::EINTR => self.is_mid_instruction = false,
                unhandled => result = Err(io::Error::other(describe_exit(unhandled))),
            }
        }
        self.arch.fd.set_kvm_immediate_exit(0);
        result
    }

    /// The writes that a restored vCPU performs before it runs. They include a write that has
    /// paused this VM, so that the restored VM catches it too.
    pub fn writes_to_save(&self) -> Vec<PendingWrite> {
        let held = self.held_write.clone().map(|(address, data)| PendingWrite::Mmio(address, data));
        held.into_iter().chain(self.pending_writes.iter().cloned()).collect()
    }
}

fn describe_exit(exit: Result<VcpuExit, kvm_ioctls::Error>) -> String {
    match exit {
        Err(error) if error.errno() == libc::EFAULT => {
            "KVM_RUN failed, since it touched memory that the host can't provide".into()
        }
        Err(error) => format!("KVM_RUN failed: {error}"),
        Ok(VcpuExit::InternalError) => {
            "KVM gave up, as it does on an instruction that it can't emulate".into()
        }
        Ok(other) => format!("KVM exited with {other:?}"),
    }
}
