//! vCPUs, memory and disks that change their size under a running guest.

use std::fs;

use ringlet::{Share, Vm, VmBuilder};
use ringlet_test_driver::daemon::eventually;

use crate::api::ctl;
use crate::daemons::ours;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    cpus_and_memory_come_and_go_with_a_daemon_and_through_a_snapshot {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 25, arm: No,
    }
    ctl_resizes_a_guest_that_keeps_its_size_across_a_reboot {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 15, arm: No,
    }
}

const SH: Script = Script::new(include_str!("resizing.sh"));
const MIB: u64 = 1 << 20;

fn report(vm: &Vm, function: &str) -> Values {
    Values::parse(&sh(vm, &SH.call(function)))
}

fn resize_memory(vm: &Vm, mib: u64) {
    vm.resize_memory(mib * MIB).unwrap();
    eventually("the guest has followed", || vm.memory_size() == mib * MIB);
}

fn cpus_and_memory_come_and_go_with_a_daemon_and_through_a_snapshot(guest: &Guest) {
    fs::create_dir("shared").unwrap();
    fs::write("shared/file", noise(4 << 20)).unwrap();
    let _daemon = ours(FS_DAEMON, "fs", "--shared-dir shared");
    let builder = guest.builder().max_cpus(4).topology(2, 1, 1, 2).hotplug_memory(1024 * MIB);
    let vm = builder.share(Share::vhost_user("fs", "stuff")).start().unwrap();
    let at_boot = report(&vm, "report_size");
    at_boot.assert(&[("cpus", "0")]);
    let added_mib =
        |vm: &Vm| (report(vm, "report_size").number("kib") - at_boot.number("kib")) >> 10;

    vm.resize_cpus(4).unwrap();
    report(&vm, "report_topology").assert(&[("cpu", "0 0 0-1\n0 0 0-1\n1 0 2-3\n1 0 2-3")]);
    vm.resize_cpus(2).unwrap();
    resize_memory(&vm, 512);
    assert_eq!(added_mib(&vm), 256);
    let used = report(&vm, "mkdir /share; mount -t virtiofs stuff /share; fill_added_memory");
    assert!(used.number("movable_pages") >= 1024, "{used:?}");
    host("cmp shared/file shared/copy");
    for error in [vm.resize_cpus(5), vm.resize_memory(128 * MIB), vm.resize_memory(2048 * MIB)] {
        assert!(error.unwrap_err().to_string().starts_with("this VM"));
    }
    vm.pause().unwrap();
    vm.snapshot("saved").unwrap();
    drop(vm);

    let vm = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    assert_eq!((vm.memory_size(), added_mib(&vm)), (512 * MIB, 256));
    report(&vm, "report_size").assert(&[("cpus", "0-1")]);
    vm.resize_cpus(3).unwrap();
    sh(&vm, "taskset -c 2 cmp /mnt/copy /share/file");
    vm.resize_cpus(1).unwrap();
    resize_memory(&vm, 896);
    assert_eq!(added_mib(&vm), 640);
    resize_memory(&vm, 256);
    sh(&vm, "cmp /mnt/copy /share/file");
    report(&vm, "report_size").assert(&[("cpus", "0")]);
}

fn ctl_resizes_a_guest_that_keeps_its_size_across_a_reboot(guest: &Guest) {
    host("qemu-img create -q -f qcow2 disk.qcow2 1M; truncate -s 1M raw");
    let flags = "--api-socket api --cpus boot=1,max=3 --disk path=disk.qcow2,id=one path=raw,id=two
        --memory size=256M,hotplug_method=virtio-mem,hotplug_size=512M";
    let mut vm = Session::start(vm_with(&["virtio_mem"], guest, flags, "", &SH.call(OBEY)));
    vm.expect("ready\n");
    ctl(guest, "resize --cpus 2 --memory 384M");
    ctl(guest, "resize-disk --disk two --size 2M");
    ctl(guest, "resize-disk --disk one --size 1G");
    vm.run("online_cpus 0-1; await_memory -gt 300; await_sectors 2097152");
    vm.run("echo last | quiet_dd of=/dev/vda seek=2097151 conv=fsync");
    assert_eq!(vm.run("cat /sys/block/vdb/size"), "4096\n");
    let fails =
        |verb: &str, words| guest.ringlet(&format!("ctl --api-socket api {verb}")).fails(1, words);
    fails("resize-disk --disk one --size 1M", &["shrink"]);
    fails("resize-disk --disk three --size 1M", &[r#"["one", "two"]"#]);
    fails("resize --cpus 3 --memory 1G", &["from 256 to 768 MiB"]);

    vm.say("reboot -f\n");
    vm.expect("ready\n");
    assert_eq!(vm.run("await_memory -gt 300; cat /sys/devices/system/cpu/online"), "0-1\n");
    assert_eq!(vm.run("quiet_dd if=/dev/vda skip=2097151 | head -n 1"), "last\n");
    let info = ctl(guest, "info");
    assert_eq!(info["config"]["cpus"]["boot_vcpus"], 2);
    eventually("all is plugged", || ctl(guest, "info")["memory_actual_size"] == 384 * MIB);
    ctl(guest, "resize --cpus 1 --memory 256M");
    vm.run("await ! -e /sys/devices/system/cpu/cpu1; await_memory -lt 256");
    eventually("all is unplugged", || ctl(guest, "info")["memory_actual_size"] == 256 * MIB);
    ctl(guest, "shutdown-vmm");
    vm.finish();
    host("qemu-img check -q disk.qcow2");
}
