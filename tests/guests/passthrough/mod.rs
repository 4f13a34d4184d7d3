//! VFIO passthrough of PCI devices.

pub mod drivers;

use std::fs;

use ringlet::vfio::{self, Capability};
use ringlet::{Balloon, Passthrough, Share};
use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use crate::api::ctl;
use crate::balloon::{REPORT_AT_ONCE, USE_MEMORY, memory_of, reports};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    edu_does_dma_and_interrupts_in_pinned_memory {
        kernels: [Ringlet], rings: [Packed], host: Iommu, seconds: 35,
    }
    a_stock_driver_works_nvme_and_mistakes_get_a_remedy {
        kernels: [Ringlet], rings: [Packed], host: Iommu, quick: [], rest: Exotic, seconds: 50,
    }
}

const SH: Script = Script::new(include_str!("devices.sh"));

/// The emulated host's devices. The last two share an IOMMU group, and a host driver has the RNG.
pub const DEVICES: &str = "-device edu,addr=8.0 -device nvme,addr=9.0,serial=passed,drive=disk
    -drive if=none,id=disk,driver=null-co,read-zeroes=on,size=16M,snapshot=on
    -device edu,addr=a.0,multifunction=on -device virtio-rng-pci,addr=a.1";
const EDU: &str = "0000:00:08.0";
const NVME: &str = "0000:00:09.0";
const EDU_IN_SHARED_GROUP: &str = "0000:00:0a.0";
const MIB: u64 = 1 << 20;

fn bind(address: &str, driver: &str) {
    host(&SH.call(&format!("bind_driver {address} {driver}")));
}

fn locked_mib() -> u64 {
    host(&format!("awk '/VmLck/ {{ print $2 / 1024 }}' /proc/{}/status", std::process::id()))
        .trim()
        .parse()
        .unwrap()
}

fn edu_does_dma_and_interrupts_in_pinned_memory(guest: &Guest) {
    bind(EDU, "vfio-pci");
    bind(NVME, "vfio-pci");
    let (directory, program) = this_program();
    let builder = guest.builder().share(Share::new(directory, "/mnt")).command_line(REPORT_AT_ONCE);
    let builder = builder.balloon(Balloon::new().free_page_reporting(true)).hotplug(true);
    let vm = builder.passthrough(Passthrough::new(EDU)).start().unwrap();
    let drive = |name| sh(&vm, &format!("{} {} {name}", program.display(), drivers::FLAG));
    let resident = || memory_of(std::process::id(), "Anonymous:") / MIB;
    let churn = || {
        sh(&vm, USE_MEMORY);
        let before = reports(&vm);
        sh(&vm, "rm /dev/shm/file");
        eventually("the guest reports", || reports(&vm) > before);
    };
    let exits = || vm.counters().unwrap()["vcpu0"]["mmio_exits"];

    churn();
    let before = exits();
    drive("edu");
    assert!(exits() - before < drivers::READS / 10, "the registers are not mapped");
    assert!((256..300).contains(&resident()), "{} MiB", resident());
    let refusal = vm.resize_balloon(MIB).unwrap_err().to_string();
    assert!(refusal.contains("pins all memory"), "{refusal}");

    let twice =
        vm.add_device(Passthrough::new(format!("/sys/bus/pci/devices/{EDU}/"))).unwrap_err();
    assert!(format!("{twice:?}").contains("has it already"), "{twice:?}");
    for _ in 0..2 {
        let nvme = vm.add_device(Passthrough::new(NVME)).unwrap();
        drive("nvme");
        assert_eq!(locked_mib(), 256, "memory counts once");
        vm.remove_device(&nvme.id).unwrap();
    }
    vm.remove_device("_vfio0").unwrap();
    assert_eq!(locked_mib(), 0);
    let fds = host(&format!("ls -l /proc/{}/fd", std::process::id()));
    assert!(!fds.contains("/vfio") && !fds.contains("vfio-device"), "{fds}");
    churn();
    eventually("memory returns", || resident() < 220);
    vm.snapshot("saved").unwrap();

    // Pages that have returned to the host are pinned again.
    vm.add_device(Passthrough::new(EDU)).unwrap();
    drive("edu");
    vm.shutdown().unwrap();

    let info = vfio::info(EDU).unwrap();
    assert_eq!(
        info.regions.iter().map(|region| (region.index, region.size)).collect::<Vec<_>>(),
        [(0, MIB), (7, 256)]
    );
    let avoids_msis = |capability: &_| matches!(capability, Capability::IovaRanges { ranges, .. } if ranges[0] == (0..=0xfedf_ffff));
    assert!(info.iommu.capabilities.iter().any(avoids_msis), "{info:?}");
}

