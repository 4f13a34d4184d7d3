//! A guest's CPUID.

mod allow_list;
mod compatibility;
mod leaf;
#[cfg(test)]
mod tests;

use std::arch::x86_64::__cpuid;
use std::io;

pub use compatibility::check_compatible;
use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::Kvm;

use crate::arch::Topology;
use crate::error::IoctlContext;

// Bits of leaf 1.
const VMX: u32 = 1 << 5;
const PDCM: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
/// A bit of leaf 0x8000_0001.
const SVM: u32 = 1 << 2;

// The kinds of level in the topology leaves.
const SMT_LEVEL: u32 = 1;
const CORE_LEVEL: u32 = 2;
const DIE_LEVEL: u32 = 5;

/// Whether the host's CPU shows VMX or SVM.
pub fn has_virtualization() -> bool {
    __cpuid(leaf::FEATURES).ecx & VMX != 0 || __cpuid(leaf::EXTENDED_FEATURES).ecx & SVM != 0
}

/// Everything that KVM can offer a guest on this host.
pub fn supported(kvm: &Kvm) -> io::Result<Vec<kvm_cpuid_entry2>> {
    let listed = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).ioctl("KVM_GET_SUPPORTED_CPUID")?;
    Ok(with_unlisted_features(listed.as_slice()))
}

/// Adds the features that KVM can emulate on any CPU, but may not list.
fn with_unlisted_features(listed: &[kvm_cpuid_entry2]) -> Vec<kvm_cpuid_entry2> {
    let mut entries = listed.to_vec();
    for entry in entries.iter_mut().filter(|entry| entry.function == leaf::FEATURES) {
        entry.ecx |= TSC_DEADLINE | HYPERVISOR;
        entry.edx |= HTT;
    }
    entries
}

/// The width of a guest physical address.
pub fn address_bits(entries: &[kvm_cpuid_entry2]) -> u32 {
    let sizes = entries.iter().find(|entry| entry.function == leaf::ADDRESS_SIZES);
    sizes.map_or(36, |entry| entry.eax & 0xff)
}

pub fn limit_address_bits(entries: &mut [kvm_cpuid_entry2], most: u8) {
    for entry in entries.iter_mut().filter(|entry| entry.function == leaf::ADDRESS_SIZES) {
        // The third byte, if it is set, is a further limit for nested paging.
        let [physical, linear, mapped, rest] = entry.eax.to_le_bytes();
        entry.eax = u32::from_le_bytes([physical.min(most), linear, mapped.min(most), rest]);
    }
}

/// Whether the guest can read IA32_PERF_CAPABILITIES.
pub fn has_perf_capabilities(entries: &[kvm_cpuid_entry2]) -> bool {
    leaf::find(entries, leaf::FEATURES, 0).ecx & PDCM != 0
}

/// Whether the guest has no XSAVE state component beyond those of the allow-list.
pub fn has_only_allowed_xsave_state(entries: &[kvm_cpuid_entry2]) -> bool {
    // KVM takes the first entry that matches, and the subleaf need not count for that.
    let mut subleaves = entries.iter().filter(|entry| entry.function == leaf::XSAVE);
    subleaves.all(|entry| {
        let is_summary = entry.index == 0 || entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX == 0;
        !is_summary || (entry.eax & !allow_list::XCR0.allowed == 0 && entry.edx == 0)
    })
}

/// The CPUID of the vCPU `index`.
pub fn for_vcpu(supported: &[kvm_cpuid_entry2], index: u8, topology: Topology) -> CpuId {
    let id = u32::from(topology.apic_id(index));
    let [core_shift, die_shift, package_shift] = topology.shifts();
    let threads = u32::from(topology.threads);
    let per_die = threads * u32::from(topology.cores);
    let per_package = per_die * u32::from(topology.dies);
    let id_space: u32 = 1 << package_shift;
    let mut entries = Vec::new();
    for mut entry in allow_list::filter(supported) {
        match entry.function {
            leaf::FEATURES => entry.ebx = entry.ebx & 0xffff | id_space.min(255) << 16 | id << 24,
            leaf::CACHES | leaf::AMD_CACHES if entry.eax & 0x1f != 0 => {
                // The cores of a die share the L3 cache. The other caches are per core.
                let sharers: u32 =
                    1 << if entry.eax >> 5 & 7 == 3 { die_shift } else { core_shift };
                let cores = if entry.function == leaf::CACHES {
                    (id_space >> core_shift).min(64)
                } else {
                    1
                };
                entry.eax = entry.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            leaf::TOPOLOGY | leaf::TOPOLOGY_V2 => {
                let mut levels = vec![(core_shift, threads, SMT_LEVEL)];
                if entry.function == leaf::TOPOLOGY_V2 && topology.dies > 1 {
                    levels.push((die_shift, per_die, CORE_LEVEL));
                    levels.push((package_shift, per_package, DIE_LEVEL));
                } else {
                    levels.push((package_shift, per_package, CORE_LEVEL));
                }
                // The terminator.
                levels.push((0, 0, 0));
                let levels =
                    (0..).zip(levels).map(|(level, (shift, count, kind))| kvm_cpuid_entry2 {
                        index: level,
                        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                        eax: shift,
                        ebx: count,
                        ecx: level | kind << 8,
                        edx: id,
                        ..entry
                    });
                entries.extend(levels.filter(|_| entry.index == 0));
                continue;
            }
            leaf::ADDRESS_SIZES => entry.ecx = (per_package - 1) | package_shift << 12,
            leaf::AMD_TOPOLOGY => {
                entry.eax = id;
                entry.ebx = (id % id_space) >> core_shift | (threads - 1) << 8;
                // AMD calls a die a node, and has three bits for their number.
                entry.ecx = (u32::from(index) / per_die) | u32::from(topology.dies.min(8) - 1) << 8;
            }
            function if leaf::BRAND.contains(&function) => {
                let host = __cpuid(function);
                (entry.eax, entry.ebx, entry.ecx, entry.edx) =
                    (host.eax, host.ebx, host.ecx, host.edx);
            }
            _ => {}
        }
        entries.push(entry);
    }
    CpuId::from_entries(&entries).expect("KVM lists far fewer leaves than it takes")
}
