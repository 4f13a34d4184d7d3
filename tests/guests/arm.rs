//! What is particular to Arm hosts.

use std::time::Duration;

use ringlet::{Command, Share, Stdio, Vm, VmBuilder};
use ringlet_test_driver::daemon::eventually;

use crate::daemons::ours;
use crate::own_init::Session;
use crate::snapshots::format::FIXTURES;
use crate::support::*;

crate::scenarios! {
    what_arm_lacks_is_refused_by_name { kernels: [Distribution], rings: [Packed], host: Any, arm: Only }
    an_image_may_be_compressed { kernels: [Ringlet], rings: [Packed], host: Any, arm: Only }
    memory_is_added_and_clones_draw_their_own_random_bytes {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 20, arm: Only,
    }
    a_stored_snapshot_runs_with_any_page_size { kernels: [Ringlet], rings: [Packed], host: Emulated, arm: Only }
}

const SH: Script = Script::new(include_str!("arm.sh"));
const MIB: u64 = 1 << 20;

fn what_arm_lacks_is_refused_by_name(guest: &Guest) {
    for (flags, name) in [
        ("--cpus boot=1,max=2", "vCPU hotplug"),
        ("--watchdog", "watchdog"),
        ("--platform serial_number=1", "SMBIOS"),
        ("--device path=/sys/bus/pci/devices/0000:00:01.0", "device passthrough"),
    ] {
        guest
            .boot(&format!("vm {flags}"))
            .fails(1, &[&format!("Ringlet has no {name} on aarch64")]);
    }
    guest.ringlet("vm --firmware /bin/busybox").fails(1, &["no firmware boot", "--kernel"]);
    host("truncate -s 1M disk");
    let vm = guest.builder().hotplug(true).start().unwrap();
    let refusal = vm.add_device(ringlet::Disk::new("disk")).unwrap_err().to_string();
    assert!(refusal.contains("ringlet kernel build"), "{refusal}");
}

fn an_image_may_be_compressed(guest: &Guest) {
    host(&SH.call(&format!("compress {}", guest.kernel.display())));
    for image in ["gzipped", "zboot-gzip", "zboot-zstd"] {
        assert!(
            guest.ringlet(&format!("run --kernel {image} uname -r")).ok().ends_with("-ringlet\n")
        );
    }
    guest.ringlet("run --kernel truncated true").fails(125, &["cut short"]);
    guest.ringlet("run --kernel /bin/busybox true").fails(125, &[NOT_A_KERNEL]);
}

fn memory_is_added_and_clones_draw_their_own_random_bytes(guest: &Guest) {
    host("mkdir shared; echo text > shared/file");
    let _daemon = ours(FS_DAEMON, "fs", "--shared-dir shared");
    let builder = guest.builder().cpus(4).topology(2, 1, 1, 2).hotplug_memory(512 * MIB);
    let vm = builder.clone().share(Share::vhost_user("fs", "stuff")).start().unwrap();
    Values::parse(&sh(&vm, &SH.call("report_topology")))
        .assert(&[("cpu", "0 0-1\n0 0-1\n1 2-3\n1 2-3")]);
    let resize = |vm: &Vm, mib| {
        vm.resize_memory(mib * MIB).unwrap();
        eventually("the guest has followed", || vm.memory_size() == mib * MIB);
    };
    resize(&vm, 512);
    assert_eq!(sh(&vm, "mount -t virtiofs stuff /tmp; cat /tmp/file"), "text\n");
    resize(&vm, 256);
    drop(vm);

    let vm = builder.start().unwrap();
    resize(&vm, 384);
    // Its timer expires in the snapshot, so it draws before any interrupt has told of the clone.
    let mut drawer = Command::new("sh");
    drawer.args(["-c", &SH.call("draw_later")]).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut drawer = drawer.spawn(&vm).unwrap();
    read_until(drawer.stdout.as_mut().unwrap(), "\n");
    vm.pause().and_then(|()| vm.snapshot("saved")).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    let [one, other] = [(); 2].map(|()| {
        let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
        assert_eq!(clone.memory_size(), 384 * MIB);
        sh(&clone, &SH.call("await -s /tmp/drawn; cat /tmp/drawn"))
    });
    assert_ne!(one, other);
}

/// The snapshot is from a host with pages of 4 KiB.
fn a_stored_snapshot_runs_with_any_page_size(guest: &Guest) {
    host(&format!("tar -xf {FIXTURES}/snapshot-aarch64.tar.xz"));
    let mut vm = Session::start(guest.ringlet("vm --restore source_url=saved,resume=on"));
    vm.say(".");
    // The letters are from a register, from a vector register and from memory.
    assert_eq!(vm.expect("\n"), "RVM");
    vm.finish();
}
