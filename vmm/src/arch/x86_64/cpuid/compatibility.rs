//! Whether a saved guest can run on this host's CPU.

use std::io;

use kvm_bindings::kvm_cpuid_entry2;

use super::allow_list::{FEATURE_WORDS, FeatureWord};
use super::{address_bits, leaf};

type Entries<'a> = &'a [kvm_cpuid_entry2];

/// Checks that a guest which was `saved` with one CPUID can run where KVM offers `host`.
///
/// `host` isn't limited by the allow-list, since an earlier release may have shown the guest more.
pub fn check_compatible(host: Entries, saved: Entries) -> io::Result<()> {
    let checks = [vendor_differs, lacks_features, xsave_differs, pmu_differs, lacks_address_bits];
    match checks.iter().find_map(|check| check(host, saved)) {
        Some(cause) => Err(io::Error::other(format!(
            "{cause}; restore it on a host like the one that saved it"
        ))),
        None => Ok(()),
    }
}

fn vendor_differs(host: Entries, saved: Entries) -> Option<String> {
    let [host, saved] = [host, saved].map(|entries| {
        let kvm_cpuid_entry2 { ebx, ecx, edx, .. } = leaf::find(entries, leaf::VENDOR, 0);
        [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened().escape_ascii().to_string()
    });
    (host != saved).then(|| format!("its processor is {saved}, and this one {host}"))
}

fn lacks_features(host: Entries, saved: Entries) -> Option<String> {
    for word @ &FeatureWord { leaf, subleaf, register, .. } in FEATURE_WORDS {
        let [offered, needed] =
            [host, saved].map(|entries| register.get(&leaf::find(entries, leaf, subleaf)));
        let missing = needed & !offered;
        if missing != 0 {
            let bits = (0..u32::BITS).filter(|bit| missing >> bit & 1 == 1);
            let names = bits.map(|bit| word.name_of(bit).map_or(format!("bit {bit}"), Into::into));
            return Some(format!(
                "this processor lacks the guest's features {} in {} of CPUID {leaf:#x}.{subleaf}",
                Vec::from_iter(names).join(", "),
                register.name()
            ));
        }
    }
    None
}

/// The guest has XSAVE areas in its memory, and knows where each state component lies in them.
fn xsave_differs(host: Entries, saved: Entries) -> Option<String> {
    let mut components =
        saved.iter().filter(|entry| entry.function == leaf::XSAVE && entry.index >= 2);
    let moved = components.find(|component| {
        let here = leaf::find(host, leaf::XSAVE, component.index);
        component.eax != 0 && (component.eax, component.ebx) != (here.eax, here.ebx)
    })?;
    Some(format!("this processor lays out the XSAVE state component {} differently", moved.index))
}

/// Only a guest of release 0.1 has Intel's PMU.
fn pmu_differs(host: Entries, saved: Entries) -> Option<String> {
    let [host, saved] = [host, saved].map(|entries| leaf::find(entries, leaf::PMU, 0));
    let [version, counters, width, _] = saved.eax.to_le_bytes();
    let [host_version, host_counters, host_width, _] = host.eax.to_le_bytes();
    let fixed_counters = |entry: kvm_cpuid_entry2| entry.edx & 0x1f;
    let is_covered = version <= host_version
        && counters <= host_counters
        && width == host_width
        && fixed_counters(saved) <= fixed_counters(host);
    (version != 0 && !is_covered)
        .then(|| "this processor lacks the guest's performance counters, in CPUID 0xa".into())
}

fn lacks_address_bits(host: Entries, saved: Entries) -> Option<String> {
    let [host, saved] = [host, saved].map(address_bits);
    (host < saved).then(|| format!("its addresses have {saved} bits, and this processor's {host}"))
}
