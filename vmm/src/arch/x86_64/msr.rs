//! Model-specific registers (MSRs).

use std::io;
use std::ops::Range;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::IoctlContext;

pub const TSC: u32 = 0x10;
pub const PERF_CAPABILITIES: u32 = 0x345;
pub const KVM_WALL_CLOCK: u32 = 0x4b56_4d00;
pub const KVM_SYSTEM_TIME: u32 = 0x4b56_4d01;
const MISC_ENABLE: u32 = 0x1a0;
const MISC_ENABLE_FAST_STRINGS: u64 = 1;
const MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRRS_ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;

/// KVM emulates the MTRRs, but leaves them out of its list of MSRs.
const MTRRS: [Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// KVM lists the MSRs of VMX and Hyper-V, but Ringlet offers guests neither.
const HIDDEN: [Range<u32>; 2] = [0x480..0x4a0, 0x4000_0000..0x4000_0200];

/// Sets the MSRs that firmware would set on every CPU.
pub fn set_boot_msrs(vcpu: &VcpuFd) -> io::Result<()> {
    let values =
        [(MISC_ENABLE, MISC_ENABLE_FAST_STRINGS), (MTRR_DEF_TYPE, MTRRS_ENABLED_WRITE_BACK)];
    let written = vcpu.set_msrs(&batch(values.into_iter())).ioctl("KVM_SET_MSRS")?;
    match values.get(written) {
        Some((index, _)) => {
            Err(io::Error::other(format!("KVM_SET_MSRS refused the MSR {index:#x}")))
        }
        None => Ok(()),
    }
}

/// The MSRs that a snapshot saves. The TSC is saved with the clock instead.
pub fn indices_to_save(kvm: &Kvm) -> io::Result<Vec<u32>> {
    let mut indices = kvm.get_msr_index_list().ioctl("KVM_GET_MSR_INDEX_LIST")?.as_slice().to_vec();
    indices.retain(|index| *index != TSC && !HIDDEN.iter().any(|hidden| hidden.contains(index)));
    indices.extend(MTRRS.into_iter().flatten());
    Ok(indices)
}

/// As many of the indices and values as one ioctl takes.
fn batch(pairs: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entries = pairs.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    let entries: Vec<_> = entries.take(KVM_MAX_MSR_ENTRIES - 1).collect();
    Msrs::from_entries(&entries).expect("so many entries fit")
}

/// Leaves out the MSRs that this vCPU doesn't have.
pub fn get_all(vcpu: &VcpuFd, mut indices: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indices.is_empty() {
        let mut batch = batch(indices.iter().map(|&index| (index, 0)));
        let count = vcpu.get_msrs(&mut batch).ioctl("KVM_GET_MSRS")?;
        values.extend(batch.as_slice()[..count].iter().map(|msr| (msr.index, msr.data)));
        // KVM stops at the first MSR that it refuses, so skip that one.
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
        let count = vcpu.set_msrs(&batch(values.iter().copied())).ioctl("KVM_SET_MSRS")?;
        // An MSR that this host lacks or fixes is no loss if it already has the saved value.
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
