//! The registers through which a guest powers off or resets, and how a panic is told from a reset.
//!
//! pvpanic needs its driver, which distributions ship as a module. So Ringlet also has Linux reset
//! after a panic, asking for a warm reset only then, and reads the BIOS's warm-reset flag at each
//! reset. That works in any kernel, at any stage of its boot. A guest may also choose a warm reset for
//! its ordinary reboots, which [`ArchVcpu::has_shut_down`](super::ArchVcpu::has_shut_down) tells apart.

use kvm_ioctls::VcpuExit;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress};

use super::layout::RESET_FLAG;
use crate::exit::Exit;

pub const PANIC_PARAMETERS: &str = "panic=-1 reboot=panic_warm";

/// The flag's value at boot. Linux overwrites it before every deliberate reset.
pub const NO_RESET: u16 = 0xffff;
const WARM_RESET: u16 = 0x1234;

/// The sleep type that `\_S5_` names.
pub const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
/// What the FADT tells the guest to write to the reset register.
pub const RESET_VALUE: u8 = 1;
const I8042_PULSE_RESET: u8 = 0xfe;

fn reset_flag(memory: &Memory) -> u16 {
    memory.mapping().read_obj(GuestAddress(RESET_FLAG)).unwrap_or(NO_RESET)
}

/// Without `memory`, the flag is ignored.
fn reset_or_panic(memory: &Option<Memory>) -> GuestRequest {
    match memory.as_ref().map(reset_flag) {
        Some(WARM_RESET) => GuestRequest::Panic,
        _ => GuestRequest::Reset,
    }
}

/// How the guest has ended, if that is what `exit` means. A triple fault is a crash, unless Linux caused it
/// to reset.
pub fn guest_exit(exit: &VcpuExit, memory: &Memory) -> Option<Exit> {
    matches!(exit, VcpuExit::Shutdown).then(|| match reset_flag(memory) {
        NO_RESET => Exit::TripleFault,
        WARM_RESET => Exit::Panic,
        _ => Exit::Reset,
    })
}

fn read_zero_status(data: &mut [u8]) {
    if let [status] = data {
        *status = 0;
    }
}

/// ACPI's sleep control and sleep status register.
pub struct AcpiSleep;

impl BusDevice for AcpiSleep {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        read_zero_status(data);
    }

    fn write(&self, _offset: u64, data: &[u8]) -> Option<GuestRequest> {
        (data == [SLEEP_ENABLE | SLEEP_TYPE_OFF << 2]).then_some(GuestRequest::PowerOff)
    }
}

/// ACPI's reset register.
pub struct AcpiReset(pub Option<Memory>);

impl BusDevice for AcpiReset {
    fn write(&self, _offset: u64, data: &[u8]) -> Option<GuestRequest> {
        (data == [RESET_VALUE]).then(|| reset_or_panic(&self.0))
    }
}

/// As much of a keyboard controller as a guest without ACPI needs in order to reset.
pub struct I8042(pub Option<Memory>);

impl BusDevice for I8042 {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        read_zero_status(data);
    }

    fn write(&self, _offset: u64, data: &[u8]) -> Option<GuestRequest> {
        (data == [I8042_PULSE_RESET]).then(|| reset_or_panic(&self.0))
    }
}
