//! CPUID. The topology is one package, with a core of one thread for each vCPU.

use std::arch::x86_64::__cpuid;
use std::io;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::Kvm;

use crate::error::IoctlContext;

const VENDOR: u32 = 0;
const FEATURES: u32 = 1;
const CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const BRAND: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const ADDRESS_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
const SVM: u32 = 1 << 2;

const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];
/// The leaves and subleaves that hold feature bits, with the indices of those registers.
const FEATURE_LISTS: [(u32, u32, &[usize]); 10] = [
    (FEATURES, 0, &[2, 3]),
    (7, 0, &[1, 2, 3]),
    (7, 1, &[0, 3]),
    (7, 2, &[3]),
    (0xd, 0, &[0, 3]),
    (0xd, 1, &[0, 2]),
    (0x4000_0001, 0, &[0]),
    (EXTENDED_FEATURES, 0, &[2, 3]),
    (0x8000_0007, 0, &[3]),
    (ADDRESS_SIZES, 0, &[1]),
];

/// Whether the host's CPU shows VMX or SVM.
pub fn has_virtualization() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(EXTENDED_FEATURES).ecx & SVM != 0
}

/// Everything that KVM can offer a guest on this host.
pub fn supported(kvm: &Kvm) -> io::Result<CpuId> {
    kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).ioctl("KVM_GET_SUPPORTED_CPUID")
}

/// The width of a guest physical address.
pub fn address_bits(entries: &[kvm_cpuid_entry2]) -> u32 {
    let sizes = entries.iter().find(|entry| entry.function == ADDRESS_SIZES);
    sizes.map_or(36, |entry| entry.eax & 0xff)
}

/// EAX, EBX, ECX and EDX. A missing leaf is all zeroes.
fn registers(entries: &[kvm_cpuid_entry2], leaf: u32, subleaf: u32) -> [u32; 4] {
    let entry = entries.iter().find(|entry| entry.function == leaf && entry.index == subleaf);
    entry.map_or([0; 4], |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx])
}

fn vendor(entries: &[kvm_cpuid_entry2]) -> String {
    let [_, ebx, ecx, edx] = registers(entries, VENDOR, 0);
    [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened().escape_ascii().to_string()
}

/// Checks that a guest which was `saved` with one CPUID can run on a host that offers `host`.
pub fn check_compatible(host: &[kvm_cpuid_entry2], saved: &[kvm_cpuid_entry2]) -> io::Result<()> {
    let incompatible = |cause| {
        Err(io::Error::other(format!("{cause}; restore it on a host like the one that saved it")))
    };
    let [host_vendor, saved_vendor] = [host, saved].map(vendor);
    if host_vendor != saved_vendor {
        return incompatible(format!(
            "its processor is {saved_vendor}, and this one {host_vendor}"
        ));
    }
    for (leaf, subleaf, indices) in FEATURE_LISTS {
        let [offered, needed] = [host, saved].map(|entries| registers(entries, leaf, subleaf));
        for &index in indices {
            let missing = needed[index] & !offered[index];
            if missing != 0 {
                return incompatible(format!(
                    "this processor lacks the guest's features {missing:#x} in {} of CPUID \
                     {leaf:#x}.{subleaf}",
                    REGISTERS[index]
                ));
            }
        }
    }
    let [host_bits, saved_bits] = [host, saved].map(address_bits);
    if host_bits < saved_bits {
        return incompatible(format!(
            "its addresses have {saved_bits} bits, and this processor's {host_bits}"
        ));
    }
    Ok(())
}

/// The CPUID of the vCPU `index`, one of `cpus`.
pub fn for_vcpu(supported: &CpuId, index: u8, cpus: u8) -> CpuId {
    let (id, count) = (u32::from(index), u32::from(cpus));
    let id_space = count.next_power_of_two();
    let mut entries = Vec::new();
    for mut entry in supported.as_slice().iter().copied() {
        match entry.function {
            FEATURES => {
                entry.ebx = entry.ebx & 0xffff | id_space.min(255) << 16 | id << 24;
                // KVM emulates the deadline timer whether or not the host's CPU has it.
                entry.ecx = entry.ecx & !VMX | TSC_DEADLINE | HYPERVISOR;
                entry.edx |= HTT;
            }
            CACHES | AMD_CACHES if entry.eax & 0x1f != 0 => {
                // All cores share the L3 cache. The other caches are per core.
                let sharers = if entry.eax >> 5 & 7 == 3 { id_space } else { 1 };
                let cores = if entry.function == CACHES { id_space.min(64) } else { 1 };
                entry.eax = entry.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            TOPOLOGY | TOPOLOGY_V2 => {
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
            EXTENDED_FEATURES => entry.ecx &= !SVM,
            ADDRESS_SIZES => entry.ecx = (count - 1) | id_space.ilog2() << 12,
            AMD_TOPOLOGY => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
            leaf if BRAND.contains(&leaf) => {
                let host = __cpuid(leaf);
                (entry.eax, entry.ebx, entry.ecx, entry.edx) =
                    (host.eax, host.ebx, host.ecx, host.edx);
            }
            _ => {}
        }
        entries.push(entry);
    }
    CpuId::from_entries(&entries).expect("KVM lists far fewer leaves than it takes")
}
