//! A paused machine: its vCPUs, interrupt controller and buses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{pci, virtio, x86_64 as arch};

/// Everything but memory and the config.
#[derive(Deserialize, Serialize)]
pub struct Machine {
    /// The vCPUs, by index.
    #[serde(rename = "vcpus")]
    pub vcpus: Vec<arch::Vcpu>,
    /// The guest's clocks.
    #[serde(rename = "clock")]
    pub clock: arch::Clock,
    /// The interrupt controller that the vCPUs share.
    #[serde(rename = "io_apic")]
    pub irqchip: arch::Irqchip,
    /// The serial port.
    #[serde(rename = "serial")]
    pub serial: Serial,
    /// The PCI bus and its devices.
    #[serde(rename = "pci")]
    pub pci: pci::Bus,
    /// The virtio-mmio devices, in slot order.
    #[serde(rename = "mmio", default)]
    pub mmio: Vec<virtio::Mmio>,
    /// The bitmap and the action of each write-protected page, by guest physical address.
    #[serde(rename = "protected_pages")]
    pub protected_pages: BTreeMap<u64, (u32, OnWrite)>,
}

/// What a write to protected memory does.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum OnWrite {
    /// It is discarded.
    #[serde(rename = "Drop")]
    Drop,
    /// It is performed.
    #[serde(rename = "Allow")]
    Allow,
    /// It pauses the VM.
    #[serde(rename = "Pause")]
    Pause,
}

/// The registers of a 16550 UART.
#[derive(Deserialize, Serialize)]
pub struct Serial {
    /// DLL
    #[serde(rename = "baud_divisor_low")]
    pub baud_divisor_low: u8,
    /// DLM
    #[serde(rename = "baud_divisor_high")]
    pub baud_divisor_high: u8,
    /// IER
    #[serde(rename = "interrupt_enable")]
    pub interrupt_enable: u8,
    /// IIR
    #[serde(rename = "interrupt_identification")]
    pub interrupt_identification: u8,
    /// LCR
    #[serde(rename = "line_control")]
    pub line_control: u8,
    /// LSR
    #[serde(rename = "line_status")]
    pub line_status: u8,
    /// MCR
    #[serde(rename = "modem_control")]
    pub modem_control: u8,
    /// MSR
    #[serde(rename = "modem_status")]
    pub modem_status: u8,
    /// SCR
    #[serde(rename = "scratch")]
    pub scratch: u8,
    /// The receive FIFO.
    #[serde(rename = "in_buffer")]
    pub in_buffer: Vec<u8>,
}
