//! One of a guest's processors, and what it does between two runs.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use kvm_bindings::CpuId;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::gate::{Gate, Hold, Pass};
use super::ioctl::Named;
use super::platform::Platform;
use super::signals;
use crate::error::Doing;
use crate::{Error, Exit, ProtectedWrite, Result};

/// What a vCPU can't deal with alone.
pub enum Report {
    Ended(Result<Exit>),
    /// The write asks for a pause. Its vCPU waits until the hold is dropped.
    Caught(ProtectedWrite, Hold),
    /// The guest has let go of some devices.
    Ejected,
}

pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

/// A write that KVM takes as done.
#[derive(Clone, Deserialize, Serialize)]
pub enum Write {
    Port(u16, Vec<u8>),
    Memory(u64, Vec<u8>),
}

pub struct Vcpu {
    pub index: u8,
    pub fd: VcpuFd,
    /// As it was at the start. KVM's own copy follows the guest's control registers.
    pub cpuid: CpuId,
    /// A write that has paused the VM.
    caught: Option<(u64, Vec<u8>)>,
    /// Writes that a snapshot came between.
    postponed: VecDeque<Write>,
    /// KVM finishes an instruction that left the guest only when it is run again.
    is_within_instruction: bool,
    has_run: bool,
    pauses: u64,
    openings: u64,
}

/// What a vCPU shares with the others.
pub struct Surroundings {
    pub platform: Arc<Platform>,
    pub gate: Arc<Gate>,
    pub reporter: Reporter,
}

impl Surroundings {
    /// Returns the write if it has paused the VM.
    fn write_memory(&self, vcpu: u8, address: u64, data: &[u8]) -> Option<(u64, Vec<u8>)> {
        let write = self.platform.write_memory(vcpu, address, data)?;
        (self.reporter)(Report::Caught(write, self.gate.hold()));
        Some((address, data.into()))
    }
}

impl Vcpu {
    pub fn new(vm: &VmFd, index: u8, cpuid: CpuId, postponed: VecDeque<Write>) -> io::Result<Self> {
        let fd = vm.create_vcpu(index.into()).named("KVM_CREATE_VCPU")?;
        fd.set_cpuid2(&cpuid).named("KVM_SET_CPUID2")?;
        let (caught, is_within_instruction, pauses, openings) = Default::default();
        Ok(Self {
            index,
            fd,
            cpuid,
            caught,
            postponed,
            is_within_instruction,
            has_run: false,
            pauses,
            openings,
        })
    }

    /// Runs the guest until it needs something, and provides that. Returns how it ended, if it did.
    pub fn step(&mut self, pass: Pass, around: &Surroundings) -> Result<Option<Exit>> {
        let platform = &around.platform;
        if let Some((address, data)) = self.caught.take() {
            platform.release_write(address, &data);
        }
        if let Some(write) = self.postponed.pop_front() {
            drop(pass);
            match write {
                Write::Port(port, data) => return Ok(platform.write_port(port, &data)),
                Write::Memory(at, data) => self.caught = around.write_memory(self.index, at, &data),
            }
            return Ok(None);
        }
        if std::mem::replace(&mut self.pauses, pass.pauses) != pass.pauses {
            // Keeps the guest's watchdogs quiet. It fails for a guest that doesn't use kvmclock yet.
            let _ = self.fd.kvmclock_ctrl();
        }
        let exit = self.fd.run();
        drop(pass);
        self.is_within_instruction = exit.is_ok();
        let is_first_run = !std::mem::replace(&mut self.has_run, true);
        match exit {
            Ok(VcpuExit::IoOut(port, data)) => return Ok(platform.write_port(port, data)),
            Ok(VcpuExit::IoIn(port, data)) => platform.read_port(port, data),
            Ok(VcpuExit::MmioWrite(at, data)) => {
                self.caught = around.write_memory(self.index, at, data)
            }
            Ok(VcpuExit::MmioRead(address, data)) => platform.read_memory(address, data),
            Ok(VcpuExit::Shutdown) => return Ok(Some(platform.after_triple_fault())),
            // The VM's first run starts a thread of KVM's, which counts against the host's limits.
            Err(error) if error.errno() == libc::EAGAIN && is_first_run && self.index == 0 => {
                return Err(error).named("KVM_RUN").doing("start KVM's own thread");
            }
            // EAGAIN: a secondary processor has just been woken for the first time.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                signals::clear_kick();
                platform.check_pmem()?;
            }
            Err(error)
                if error.errno() == libc::EFAULT && platform.guard.mend(&mut self.openings) => {}
            failure => {
                let reason = explain(failure);
                platform.check_pmem()?;
                let address = self.fd.get_regs().map_or(0, |registers| registers.rip);
                return Err(Error::Vcpu { index: self.index, address, reason });
            }
        }
        Ok(None)
    }

    /// Has KVM finish the instruction that it is in, without running another.
    pub fn settle(&mut self, platform: &Platform) -> io::Result<()> {
        self.fd.set_kvm_immediate_exit(1);
        let mut outcome = Ok(());
        while self.is_within_instruction && outcome.is_ok() {
            match self.fd.run() {
                // A write could block, pause or end the VM.
                Ok(VcpuExit::IoOut(port, data)) => {
                    self.postponed.push_back(Write::Port(port, data.into()))
                }
                Ok(VcpuExit::MmioWrite(at, data)) => {
                    self.postponed.push_back(Write::Memory(at, data.into()))
                }
                Ok(VcpuExit::IoIn(port, data)) => platform.read_port(port, data),
                Ok(VcpuExit::MmioRead(address, data)) => platform.read_memory(address, data),
                Err(error) if error.errno() == libc::EINTR => self.is_within_instruction = false,
                failure => outcome = Err(io::Error::other(explain(failure))),
            }
        }
        self.fd.set_kvm_immediate_exit(0);
        outcome
    }

    /// A copy of the VM does these first, and so catches the one that has paused this VM anew.
    pub fn unfinished_writes(&self) -> Vec<Write> {
        let caught = self.caught.clone().map(|(address, data)| Write::Memory(address, data));
        caught.into_iter().chain(self.postponed.iter().cloned()).collect()
    }
}

fn explain(failure: std::result::Result<VcpuExit, kvm_ioctls::Error>) -> String {
    match failure {
        Err(error) if error.errno() == libc::EFAULT => {
            "KVM_RUN failed, since it touched memory that the host can't provide".into()
        }
        Ok(VcpuExit::InternalError) => {
            "KVM gave up, as it does on an instruction that it can't emulate".into()
        }
        Ok(other) => format!("KVM exited with {other:?}"),
        Err(error) => format!("KVM_RUN failed: {error}"),
    }
}
