//! An Intel host. Bochs emulates a Haswell CPU with VMX and EPT, on which Linux runs `kvm_intel`.

use std::fs;

use super::{check_self_test, line_of};
use crate::support::*;

crate::scenarios! {
    the_self_test_passes {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Hosts, seconds: 400,
    }
}

const SH: Script = Script::new(include_str!("intel.sh"));

fn the_self_test_passes(guest: &Guest) {
    let host_kernel = ringlet::kernel::distribution().unwrap();
    let modules = ringlet_kernel::modules(&host_kernel, &["kvm_intel"]).unwrap().unwrap();
    fs::create_dir_all("tree/modules").unwrap();
    for (index, module) in modules.iter().enumerate() {
        let contents = ringlet_kernel::read_module(module).unwrap();
        fs::write(format!("tree/modules/{index}.ko"), contents).unwrap();
    }
    write_script("tree/init", &format!("#!/bin/sh\n{}", SH.call("leave_initramfs")));
    write_script("tree/main", &format!("#!/bin/sh\n{}", SH.call("run_self_test")));
    let mut shell = piped("sh");
    shell.args(["-ec", &SH.call(r#"make_iso "$@"; run_bochs"#), "sh"]);
    shell.args([&host_kernel, &guest.program, &guest.kernel]).ok();

    let report = String::from_utf8_lossy(&fs::read("serial").unwrap()).replace('\r', "");
    check_self_test(&report);
    assert!(line_of(&report, "CPU").contains("Intel"), "{report}");
    assert_eq!(line_of(&report, "EPT"), "Y");
    assert_eq!(line_of(&report, "PMU"), "hidden");
}
