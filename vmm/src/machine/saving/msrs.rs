//! Model-specific registers.

use std::io;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::machine::ioctl::Named;

pub const TSC: u32 = 0x10;

/// The memory type registers, which KVM has and doesn't list.
const MTRRS: [std::ops::Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// Those of VMX and of Hyper-V, which KVM lists and no guest of ours is offered.
const HIDDEN: [std::ops::Range<u32>; 2] = [0x480..0x4a0, 0x4000_0000..0x4000_0200];

/// The registers that make up a vCPU's state, apart from its clock.
pub fn indices(kvm: &Kvm) -> io::Result<Vec<u32>> {
    let mut indices = kvm.get_msr_index_list().named("KVM_GET_MSR_INDEX_LIST")?.as_slice().to_vec();
    indices.retain(|index| *index != TSC && !HIDDEN.iter().any(|it| it.contains(index)));
    indices.extend(MTRRS.into_iter().flatten());
    Ok(indices)
}

/// As many of the pairs as one call takes.
fn batch(pairs: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entries = pairs.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    let entries: Vec<_> = entries.take(KVM_MAX_MSR_ENTRIES - 1).collect();
    Msrs::from_entries(&entries).expect("so many entries fit")
}

/// Leaves out the registers that this vCPU doesn't have.
pub fn get_all(vcpu: &VcpuFd, mut indices: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indices.is_empty() {
        let mut batch = batch(indices.iter().map(|&index| (index, 0)));
        let count = vcpu.get_msrs(&mut batch).named("KVM_GET_MSRS")?;
        values.extend(batch.as_slice()[..count].iter().map(|it| (it.index, it.data)));
        // KVM stops at one that it refuses.
        indices = &indices[count.max(1)..];
    }
    Ok(values)
}

pub fn get(vcpu: &VcpuFd, index: u32) -> io::Result<u64> {
    let missing = || io::Error::other(format!("KVM_GET_MSRS knows no register {index:#x}"));
    Ok(get_all(vcpu, &[index])?.first().ok_or_else(missing)?.1)
}

pub fn set_all(vcpu: &VcpuFd, mut values: &[(u32, u64)]) -> io::Result<()> {
    while let &[(index, value), ..] = values {
        let count = vcpu.set_msrs(&batch(values.iter().copied())).named("KVM_SET_MSRS")?;
        // A register that is missing or fixed is no loss if the guest never changed it.
        if count == 0 && get(vcpu, index).unwrap_or(0) != value {
            return Err(io::Error::other(format!(
                "KVM_SET_MSRS refused {value:#x} for the register {index:#x}; restore it on a host \
                 like the one that saved it"
            )));
        }
        values = &values[count.max(1)..];
    }
    Ok(())
}

pub fn set(vcpu: &VcpuFd, index: u32, value: u64) -> io::Result<()> {
    set_all(vcpu, &[(index, value)])
}
