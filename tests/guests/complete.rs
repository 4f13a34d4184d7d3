//! What ordinary programs expect of the Linux that they run on.

use crate::support::*;

crate::scenarios! {
    a_bare_root_gets_what_a_container_engine_would_give_it {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    modules_load_on_demand_also_after_a_restore {
        kernels: [Distribution], rings: [Packed], host: Any, seconds: 15,
    }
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
        ("devices", "1"),
    ]);
}

fn modules_load_on_demand_also_after_a_restore(guest: &Guest) {
    host(&SH.call("make_seed"));
    let vm = guest.builder().disk(ringlet::Disk::new("seed").read_only(true)).start().unwrap();
    Values::parse(&sh(&vm, &SH.call("use_network_modules"))).assert(&[
        ("loaded_at_boot", "no"),
        ("links", "bridge\ntun\nveth"),
        ("unknown_type", "no"),
        ("path_as_name", "no"),
    ]);
    vm.snapshot("saved").unwrap();
    drop(vm);
    let clone = ringlet::VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    Values::parse(&sh(&clone, &SH.call("mount_seed"))).assert(&[("user_data", "#cloud-config")]);
}
