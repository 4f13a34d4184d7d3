//! The leaves of real hosts. `tests/fixtures/README.md` says where they come from.

use super::allow_list::FEATURE_WORDS;
use super::leaf::Register::{self, *};
use super::*;

const CASCADE_LAKE: &str = "intel-cascade-lake-5.10";
const SAPPHIRE_RAPIDS: &str = "intel-sapphire-rapids-6.1";
const GRANITE_RAPIDS: &str = "intel-granite-rapids-6.18";
const MILAN: &str = "amd-milan-5.10";
const GENOA: &str = "amd-genoa-6.18";
const HOSTS: [&str; 5] = [CASCADE_LAKE, SAPPHIRE_RAPIDS, GRANITE_RAPIDS, MILAN, GENOA];

/// What KVM offers on the host of this name.
fn host(name: &str) -> Vec<kvm_cpuid_entry2> {
    let path = format!("{}/../tests/fixtures/cpuid/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let mut entries = Vec::new();
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let words = line.split('#').next().unwrap().split_whitespace();
        let numbers = Vec::from_iter(words.map(|word| u32::from_str_radix(word, 16).unwrap()));
        let [function, index, eax, ebx, ecx, edx] = numbers[..] else { panic!("{line}") };
        let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
        entries.push(kvm_cpuid_entry2 {
            function,
            index,
            flags,
            eax,
            ebx,
            ecx,
            edx,
            padding: [0; 3],
        });
    }
    with_unlisted_features(&entries)
}

fn guest_on(host: &[kvm_cpuid_entry2]) -> Vec<kvm_cpuid_entry2> {
    for_vcpu(host, 0, Topology::flat(2)).as_slice().to_vec()
}

fn has(
    entries: &[kvm_cpuid_entry2],
    (leaf, subleaf, register, bit): (u32, u32, Register, u32),
) -> bool {
    register.get(&leaf::find(entries, leaf, subleaf)) >> bit & 1 == 1
}

#[test]
fn what_ringlet_cannot_run_or_save_is_hidden() {
    for (name, feature) in [
        ("vmx", (1, 0, Ecx, 5)),
        ("pdcm", (1, 0, Ecx, 15)),
        ("mpx", (7, 0, Ebx, 14)),
        ("waitpkg", (7, 0, Ecx, 5)),
        ("shadow stacks", (7, 0, Ecx, 7)),
        ("ibt", (7, 0, Edx, 20)),
        ("amx_bf16", (7, 0, Edx, 22)),
        ("amx_tile", (7, 0, Edx, 24)),
        ("amx_int8", (7, 0, Edx, 25)),
        ("amx_fp16", (7, 1, Eax, 21)),
        ("version 2 of the PMU", (0xa, 0, Eax, 1)),
        ("the tile config's state", (0xd, 0, Eax, 17)),
        ("xfd", (0xd, 1, Eax, 4)),
        ("the shadow stacks' state", (0xd, 1, Ecx, 11)),
        ("the first tile palette", (0x1d, 0, Eax, 0)),
        ("svm", (0x8000_0001, 0, Ecx, 2)),
        ("perfctr_core", (0x8000_0001, 0, Ecx, 23)),
        ("sme", (0x8000_001f, 0, Eax, 0)),
        ("perfmon_v2", (0x8000_0022, 0, Eax, 0)),
    ] {
        assert!(HOSTS.iter().any(|name| has(&host(name), feature)), "no host offers {name}");
        for host_name in HOSTS {
            assert!(!has(&guest_on(&host(host_name)), feature), "{host_name} shows {name}");
        }
    }
}

#[test]
fn instruction_sets_and_mitigations_stay() {
    for feature in [
        (1, 0, Ecx, 24),           // tsc_deadline_timer
        (1, 0, Ecx, 28),           // avx
        (7, 0, Ebx, 5),            // avx2
        (7, 0, Ebx, 16),           // avx512f
        (7, 0, Ecx, 3),            // pku
        (7, 0, Edx, 10),           // md_clear
        (7, 0, Edx, 29),           // arch_capabilities
        (7, 2, Edx, 4),            // bhi_ctrl
        (0xd, 1, Eax, 3),          // xsaves
        (0x4000_0001, 0, Eax, 24), // A stable kvmclock
        (0x8000_0007, 0, Edx, 8),  // constant_tsc
        (0x8000_0008, 0, Ebx, 12), // amd_ibpb
        (0x8000_0021, 0, Eax, 8),  // autoibrs
        (0x8000_0021, 0, Ecx, 1),  // tsa_sq_no
    ] {
        assert!(HOSTS.iter().any(|name| has(&host(name), feature)), "no host offers {feature:x?}");
        for name in HOSTS {
            let host = host(name);
            assert_eq!(has(&guest_on(&host), feature), has(&host, feature), "{name} {feature:x?}");
        }
    }
}

