//! The CPU features that a guest may see: those that Ringlet knows it can run, save and restore.
//!
//! KVM offers more, and each new kernel adds to its offer. These are left out on purpose:
//!
//! | Features | Why |
//! | --- | --- |
//! | AMX, XFD | A process must ask for AMX, which then enlarges every vCPU's state. Linux 5.17 to 6.3 offer half of it unasked, and a guest that enables that half crashes. |
//! | Shadow stacks, IBT, FRED | A snapshot doesn't have their state. |
//! | The PMU | It differs between CPU models, so it would tie a snapshot to one. |
//! | WAITPKG, MWAIT | The guest would idle on the host's CPU. |
//! | VMX, SVM, SGX, SEV, Intel PT | They need support from the VMM. |
//! | MPX | Current CPUs lack it, so it would tie a snapshot to old ones. |

use kvm_bindings::kvm_cpuid_entry2;

use super::leaf::{self, Register, Register::*};

/// One register of feature bits.
pub struct FeatureWord {
    pub leaf: u32,
    pub subleaf: u32,
    pub register: Register,
    pub allowed: u32,
    /// `name=bit` for each allowed bit, separated by spaces.
    names: &'static str,
}

impl FeatureWord {
    pub fn name_of(&self, bit: u32) -> Option<&'static str> {
        self.names.split(' ').find_map(|pair| pair.strip_suffix(&format!("={bit}")))
    }
}

macro_rules! word {
    ($leaf:expr, $subleaf:literal, $register:ident: $($name:ident = $bit:literal)*) => {
        FeatureWord {
            leaf: $leaf,
            subleaf: $subleaf,
            register: $register,
            allowed: 0 $(| 1 << $bit)*,
            names: concat!($(stringify!($name), "=", $bit, " "),*),
        }
    };
}

/// The names are Linux's, as in `/proc/cpuinfo`.
pub const FEATURE_WORDS: &[FeatureWord] = &[
    word!(leaf::FEATURES, 0, Ecx:
        pni=0 pclmulqdq=1 ssse3=9 fma=12 cx16=13 pcid=17 sse4_1=19 sse4_2=20 x2apic=21 movbe=22
        popcnt=23 tsc_deadline_timer=24 aes=25 xsave=26 avx=28 f16c=29 rdrand=30 hypervisor=31),
    word!(leaf::FEATURES, 0, Edx:
        fpu=0 vme=1 de=2 pse=3 tsc=4 msr=5 pae=6 mce=7 cx8=8 apic=9 sep=11 mtrr=12 pge=13 mca=14
        cmov=15 pat=16 pse36=17 clflush=19 mmx=23 fxsr=24 sse=25 sse2=26 ss=27 ht=28),
    word!(leaf::POWER, 0, Eax: arat=2),
    word!(leaf::STRUCTURED_FEATURES, 0, Ebx:
        fsgsbase=0 tsc_adjust=1 bmi1=3 hle=4 avx2=5 fdp_excptn_only=6 smep=7 bmi2=8 erms=9
        invpcid=10 rtm=11 zero_fcs_fds=13 avx512f=16 avx512dq=17 rdseed=18 adx=19 smap=20
        avx512ifma=21 clflushopt=23 clwb=24 avx512cd=28 sha_ni=29 avx512bw=30 avx512vl=31),
    word!(leaf::STRUCTURED_FEATURES, 0, Ecx:
        avx512vbmi=1 umip=2 pku=3 avx512_vbmi2=6 gfni=8 vaes=9 vpclmulqdq=10 avx512_vnni=11
        avx512_bitalg=12 avx512_vpopcntdq=14 la57=16 rdpid=22 cldemote=25 movdiri=27 movdir64b=28),
    word!(leaf::STRUCTURED_FEATURES, 0, Edx:
        fsrm=4 avx512_vp2intersect=8 md_clear=10 serialize=14 tsxldtrk=16 avx512_fp16=23
        spec_ctrl=26 intel_stibp=27 flush_l1d=28 arch_capabilities=29 spec_ctrl_ssbd=31),
    word!(leaf::STRUCTURED_FEATURES, 1, Eax:
        sha512=0 sm3=1 sm4=2 avx_vnni=4 avx512_bf16=5 cmpccxadd=7 fzrm=10 fsrs=11 fsrc=12
        avx_ifma=23),
    word!(leaf::STRUCTURED_FEATURES, 1, Edx:
        avx_vnni_int8=4 avx_ne_convert=5 avx_vnni_int16=10 prefetchiti=14),
    word!(leaf::STRUCTURED_FEATURES, 2, Edx:
        intel_psfd=0 ipred_ctrl=1 rrsba_ctrl=2 ddpd_u=3 bhi_ctrl=4 mcdt_no=5),
    XCR0,
    word!(leaf::XSAVE, 0, Edx:),
    word!(leaf::XSAVE, 1, Eax: xsaveopt=0 xsavec=1 xgetbv1=2 xsaves=3),
    // The supervisor's state components, in IA32_XSS.
    word!(leaf::XSAVE, 1, Ecx:),
    word!(leaf::XSAVE, 1, Edx:),
    word!(leaf::KVM_FEATURES, 0, Eax:
        clocksource=0 nop_io_delay=1 clocksource2=3 async_pf=4 steal_time=5 pv_eoi=6 pv_unhalt=7
        pv_tlb_flush=9 pv_send_ipi=11 poll_control=12 pv_sched_yield=13 async_pf_int=14
        clocksource_stable=24),
    word!(leaf::EXTENDED_FEATURES, 0, Ecx:
        lahf_lm=0 cmp_legacy=1 cr8_legacy=4 abm=5 sse4a=6 misalignsse=7 prefetchw=8 osvw=9 xop=11
        fma4=16 tbm=21 topoext=22),
    word!(leaf::EXTENDED_FEATURES, 0, Edx:
        fpu=0 vme=1 de=2 pse=3 tsc=4 msr=5 pae=6 mce=7 cx8=8 apic=9 syscall=11 mtrr=12 pge=13
        mca=14 cmov=15 pat=16 pse36=17 nx=20 mmxext=22 mmx=23 fxsr=24 fxsr_opt=25 pdpe1gb=26
        rdtscp=27 lm=29),
    word!(leaf::EXTENDED_POWER, 0, Edx: constant_tsc=8),
    word!(leaf::ADDRESS_SIZES, 0, Ebx:
        clzero=0 xsaveerptr=2 wbnoinvd=9 amd_ibpb=12 amd_ibrs=14 amd_stibp=15
        amd_stibp_always_on=17 amd_ibrs_same_mode=19 amd_ssbd=24 virt_ssbd=25 amd_ssb_no=26
        amd_psfd=28 btc_no=29 amd_ibpb_ret=30),
    word!(leaf::AMD_FEATURES, 0, Eax:
        no_nested_data_bp=0 wrmsr_xx_base_ns=1 lfence_rdtsc=2 verw_clear=5 null_sel_clr_base=6
        autoibrs=8 no_smm_ctl_msr=9 sbpb=27 ibpb_brtype=28 srso_no=29 srso_user_kernel_no=30),
    word!(leaf::AMD_FEATURES, 0, Ecx: tsa_sq_no=1 tsa_l1_no=2 tsa_fill_no=7),
];

