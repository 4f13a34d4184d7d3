//! A guest's CPUID. The topology is one package, with a core of one thread for each vCPU.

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

use crate::error::IoctlContext;

// Bits of leaf 1.
const VMX: u32 = 1 << 5;
const PDCM: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
/// A bit of leaf 0x8000_0001.
const SVM: u32 = 1 << 2;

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

/// The CPUID of the vCPU `index`, one of `cpus`.
pub fn for_vcpu(supported: &[kvm_cpuid_entry2], index: u8, cpus: u8) -> CpuId {
    let id = u32::from(index);
    let count = u32::from(cpus);
    let id_space = count.next_power_of_two();
    let mut entries = Vec::new();
    for mut entry in allow_list::filter(supported) {
        match entry.function {
            leaf::FEATURES => entry.ebx = entry.ebx & 0xffff | id_space.min(255) << 16 | id << 24,
            leaf::CACHES | leaf::AMD_CACHES if entry.eax & 0x1f != 0 => {
                // All cores share the L3 cache. The other caches are per core.
                let sharers = if entry.eax >> 5 & 7 == 3 { id_space } else { 1 };
                let cores = if entry.function == leaf::CACHES { id_space.min(64) } else { 1 };
                entry.eax = entry.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            leaf::TOPOLOGY | leaf::TOPOLOGY_V2 => {
                // The SMT level, the core level, and the terminator.
                let levels = [(0, 1, 1), (id_space.ilog2(), count, 2), (0, 0, 0)];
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
            leaf::ADDRESS_SIZES => entry.ecx = (count - 1) | id_space.ilog2() << 12,
            leaf::AMD_TOPOLOGY => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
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