/// Linux enables every state component that it is shown, and checks their sizes against the total.
#[test]
fn xcr0_is_one_that_kvm_accepts_and_its_size_adds_up() {
    for (name, xcr0, size) in [
        (CASCADE_LAKE, 0x2e7, 0xa88),
        (SAPPHIRE_RAPIDS, 0x2e7, 0xa88),
        (GRANITE_RAPIDS, 0x2e7, 0xa88),
        (MILAN, 0x207, 0x988),
        (GENOA, 0x2e7, 0x988),
    ] {
        let guest = guest_on(&host(name));
        let summary = leaf::find(&guest, leaf::XSAVE, 0);
        assert_eq!((summary.eax, summary.edx, summary.ecx), (xcr0, 0, size), "{name}");
        for component in 2..32 {
            let is_described = leaf::find(&guest, leaf::XSAVE, component).eax != 0;
            assert_eq!(is_described, xcr0 >> component & 1 == 1, "{name} {component}");
        }
        assert!(has_only_allowed_xsave_state(&guest));
    }
    assert!(!has_only_allowed_xsave_state(&host(SAPPHIRE_RAPIDS)));
}

#[test]
fn features_that_a_later_kvm_adds_are_hidden() {
    let mut future = host(GRANITE_RAPIDS);
    for entry in future.iter_mut().filter(|entry| entry.function == leaf::STRUCTURED_FEATURES) {
        (entry.eax, entry.ebx, entry.ecx, entry.edx) = (!0, !0, !0, !0);
    }
    for (function, index) in [(7, 3), (0xd, 19), (0x29, 0), (0x8000_0026, 0)] {
        future.push(kvm_cpuid_entry2 { function, index, eax: 1, ..Default::default() });
        assert_eq!(leaf::find(&guest_on(&future), function, index).eax, 0);
    }
    let guest = guest_on(&future);
    assert_eq!(leaf::find(&guest, 7, 0).eax, 2);
    assert_eq!(leaf::find(&guest, 7, 1).ebx, 0);
    for word in FEATURE_WORDS {
        let shown = word.register.get(&leaf::find(&guest, word.leaf, word.subleaf));
        assert_eq!(shown & !word.allowed, 0);
    }
}

#[test]
fn a_guest_moves_to_the_same_or_a_newer_host() {
    let moves = HOSTS.map(|name| (name, name)).into_iter();
    for (from, to) in
        moves.chain([(CASCADE_LAKE, SAPPHIRE_RAPIDS), (SAPPHIRE_RAPIDS, GRANITE_RAPIDS)])
    {
        let result = check_compatible(&host(to), &guest_on(&host(from)));
        assert!(result.is_ok(), "from {from} to {to}: {result:?}");
    }
}

#[test]
fn an_unsuitable_host_is_refused_with_what_it_lacks() {
    let refusal = |to: &[_], saved: &[_]| check_compatible(to, saved).unwrap_err().to_string();
    for (from, to, words) in [
        (MILAN, CASCADE_LAKE, "its processor is AuthenticAMD, and this one GenuineIntel"),
        (SAPPHIRE_RAPIDS, CASCADE_LAKE, "features avx512ifma, sha_ni in EBX of CPUID 0x7.0"),
        (GENOA, MILAN, "avx512f"),
    ] {
        let refusal = refusal(&host(to), &guest_on(&host(from)));
        assert!(refusal.contains(words), "{refusal}");
    }

    let mut other = host(GENOA);
    other.iter_mut().find(|entry| (entry.function, entry.index) == (0xd, 9)).unwrap().ebx = 0xa80;
    assert!(refusal(&other, &guest_on(&host(GENOA))).contains("state component 9"));
}

/// Release 0.1 showed a guest all that KVM offered.
#[test]
fn a_guest_with_a_pmu_needs_the_same_counters() {
    let saved = host(SAPPHIRE_RAPIDS);
    assert!(check_compatible(&saved, &saved).is_ok());
    for eax in [0, leaf::find(&host(CASCADE_LAKE), leaf::PMU, 0).eax] {
        let mut other = saved.clone();
        other.iter_mut().find(|entry| entry.function == leaf::PMU).unwrap().eax = eax;
        let refusal = check_compatible(&other, &saved).unwrap_err().to_string();
        assert!(refusal.contains("performance counters"), "{refusal}");
    }
}
