//! A vCPU's registers, which KVM names with ids of 64 bits.

use std::io;
use std::mem::offset_of;

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use ringlet_state::malformed;
use serde_bytes::ByteBuf;

use crate::error::IoctlContext;

const WORD: u64 = KVM_REG_ARM64 | KVM_REG_SIZE_U64;

const fn core(offset: usize) -> u64 {
    WORD | KVM_REG_ARM_CORE as u64 | (offset / 4) as u64
}

/// A system register's encoding, as both a vCPU and the GIC take it.
pub const fn encoding(op0: u64, op1: u64, crn: u64, crm: u64, op2: u64) -> u64 {
    op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2
}

const fn system(encoding: u64) -> u64 {
    WORD | KVM_REG_ARM64_SYSREG as u64 | encoding
}

pub const X0: u64 = core(offset_of!(user_pt_regs, regs));
pub const PC: u64 = core(offset_of!(user_pt_regs, pc));
/// KVM's ABI has this id swapped with that of `CNTV_CVAL_EL0`.
pub const VIRTUAL_COUNTER: u64 = system(encoding(3, 3, 14, 3, 2));
pub const PHYSICAL_COUNTER: u64 = system(encoding(3, 3, 14, 0, 1));
pub const SVE_LENGTHS: u64 = KVM_REG_ARM64 | KVM_REG_SIZE_U512 | KVM_REG_ARM64_SVE as u64 | 0xffff;

/// Whether the register identifies the processor or its features, as `MIDR_EL1` does.
pub fn is_id_register(id: u64) -> bool {
    id & !encoding(0, 0, 0, 7, 7) == system(encoding(3, 0, 0, 0, 0))
}

fn size(id: u64) -> usize {
    1 << ((id & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)
}

pub fn get_bytes(vcpu: &VcpuFd, id: u64) -> io::Result<ByteBuf> {
    let mut bytes = vec![0; size(id)];
    vcpu.get_one_reg(id, &mut bytes).ioctl("KVM_GET_ONE_REG")?;
    Ok(bytes.into())
}

pub fn set_bytes(vcpu: &VcpuFd, id: u64, bytes: &[u8]) -> io::Result<()> {
    if bytes.len() != size(id) {
        return Err(malformed("a register has the wrong size"));
    }
    vcpu.set_one_reg(id, bytes).ioctl("KVM_SET_ONE_REG").map(drop)
}

pub fn get(vcpu: &VcpuFd, id: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    vcpu.get_one_reg(id, &mut bytes).ioctl("KVM_GET_ONE_REG")?;
    Ok(u64::from_le_bytes(bytes))
}

pub fn set(vcpu: &VcpuFd, id: u64, value: u64) -> io::Result<()> {
    set_bytes(vcpu, id, &value.to_le_bytes())
}

/// The ids of all registers that the vCPU has.
pub fn list(vcpu: &VcpuFd) -> io::Result<Vec<u64>> {
    // This fails, and leaves the number of registers in the list's header.
    let mut empty = RegList::new(0).map_err(io::Error::other)?;
    let _ = vcpu.get_reg_list(&mut empty);
    let mut list = RegList::new(empty.as_fam_struct_ref().n as usize).map_err(io::Error::other)?;
    vcpu.get_reg_list(&mut list).ioctl("KVM_GET_REG_LIST")?;
    Ok(list.as_slice().into())
}
