//! Takes a machine's state, and gives it to a new one.

mod clock;
mod msrs;
mod vcpu;

use std::collections::BTreeMap;
use std::io;
use std::time::SystemTime;

use clock::Clock;
use kvm_bindings::{CpuId, KVM_IRQCHIP_IOAPIC, kvm_irqchip};
use kvm_ioctls::{Kvm, VmFd};
use serde::{Deserialize, Serialize};
use vcpu::VcpuState;

use super::serial::SerialRegisters;
use super::vcpu::Vcpu;
use super::{Hardware, Machine, cpuid, generation};
use crate::config::twin;
use crate::machine::ioctl::Named;
use crate::pci::BusState;
use crate::{OnWrite, PageProtection};

twin!(SavedOnWrite of OnWrite { Drop, Allow, Pause });

#[derive(Deserialize, Serialize)]
pub struct MachineState {
    vcpus: Vec<VcpuState>,
    clock: Clock,
    io_apic: kvm_irqchip,
    pub(super) serial: SerialRegisters,
    pci: BusState,
    protected_pages: BTreeMap<u64, (u32, SavedOnWrite)>,
}

impl Machine {
    /// Stops the devices of a paused machine, and starts them again after `meanwhile`.
    pub fn save<T>(
        &self,
        kvm: &Kvm,
        hardware: &Hardware,
        meanwhile: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(MachineState, T)> {
        let vm = &self.vm.fd;
        vcpu::check_xsave_size(vm)?;
        let (vcpus, msr_indices) = (self.vcpus.settle(&self.platform)?, msrs::indices(kvm)?);
        // Devices come first, so that their last interrupts are in the APICs.
        let state = self.platform.pci.suspend().and_then(|pci| {
            let serial = self.serial.port.save();
            let mut io_apic = kvm_irqchip { chip_id: KVM_IRQCHIP_IOAPIC, ..Default::default() };
            vm.get_irqchip(&mut io_apic).named("KVM_GET_IRQCHIP")?;
            let clock = Clock::save(vm, &vcpus.iter().map(|it| &it.fd).collect::<Vec<_>>())?;
            let vcpus = vcpus.iter().map(|vcpu| VcpuState::save(vcpu, &msr_indices));
            let vcpus = vcpus.collect::<io::Result<_>>()?;
            let pages = hardware.protection.pages().into_iter();
            let protected_pages =
                pages.map(|(at, it)| (at, (it.map, it.on_write.into()))).collect();
            Ok((MachineState { vcpus, clock, io_apic, serial, pci, protected_pages }, meanwhile()?))
        });
        self.platform.pci.resume();
        state
    }

    /// The rest of a restore, once the vCPUs can take interrupts.
    pub(super) fn restore(&mut self, state: &MachineState, hardware: &Hardware) -> io::Result<()> {
        for (&page, &(map, on_write)) in &state.protected_pages {
            hardware.protection.check(&self.vm.memory, page, map).map_err(io::Error::other)?;
            hardware.protection.set(page, PageProtection { map, on_write: on_write.into() });
        }
        self.ram.trap(&state.protected_pages.keys().copied().collect())?;
        self.platform.pci.restore(&state.pci)?;
        generation::announce(&self.vm.fd)
    }
}

impl MachineState {
    /// By the clock of the host that saved it.
    pub fn saved_at(&self) -> SystemTime {
        self.clock.saved_at()
    }

    pub(super) fn create_vcpus(
        &self,
        vm: &VmFd,
        supported: &CpuId,
        count: u8,
    ) -> io::Result<Vec<Vcpu>> {
        if self.vcpus.len() != usize::from(count) {
            return Err(ringlet_state::malformed("vCPUs are missing"));
        }
        cpuid::check_offers(&cpuid::for_vcpu(supported, 0, count), &self.vcpus[0].cpuid)?;
        let create = |(index, state): (u8, &VcpuState)| {
            let cpuid = CpuId::from_entries(&state.cpuid).map_err(io::Error::other)?;
            Vcpu::new(vm, index, cpuid, state.unfinished_writes.iter().cloned().collect())
        };
        let vcpus = (0..count).zip(&self.vcpus).map(create).collect::<io::Result<Vec<_>>>()?;
        self.clock.restore(vm, &vcpus.iter().map(|it| &it.fd).collect::<Vec<_>>())?;
        vcpus.iter().zip(&self.vcpus).try_for_each(|(vcpu, state)| state.restore(vm, &vcpu.fd))?;
        vm.set_irqchip(&self.io_apic).named("KVM_SET_IRQCHIP")?;
        Ok(vcpus)
    }
}
