//! What a vCPU finds behind I/O ports and trapped addresses, and how the ends of a guest are told apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::acpi::{RESET_VALUE, SLEEP_TYPE_OFF};
use super::layout::*;
use super::memory::VmWithMemory;
use super::pmem::Registered;
use super::serial::SerialPort;
use super::truncation::Guard;
use super::{Hardware, Report, Reporter};
use crate::pci::PciBus;
use crate::protection::Protection;
use crate::{Exit, ProtectedWrite, Result};

/// Has Linux reset at once after a panic, and ask for a warm reset only then. This detects a panic
/// in any kernel and at any stage of its boot, where the pvpanic device needs its driver.
pub const PANIC_PARAMETERS: &str = "panic=-1 reboot=panic_warm";

const WARM_RESET: u16 = 0x1234;
/// Linux overwrites this before any reset that it means.
pub const NO_RESET: u16 = 0xffff;

const SLEEP_ENABLE: u8 = 1 << 5;
const PULSE_RESET_LINE: u8 = 0xfe;
const PANICKED: u8 = 1;

pub struct Platform {
    pub pci: PciBus,
    pub guard: Arc<Guard>,
    /// By their devices' slots.
    pub pmem: RwLock<BTreeMap<u8, Registered>>,
    reporter: Reporter,
    protection: Arc<Protection>,
    serial: Arc<SerialPort>,
    vm: Arc<VmWithMemory>,
}

impl Platform {
    pub fn new(
        guard: Arc<Guard>,
        hardware: &Hardware,
        serial: Arc<SerialPort>,
        vm: Arc<VmWithMemory>,
        reporter: Reporter,
    ) -> Self {
        let (pmem, protection) = (RwLock::default(), hardware.protection.clone());
        Self { pci: PciBus::new(), guard, pmem, reporter, protection, serial, vm }
    }

    pub fn check_pmem(&self) -> Result<()> {
        self.pmem.read().values().try_for_each(Registered::check)
    }

    /// Returns a write that must wait, while the VM pauses.
    pub fn write_memory(&self, vcpu: u8, address: u64, data: &[u8]) -> Option<ProtectedWrite> {
        if self.vm.memory.mapping().address_in_range(GuestAddress(address)) {
            return self.protection.write(&self.vm.memory, vcpu, address, data);
        }
        match PCI_CONFIG_WINDOW.contains(&address) {
            true => self.pci.write_window(address - PCI_CONFIG_WINDOW.start, data),
            false => self.pci.write_memory(address, data),
        }
        None
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        match PCI_CONFIG_WINDOW.contains(&address) {
            true => self.pci.read_window(address - PCI_CONFIG_WINDOW.start, data),
            false => self.pci.read_memory(address, data),
        }
    }

    pub fn release_write(&self, address: u64, data: &[u8]) {
        self.protection.release(&self.vm.memory, address, data);
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, data) {
            (_, data) if PCI_CONFIG_PORTS.contains(&port) => {
                self.pci.read_port(port - PCI_CONFIG_PORTS.start, data);
            }
            (_, data) if HOTPLUG_PORTS.contains(&port) => {
                self.pci.hotplug.read(port - HOTPLUG_PORTS.start, data);
            }
            (_, [byte]) if SERIAL_PORTS.contains(&port) => {
                *byte = self.serial.read((port - SERIAL_PORTS.start) as u8);
            }
            (PANIC_PORT, [supported_events]) => *supported_events = PANICKED,
            (KEYBOARD_COMMAND_PORT | SLEEP_PORT, [status]) => *status = 0,
            _ => {}
        }
    }

    /// Returns how the guest ended, if this write ends it.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        match (port, data) {
            _ if PCI_CONFIG_PORTS.contains(&port) => {
                self.pci.write_port(port - PCI_CONFIG_PORTS.start, data);
            }
            _ if HOTPLUG_PORTS.contains(&port) => {
                let is_news = self.pci.hotplug.write(port - HOTPLUG_PORTS.start, data);
                is_news.then(|| (self.reporter)(Report::Ejected));
            }
            (_, &[byte]) if SERIAL_PORTS.contains(&port) => {
                self.serial.write((port - SERIAL_PORTS.start) as u8, byte);
            }
            (PANIC_PORT, &[events]) if events & PANICKED != 0 => return Some(Exit::Panic),
            (SLEEP_PORT, &[value]) if value == SLEEP_ENABLE | SLEEP_TYPE_OFF << 2 => {
                return Some(Exit::PowerOff);
            }
            (RESET_PORT, &[RESET_VALUE]) | (KEYBOARD_COMMAND_PORT, &[PULSE_RESET_LINE]) => {
                return Some(self.announced_exit().unwrap_or(Exit::Reset));
            }
            _ => {}
        }
        None
    }

    /// A triple fault is a crash, unless Linux provoked it in order to reset.
    pub fn after_triple_fault(&self) -> Exit {
        self.announced_exit().unwrap_or(Exit::TripleFault)
    }

    fn announced_exit(&self) -> Option<Exit> {
        match self.vm.memory.mapping().read_obj(GuestAddress(RESET_FLAG)).ok()? {
            NO_RESET => None,
            WARM_RESET => Some(Exit::Panic),
            _ => Some(Exit::Reset),
        }
    }
}
