//! What ordinary programs expect of the Linux that they run on.

use std::fs;

use ringlet::{Disk, VmBuilder};

use crate::support::*;

crate::scenarios! {
    a_bare_root_gets_what_a_container_engine_would_give_it {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    modules_load_on_demand_also_after_a_restore {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
        quick: [(Ringlet, Packed), (Distribution, Packed)], seconds: 8,
    }
    old_programs_seeds_swap_and_modprobe_work { kernels: [Ringlet], rings: [Packed], host: Any, seconds: 20 }
    podman_runs_a_container_with_its_own_network {
        kernels: [Ringlet], rings: [Packed], host: Parallel, seconds: 60,
    }
    systemd_boots_and_misses_nothing { kernels: [Ringlet], rings: [Packed], host: Any, seconds: 60 }
    the_kernel_is_hardened_and_moves { kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10 }
}

const SH: Script = Script::new(include_str!("complete.sh"));

fn a_bare_root_gets_what_a_container_engine_would_give_it(guest: &Guest) {
    host(&SH.call("make_bare_root"));
    guest.shell("--root root", &SH.call("inspect_root")).values().assert(&[
        ("localhost", "yes"),
        ("host_name", "yes"),
        ("own_entry", "10.1.2.3 database"),
        ("cgroups", "cgroup2"),
        ("message_queues", "mqueue"),
        ("renamed_directory_is_the_same", "yes"),
        ("renamed_file", "old"),
        ("empty_store", "ext2/ext3"),
        ("used_store", "kept"),
        ("devices", "1"),
    ]);
}

fn modules_load_on_demand_also_after_a_restore(guest: &Guest) {
    host(&SH.call("make_seed"));
    let vm = guest.builder().disk(Disk::new("seed").read_only(true)).start().unwrap();
    Values::parse(&sh(&vm, &SH.call("use_network_modules"))).assert(&[
        ("loaded_at_boot", "no"),
        ("links", "one\nother\nswitch\ntap"),
        ("modules", "bridge\nveth"),
        ("unknown_type", "no"),
        ("path_as_name", "no"),
    ]);
    vm.snapshot("saved").unwrap();
    drop(vm);
    let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    Values::parse(&sh(&clone, &SH.call("mount_seed"))).assert(&[("user_data", "#cloud-config")]);
}

fn old_programs_seeds_swap_and_modprobe_work(guest: &Guest) {
    host(&SH.call("make_seed; make_fat_seed; truncate -s 256M swap"));
    let mut builder = guest.builder().memory(96 << 20);
    for image in ["seed", "fat-seed", "swap"] {
        builder = builder.disk(Disk::new(image));
    }
    let vm = builder.start().unwrap();
    let script = SH.call("run_32_bit_program; mount_seed; mount_fat_seed; use_modprobe; use_swap");
    Values::parse(&sh(&vm, &script)).assert(&[
        ("old_program", "GNU C Library"),
        ("user_data", "#cloud-config"),
        ("fat_meta_data", "instance-id: one"),
        ("bridge_filter", "1"),
        ("unloads", "yes"),
        ("swapped_out", "yes"),
        ("swapped_in", "yes"),
    ]);
}

fn podman_runs_a_container_with_its_own_network(guest: &Guest) {
    guest.shell("", &SH.call("use_podman")).values().assert(&[
        ("address", "10.88.0.2/16"),
        ("memory_limit", "67108864"),
        ("published", "served"),
    ]);
}

fn systemd_boots_and_misses_nothing(guest: &Guest) {
    host("mkdir -p tree/bin tree/proc; cp /bin/busybox tree/bin");
    write_script("tree/init", &format!("#!/bin/busybox sh\n{}", SH.call("start_systemd")));
    write_script("tree/inspect", &format!("#!/bin/sh -e\n{}", SH.call("inspect_systemd")));
    fs::write("tree/inspect.service", include_str!("complete.service")).unwrap();
    host("cd tree; find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null");

    let mut vm = guest.boot("vm --initramfs initramfs --fs tag=usr,path=/usr,readonly=on");
    vm.args(["--cmdline", "quiet systemd.unit=inspect.service systemd.getty_auto=no"]);
    Values::parse(&vm.ok().replace('\r', "")).assert(&[
        ("target", "active"),
        ("failed", ""),
        ("warnings", ""),
        ("memory_limit", "67108864"),
        ("denied_address", "no"),
    ]);
}

fn the_kernel_is_hardened_and_moves(guest: &Guest) {
    let inspect = |parameters| {
        let vm = guest.builder().command_line(parameters).start().unwrap();
        Values::parse(&sh(&vm, &SH.call("inspect_hardening")))
    };
    let boots = [""; 3].map(inspect);
    boots[0].assert(&[("spectre_v1", "Mitigation"), ("clears_memory", "yes")]);
    // There are about 500 addresses, so two boots may get the same one.
    assert!(boots.iter().any(|boot| boot["text"] != boots[0]["text"]), "{boots:?}");
    inspect("nokaslr")
        .assert(&[("text", if IS_X86 { "ffffffff81000000" } else { "ffff800080010000" })]);
}
