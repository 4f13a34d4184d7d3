//! What a vCPU says about itself: one package of `cpus` cores, with a thread each.

use std::arch::x86_64::__cpuid;
use std::io;

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

const VENDOR: u32 = 0;
const FEATURES: u32 = 1;
const CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const BRAND: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MULTIPLE_THREADS: u32 = 1 << 28;
const SVM: u32 = 1 << 2;

const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];
/// The leaves and subleaves that list features, and the registers in which they do.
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
    (SIZES, 0, &[1]),
];

/// Whether the processor has hardware virtualization, as far as this kernel is told.
pub fn has_virtualization() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(EXTENDED_FEATURES).ecx & SVM != 0
}

/// How many bits a guest's physical addresses may have.
pub fn address_bits(supported: &CpuId) -> u32 {
    let sizes = supported.as_slice().iter().find(|entry| entry.function == SIZES);
    sizes.map_or(36, |entry| entry.eax & 0xff)
}

/// Checks that what this host would `offer` has all that a guest was `promised` elsewhere.
pub fn check_offers(offer: &CpuId, promised: &[kvm_cpuid_entry2]) -> io::Result<()> {
    let both = |leaf, subleaf| {
        [offer.as_slice(), promised].map(|entries| {
            let entry = entries.iter().find(|it| (it.function, it.index) == (leaf, subleaf));
            entry.map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
        })
    };
    let unsuitable = |cause| {
        Err(io::Error::other(format!("{cause}; restore it on a host like the one that saved it")))
    };
    let [ours, theirs] = both(VENDOR, 0).map(|[_, ebx, ecx, edx]| {
        [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened().escape_ascii().to_string()
    });
    if ours != theirs {
        return unsuitable(format!("its processor is {theirs}, and this one {ours}"));
    }
    for (leaf, subleaf, registers) in FEATURE_LISTS {
        let [ours, theirs] = both(leaf, subleaf);
        if let Some(&index) = registers.iter().find(|&&it| theirs[it] & !ours[it] != 0) {
            let (bits, name) = (theirs[index] & !ours[index], REGISTERS[index]);
            return unsuitable(format!(
                "this processor lacks the guest's features {bits:#x} in {name} of CPUID {leaf:#x}.{subleaf}"
            ));
        }
    }
    match both(SIZES, 0).map(|[eax, ..]| eax as u8) {
        [ours, theirs] if ours < theirs => {
            unsuitable(format!("its addresses have {theirs} bits, and this processor's {ours}"))
        }
        _ => Ok(()),
    }
}

pub fn for_vcpu(supported: &CpuId, index: u8, cpus: u8) -> CpuId {
    let (id, count) = (u32::from(index), u32::from(cpus));
    let id_space = count.next_power_of_two();
    let mut entries = Vec::new();
    for mut entry in supported.as_slice().iter().copied() {
        match entry.function {
            FEATURES => {
                entry.ebx = entry.ebx & 0xffff | id_space.min(255) << 16 | id << 24;
                // KVM emulates the deadline timer whether or not the processor has it.
                entry.ecx = entry.ecx & !VMX | TSC_DEADLINE | HYPERVISOR;
                entry.edx |= MULTIPLE_THREADS;
            }
            CACHES | AMD_CACHES if entry.eax & 0x1f != 0 => {
                // All cores share the third level, and no other.
                let sharers = if entry.eax >> 5 & 7 == 3 { id_space } else { 1 };
                let cores = if entry.function == CACHES { id_space.min(64) } else { 1 };
                entry.eax = entry.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                // Threads, cores, and the end of the list.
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
            SIZES => entry.ecx = (count - 1) | id_space.ilog2() << 12,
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
