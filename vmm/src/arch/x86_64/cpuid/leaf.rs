//! The numbers of CPUID leaves, and access to their registers.

use std::ops::RangeInclusive;

use kvm_bindings::kvm_cpuid_entry2;

pub const VENDOR: u32 = 0;
pub const FEATURES: u32 = 1;
const CACHE_DESCRIPTORS: u32 = 2;
pub const CACHES: u32 = 4;
pub const POWER: u32 = 6;
pub const STRUCTURED_FEATURES: u32 = 7;
pub const PMU: u32 = 0xa;
pub const TOPOLOGY: u32 = 0xb;
pub const XSAVE: u32 = 0xd;
pub const TOPOLOGY_V2: u32 = 0x1f;
const KVM_SIGNATURE: u32 = 0x4000_0000;
pub const KVM_FEATURES: u32 = 0x4000_0001;
const EXTENDED_VENDOR: u32 = 0x8000_0000;
pub const EXTENDED_FEATURES: u32 = 0x8000_0001;
pub const BRAND: RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const L1_CACHE: u32 = 0x8000_0005;
const L2_CACHE: u32 = 0x8000_0006;
pub const EXTENDED_POWER: u32 = 0x8000_0007;
pub const ADDRESS_SIZES: u32 = 0x8000_0008;
const AMD_HUGE_TLB: u32 = 0x8000_0019;
const AMD_TUNING_HINTS: u32 = 0x8000_001a;
pub const AMD_CACHES: u32 = 0x8000_001d;
pub const AMD_TOPOLOGY: u32 = 0x8000_001e;
pub const AMD_FEATURES: u32 = 0x8000_0021;

/// Whether the leaf only has names, caches or the topology.
pub fn is_descriptive(leaf: u32) -> bool {
    let names = [VENDOR, EXTENDED_VENDOR, KVM_SIGNATURE];
    let caches = [CACHE_DESCRIPTORS, CACHES, L1_CACHE, L2_CACHE, AMD_HUGE_TLB, AMD_CACHES];
    let others = [TOPOLOGY, TOPOLOGY_V2, AMD_TOPOLOGY, AMD_TUNING_HINTS];
    BRAND.contains(&leaf) || [&names[..], &caches, &others].iter().any(|list| list.contains(&leaf))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

impl Register {
    pub const ALL: [Self; 4] = [Self::Eax, Self::Ebx, Self::Ecx, Self::Edx];

    pub fn name(self) -> &'static str {
        ["EAX", "EBX", "ECX", "EDX"][self as usize]
    }

    pub fn get(self, entry: &kvm_cpuid_entry2) -> u32 {
        [entry.eax, entry.ebx, entry.ecx, entry.edx][self as usize]
    }

    pub fn set(self, entry: &mut kvm_cpuid_entry2, value: u32) {
        match self {
            Self::Eax => entry.eax = value,
            Self::Ebx => entry.ebx = value,
            Self::Ecx => entry.ecx = value,
            Self::Edx => entry.edx = value,
        }
    }
}

/// A missing leaf is all zeroes, as it is for a guest.
pub fn find(entries: &[kvm_cpuid_entry2], leaf: u32, subleaf: u32) -> kvm_cpuid_entry2 {
    let entry = entries.iter().find(|entry| entry.function == leaf && entry.index == subleaf);
    entry.copied().unwrap_or_default()
}