fn check_remedies(guest: &Guest) {
    let vm =
        |address: &str| vm(guest, &format!("--device path=/sys/bus/pci/devices/{address}"), "", "");
    vm("0000:00:0a.1")
        .fails(1, &["can't pass 0000:00:0a.1", "its driver is virtio-pci", "driverctl"]);
    guest
        .ringlet("vfio info 00:08.0")
        .fails(1, &["it has no driver", "set-override 0000:00:08.0 vfio-pci"]);
    bind(EDU, "vfio-pci");
    bind(EDU_IN_SHARED_GROUP, "vfio-pci");
    vm(EDU_IN_SHARED_GROUP).fails(1, &["shares the IOMMU group", "with 0000:00:0a.1 (virtio-pci)"]);

    // Root of a user namespace can't lock beyond the limit.
    wrapped(&["prlimit", "--memlock=8388608", "unshare", "--map-root-user"], &vm(EDU))
        .fails(1, &["512 MiB", "`ulimit -l 524288`"]);
}

fn a_stock_driver_works_nvme_and_mistakes_get_a_remedy(guest: &Guest) {
    check_remedies(guest);
    bind(NVME, "vfio-pci");
    let lines = guest.ringlet(&format!("vfio info {NVME}")).ok();
    for line in [
        "0000:00:09.0: can be reset\n",
        "\nBAR 0: 16384 bytes, read, write, map\n  msix_mappable\n",
        " 65 MSI-X",
    ] {
        assert!(lines.contains(line), "{lines}");
    }
    let info: Value =
        serde_json::from_str(&guest.ringlet(&format!("vfio info {NVME} --json")).ok()).unwrap();
    assert_eq!(info["regions"][0]["capabilities"], json!([{ "name": "msix_mappable" }]));

    let stock = guest.with_kernel(ringlet::kernel::distribution().unwrap());
    let flags =
        format!("--api-socket api --cpus boot=2 --memory size=256M --device path={NVME},id=card");
    let mut vm = Session::start(vm_with(
        &["crc64_rocksoft_generic?", "crct10dif_generic?", "nvme"],
        &stock,
        &flags,
        "",
        &SH.call(OBEY),
    ));
    vm.expect("ready\n");
    let sum = vm.run("write_nvme");
    assert_eq!(vm.run("read_nvme"), sum);
    let controller = Values::parse(&vm.run("describe_nvme"));
    controller.assert(&[
        ("serial", "passed"),
        ("vectors", "msix\nmsix\nmsix"),
        ("config_space_bytes", "4096"),
    ]);
    assert!(controller.number("second_queue_interrupts") > 0);
    guest.ringlet(&format!("vfio info {NVME}")).fails(1, &["its IOMMU group is in use"]);
    let words = ["0000:00:09.0 is passed through", "remove it first"];
    guest.ringlet("ctl --api-socket api snapshot file://saved").fails(1, &words);
    guest
        .ringlet("ctl --api-socket api send-migration unix:link")
        .fails(1, &["can't migrate; remove it"]);
    assert!(fs::read_dir("saved").into_iter().flatten().next().is_none());

    ctl(guest, "reboot");
    vm.expect("ready\n");
    assert_eq!(vm.run("read_nvme"), sum);
    ctl(guest, "remove-device card");
    vm.run("test ! -e /dev/nvme0n1");
    let added = ctl(guest, &format!("add-device path=/sys/bus/pci/devices/{NVME}"));
    assert_eq!(ctl(guest, "info")["config"]["devices"][0]["id"], added["id"]);
    assert_eq!(vm.run("read_nvme"), sum);
    vm.say("poweroff -f\n");
    vm.finish();

    let modules = ringlet_kernel::Modules::of(&stock.kernel).unwrap().directory().to_owned();
    host(&format!("modprobe -d '{}' nvme", modules.ancestors().nth(3).unwrap().display()));
    bind(NVME, "nvme");
    eventually("the host has its disk", || fs::exists("/dev/nvme0n1").unwrap());
    assert_eq!(host("head -c 2097152 /dev/nvme0n1 | md5sum"), sum);
}
