//! What KVM holds for an x86-64 guest. Each `ByteBuf` is a struct of KVM's ABI, byte for byte.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::vcpu::PendingWrite;

/// The I/O APIC's `kvm_irqchip`.
pub type Irqchip = ByteBuf;

/// A vCPU between two instructions.
#[derive(Deserialize, Serialize)]
pub struct Vcpu {
    /// Each `kvm_cpuid_entry2`.
    #[serde(rename = "cpuid")]
    pub cpuid: Vec<ByteBuf>,
    /// `kvm_mp_state`
    #[serde(rename = "activity")]
    pub mp_state: ByteBuf,
    /// `kvm_regs`
    #[serde(rename = "general")]
    pub regs: ByteBuf,
    /// `kvm_sregs`
    #[serde(rename = "special")]
    pub sregs: ByteBuf,
    /// `kvm_xcrs`
    #[serde(rename = "extended_control")]
    pub xcrs: ByteBuf,
    /// `kvm_xsave`
    #[serde(rename = "floating_point")]
    pub xsave: ByteBuf,
    /// `kvm_debugregs`
    #[serde(rename = "debug")]
    pub debug_regs: ByteBuf,
    /// The index and value of each MSR but the TSC.
    #[serde(rename = "model_specific")]
    pub msrs: Vec<(u32, u64)>,
    /// `kvm_lapic_state`
    #[serde(rename = "local_apic")]
    pub lapic: ByteBuf,
    /// `kvm_vcpu_events`
    #[serde(rename = "events")]
    pub events: ByteBuf,
    /// The writes to perform before the vCPU runs again.
    #[serde(rename = "unfinished_writes")]
    pub pending_writes: Vec<PendingWrite>,
}

/// kvmclock and the TSC, as the guest saw them.
#[derive(Deserialize, Serialize)]
pub struct Clock {
    /// In nanoseconds.
    #[serde(rename = "kvmclock")]
    pub kvmclock: u64,
    /// The highest TSC of all vCPUs.
    #[serde(rename = "tsc")]
    pub tsc: u64,
    /// The TSC's frequency.
    #[serde(rename = "tsc_khz")]
    pub tsc_khz: u32,
    /// The host's wall clock at that moment, in nanoseconds since 1970.
    #[serde(rename = "saved_at")]
    pub saved_at: u64,
}

/// What a guest needs of its host's processor.
#[derive(Deserialize, Serialize)]
pub struct Processor {
    /// The first vCPU's `kvm_cpuid_entry2`s.
    #[serde(rename = "cpuid")]
    pub cpuid: Vec<ByteBuf>,
    /// The TSC's frequency.
    #[serde(rename = "tsc_khz")]
    pub tsc_khz: u32,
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
