//! Saves and restores what KVM holds of a guest: the vCPUs, the counter and the GIC.

mod clock;
mod gic;

use std::io;

use kvm_bindings::{kvm_mp_state, kvm_vcpu_events};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use ringlet_state::machine::Machine;
use ringlet_state::vcpu::PendingWrite;
use ringlet_state::{aarch64 as saved, malformed};

use super::one_reg::{self, PHYSICAL_COUNTER, SVE_LENGTHS, VIRTUAL_COUNTER};
use super::{ArchVcpu, HostCpu, Irqchip};
use crate::arch::Topology;
use crate::error::IoctlContext;

const REMEDY: &str = "restore it on a host like the one that saved it";

/// Reads the state of a paused VM.
pub struct StateReader<'a>(&'a Irqchip);

fn read_registers(vcpu: &VcpuFd, is_wanted: impl Fn(u64) -> bool) -> io::Result<saved::Registers> {
    let ids = one_reg::list(vcpu)?.into_iter().filter(|&id| is_wanted(id));
    ids.map(|id| Ok((id, one_reg::get_bytes(vcpu, id)?))).collect()
}

fn write_registers(vcpu: &VcpuFd, registers: &saved::Registers) -> io::Result<()> {
    for (id, bytes) in registers {
        one_reg::set_bytes(vcpu, *id, bytes).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => error,
            _ if one_reg::is_id_register(*id) => io::Error::other(format!(
                "its processor is another model, or has features that this one lacks (register {id:#x}); {REMEDY}"
            )),
            _ => io::Error::other(format!("{error}, for the register {id:#x}; {REMEDY}")),
        })?;
    }
    Ok(())
}

impl<'a> StateReader<'a> {
    pub fn new(_: &Kvm, _: &VmFd, gic: &'a Irqchip) -> io::Result<Self> {
        Ok(Self(gic))
    }

    pub fn irqchip(&self, vcpus: u8) -> io::Result<saved::Irqchip> {
        gic::save(self.0, vcpus)
    }

    pub fn clock(&self, vcpus: &[&VcpuFd]) -> io::Result<saved::Clock> {
        clock::save(vcpus[0])
    }

    /// The vCPU must be between two instructions.
    pub fn vcpu(
        &self,
        vcpu: &ArchVcpu,
        pending_writes: Vec<PendingWrite>,
    ) -> io::Result<saved::Vcpu> {
        // Linux uses only the virtual counter. An offset to the physical one has its accesses trap.
        let is_own = |id| ![VIRTUAL_COUNTER, PHYSICAL_COUNTER, SVE_LENGTHS].contains(&id);
        let events = vcpu.fd.get_vcpu_events().ioctl("KVM_GET_VCPU_EVENTS")?;
        Ok(saved::Vcpu {
            features: vcpu.features()?,
            registers: read_registers(&vcpu.fd, is_own)?,
            mp_state: vcpu.fd.get_mp_state().ioctl("KVM_GET_MP_STATE")?.mp_state,
            has_serror: events.exception.serror_pending != 0,
            serror_syndrome: (events.exception.serror_has_esr != 0)
                .then_some(events.exception.serror_esr),
            pending_writes,
        })
    }
}

/// What the guest whose first vCPU this is needs of another host.
pub fn processor_of(vcpu: &ArchVcpu) -> io::Result<saved::Processor> {
    Ok(saved::Processor {
        features: vcpu.features()?,
        id_registers: read_registers(&vcpu.fd, one_reg::is_id_register)?,
        counter_hz: clock::counter_hz(),
    })
}

fn create_vcpu(
    vm: &VmFd,
    host: &HostCpu,
    index: u8,
    features: &saved::Features,
) -> io::Result<ArchVcpu> {
    if !host.has(features) {
        let cause =
            format!("its processor has SVE or pointer authentication, unlike this one; {REMEDY}");
        return Err(io::Error::other(cause));
    }
    ArchVcpu::new(vm, index, features)
}

/// Fails if [`restore_vcpus`] would refuse such a guest. KVM knows which features it can leave out.
pub fn check_processor(kvm: &Kvm, needed: &saved::Processor) -> io::Result<()> {
    clock::check_frequency(needed.counter_hz)?;
    let vm = kvm.create_vm().ioctl("KVM_CREATE_VM")?;
    // The ID registers also say whether there is a GIC.
    let _gic = super::create_irqchip(&vm)?;
    let vcpu = create_vcpu(&vm, &HostCpu::new(kvm, None)?, 0, &needed.features)?;
    write_registers(&vcpu.fd, &needed.id_registers)
}

/// Creates all vCPUs in their saved state, and restores the counter and the GIC.
pub fn restore_vcpus(
    vm: &VmFd,
    gic: &Irqchip,
    host: &HostCpu,
    topology: Topology,
    state: &Machine,
) -> io::Result<Vec<ArchVcpu>> {
    let count = topology.count() as u8;
    if state.vcpus.len() != usize::from(count) {
        return Err(malformed("vCPUs are missing"));
    }
    if state.cpu_hotplug.is_some() || state.watchdog.is_some() || state.cmos.is_some() {
        return Err(malformed("it has a device of x86's"));
    }
    let vcpus = (0..count)
        .zip(&state.vcpus)
        .map(|(index, saved)| create_vcpu(vm, host, index, &saved.features));
    let vcpus = vcpus.collect::<io::Result<Vec<_>>>()?;
    gic.init()?;
    // The counter comes first, since each timer's deadline is a value of it.
    clock::restore(&vcpus[0].fd, &state.clock)?;
    for (ArchVcpu { fd, .. }, saved) in vcpus.iter().zip(&state.vcpus) {
        write_registers(fd, &saved.registers)?;
        fd.set_mp_state(kvm_mp_state { mp_state: saved.mp_state }).ioctl("KVM_SET_MP_STATE")?;
        if saved.has_serror {
            let mut events = kvm_vcpu_events::default();
            events.exception.serror_pending = 1;
            events.exception.serror_has_esr = saved.serror_syndrome.is_some().into();
            events.exception.serror_esr = saved.serror_syndrome.unwrap_or(0);
            fd.set_vcpu_events(&events).ioctl("KVM_SET_VCPU_EVENTS")?;
        }
    }
    gic::restore(gic, count, &state.irqchip)?;
    Ok(vcpus)
}