/// The XSAVE state components. All of them together fit in `kvm_xsave`.
pub const XCR0: FeatureWord = word!(leaf::XSAVE, 0, Eax:
    x87=0 sse=1 avx=2 opmask=5 zmm_hi256=6 hi16_zmm=7 pkru=9);

/// The legacy area and the header, which every XSAVE area begins with.
const MIN_XSAVE_SIZE: u32 = 576;
const LAST_STRUCTURED_SUBLEAF: u32 = 2;

/// The registers of an entry that describe the CPU, and hold no feature bits. `None` for an entry that
/// a guest doesn't get, and so reads as zeroes.
fn descriptive_registers(entry: &kvm_cpuid_entry2) -> Option<&'static [Register]> {
    Some(match (entry.function, entry.index) {
        (leaf::FEATURES | leaf::EXTENDED_FEATURES, _) => &[Eax, Ebx],
        (leaf::STRUCTURED_FEATURES, 0) => &[Eax],
        (leaf::ADDRESS_SIZES, _) => &[Eax, Ecx],
        (leaf::XSAVE, 1) => &[Ebx],
        (leaf::XSAVE, component @ 2..32) if XCR0.allowed >> component & 1 == 1 => &[Eax, Ebx, Ecx],
        (leaf::STRUCTURED_FEATURES, 1..=LAST_STRUCTURED_SUBLEAF)
        | (leaf::XSAVE, 0)
        | (leaf::POWER | leaf::KVM_FEATURES | leaf::EXTENDED_POWER | leaf::AMD_FEATURES, _) => &[],
        (function, _) if leaf::is_descriptive(function) => &Register::ALL,
        _ => return None,
    })
}

/// What is allowed of all that KVM `offers`.
pub fn filter(offers: &[kvm_cpuid_entry2]) -> Vec<kvm_cpuid_entry2> {
    let mut entries = Vec::with_capacity(offers.len());
    for offer in offers {
        let Some(descriptive) = descriptive_registers(offer) else { continue };
        let mut entry = kvm_cpuid_entry2 { eax: 0, ebx: 0, ecx: 0, edx: 0, ..*offer };
        for &register in descriptive {
            register.set(&mut entry, register.get(offer));
        }
        for word in FEATURE_WORDS {
            if (word.leaf, word.subleaf) == (offer.function, offer.index) {
                word.register.set(&mut entry, word.register.get(offer) & word.allowed);
            }
        }
        entries.push(entry);
    }

    // Two leaves summarize others, some of which are gone now.
    let components =
        entries.iter().filter(|entry| entry.function == leaf::XSAVE && entry.index >= 2);
    let xsave_size = components.map(|entry| entry.ebx + entry.eax).max().unwrap_or(MIN_XSAVE_SIZE);
    for entry in &mut entries {
        match (entry.function, entry.index) {
            (leaf::XSAVE, 0) if entry.eax != 0 => (entry.ebx, entry.ecx) = (xsave_size, xsave_size),
            (leaf::STRUCTURED_FEATURES, 0) => entry.eax = entry.eax.min(LAST_STRUCTURED_SUBLEAF),
            _ => {}
        }
    }
    entries
}
