//! What KVM holds for a 64-bit Arm guest, and its serial port.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::vcpu::PendingWrite;

/// Each register's id for `KVM_GET_ONE_REG`, and its bytes.
pub type Registers = Vec<(u64, ByteBuf)>;

/// Each register's attribute for `KVM_GET_DEVICE_ATTR`, and its value, in the order of a restore.
pub type Attributes = Vec<(u64, u64)>;

/// What is fixed when a vCPU is created.
#[derive(Clone, Deserialize, Serialize)]
pub struct Features {
    /// A bit for each `KVM_ARM_VCPU_*`.
    #[serde(rename = "flags")]
    pub flags: u32,
    /// `KVM_REG_ARM64_SVE_VLS`, if the vCPU has SVE.
    #[serde(rename = "sve_lengths")]
    pub sve_lengths: Option<ByteBuf>,
}

/// A vCPU between two instructions.
#[derive(Deserialize, Serialize)]
pub struct Vcpu {
    /// What it was created with.
    #[serde(rename = "features")]
    pub features: Features,
    /// All others but the counters.
    #[serde(rename = "registers")]
    pub registers: Registers,
    /// `KVM_MP_STATE_*`
    #[serde(rename = "mp_state")]
    pub mp_state: u32,
    /// Whether a system error is pending.
    #[serde(rename = "has_serror")]
    pub has_serror: bool,
    /// That error's syndrome, if the processor has one.
    #[serde(rename = "serror_syndrome")]
    pub serror_syndrome: Option<u64>,
    /// The writes to perform before the vCPU runs again.
    #[serde(rename = "pending_writes")]
    pub pending_writes: Vec<PendingWrite>,
}

/// The GICv3. The tables of its ITS and its pending LPIs are in guest memory.
#[derive(Deserialize, Serialize)]
pub struct Irqchip {
    /// `KVM_DEV_ARM_VGIC_GRP_DIST_REGS`
    #[serde(rename = "distributor")]
    pub distributor: Attributes,
    /// `KVM_DEV_ARM_VGIC_GRP_REDIST_REGS`
    #[serde(rename = "redistributors")]
    pub redistributors: Attributes,
    /// `KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS`
    #[serde(rename = "cpu_interfaces")]
    pub cpu_interfaces: Attributes,
    /// `KVM_DEV_ARM_VGIC_GRP_ITS_REGS`, without `GITS_CTLR`.
    #[serde(rename = "its")]
    pub its: Attributes,
    /// `GITS_CTLR`
    #[serde(rename = "its_control")]
    pub its_control: u64,
}

/// The architected timer's virtual counter, as the guest saw it.
#[derive(Deserialize, Serialize)]
pub struct Clock {
    /// `CNTVCT_EL0`
    #[serde(rename = "counter")]
    pub counter: u64,
    /// Its frequency.
    #[serde(rename = "hz")]
    pub hz: u64,
    /// The host's wall clock at that moment, in nanoseconds since 1970.
    #[serde(rename = "saved_at")]
    pub saved_at: u64,
}

/// What a guest needs of its host's processor.
#[derive(Deserialize, Serialize)]
pub struct Processor {
    /// What its vCPUs were created with.
    #[serde(rename = "features")]
    pub features: Features,
    /// The first vCPU's registers that identify it and its features.
    #[serde(rename = "id_registers")]
    pub id_registers: Registers,
    /// The counter's frequency.
    #[serde(rename = "counter_hz")]
    pub counter_hz: u64,
}

/// The registers of a PL011 UART.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Serial {
    /// UARTIBRD
    #[serde(rename = "integer_divisor")]
    pub integer_divisor: u16,
    /// UARTFBRD
    #[serde(rename = "fractional_divisor")]
    pub fractional_divisor: u16,
    /// UARTLCR_H
    #[serde(rename = "line_control")]
    pub line_control: u16,
    /// UARTCR
    #[serde(rename = "control")]
    pub control: u16,
    /// UARTIFLS
    #[serde(rename = "fifo_levels")]
    pub fifo_levels: u16,
    /// UARTIMSC
    #[serde(rename = "interrupt_mask")]
    pub interrupt_mask: u16,
    /// Whether the transmit interrupt is raised.
    #[serde(rename = "has_sent")]
    pub has_sent: bool,
    /// The receive FIFO.
    #[serde(rename = "in_buffer")]
    pub in_buffer: Vec<u8>,
}
