//! The kinds of volume that pods have.

use std::fs;

use ringlet_test_cri::volumes::{publish, read_only, writable};
use ringlet_test_cri::{Handler, Node, wait_for};

use super::{Plan, exec, run_pod, run_to_end, start_ready, values};
use crate::containers::bundle::read;
use crate::support::*;

const PLAN: Plan = Plan::new(include_str!("volumes.sh"));

pub fn volumes_of_each_kind_work(guest: &Guest) {
    PLAN.run(guest, &[check_sub_paths, check_host_paths, check_forty_volumes]);
}

pub fn updates_reach_config_maps(guest: &Guest) {
    // Debian's BusyBox has nothing that uses inotify.
    Plan { image_programs: &["/usr/bin/perl"], ..PLAN }.run(guest, &[check_updates]);
}

pub fn a_block_volume_is_a_disk(guest: &Guest) {
    PLAN.run(guest, &[check_block_volume, check_forty_block_volumes]);
}

fn check_sub_paths(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 2);
    let disk = pod.volumes.empty_dir("disk");
    let memory = pod.volumes.memory_dir("memory");
    let settings = pod.volumes.config_map("settings", "key", "value\n");
    let mut config = pod.container("whole", "idle");
    config.mounts.extend([writable(&disk, "/disk"), writable(&memory, "/memory")]);
    let whole = start_ready(&pod, config);

    // The kubelet makes a subPath only when its container is about to start.
    let mut config = pod.container("part", "idle");
    config.mounts.extend([
        writable(&pod.volumes.sub_path(&disk, "sub", "part"), "/disk"),
        writable(&pod.volumes.sub_path(&memory, "sub", "part"), "/memory"),
        read_only(&pod.volumes.sub_path(&settings, "key", "part"), "/etc/key"),
    ]);
    let part = start_ready(&pod, config);
    exec(&whole, "write_around_sub_paths");
    values(&part, "use_sub_paths").assert(&[
        ("disk", "inside"),
        ("memory", "inside"),
        ("contents", "down\ndown"),
        ("key", "value"),
    ]);
    assert_eq!(exec(&whole, "cat /disk/sub/reply /memory/sub/reply"), "up\nup\n");
    pod.remove();
}

fn check_host_paths(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    host("mkdir -p /srv/data; echo given > /srv/data/given; echo fixed > /srv/file");
    let mut config = pod.container("user", "use_host_paths");
    config.mounts.extend([
        writable("/srv/data", "/data"),
        read_only("/srv/data", "/view"),
        read_only("/srv/file", "/etc/file"),
    ]);
    run_to_end(&pod, config).assert(&[
        ("contents", "given\ngiven\nfixed"),
        ("write_to_view", "no"),
        ("write_to_file", "no"),
    ]);
    pod.remove();
    assert_eq!(read("/srv/data/made"), "made\n");
    fs::remove_dir_all("/srv").unwrap();
}

/// More than a VM has slots for, if each were a device.
fn check_forty_volumes(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    let mut config = pod.container("reader", "read_volumes");
    let names = Vec::from_iter((10..50).map(|number| format!("volume{number}")));
    for (index, name) in names.iter().enumerate() {
        let line = format!("{name}\n");
        let target = format!("/volumes/{name}");
        config.mounts.push(match index % 3 {
            0 => read_only(&pod.volumes.config_map(name, "name", &line), &target),
            1 => read_only(&pod.volumes.projected(name, "name", &line), &target),
            _ => {
                let volume = pod.volumes.empty_dir(name);
                fs::write(format!("{volume}/name"), line).unwrap();
                writable(&volume, &target)
            }
        });
    }
    run_to_end(&pod, config).assert(&[("names", &names.join("\n"))]);
    pod.remove();
}

fn check_updates(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 2);
    let on_disk = pod.volumes.config_map("settings", "key", "old\n");
    let in_memory = pod.volumes.projected("token", "key", "old\n");
    for (name, volume) in [("settings", on_disk), ("token", in_memory)] {
        let mut config = pod.container(name, "watch_key");
        config.mounts.push(read_only(&volume, "/config"));
        let watcher = pod.start(config);
        watcher.expect_output("old\n");
        // A program that reloads at the event must find the new value.
        publish(&volume, "key", "new\n");
        watcher.expect_output("old\nnew\n");
        publish(&volume, "key", "newest\n");
        watcher.expect_output("old\nnew\nnewest\n");
        assert_eq!(exec(&watcher, "cat /config/key"), "newest\n");
    }
    pod.remove();
}

fn check_block_volume(_: &mut Node, handler: Handler) {
    host("echo given > block; truncate -s 8M block");
    let device = host("losetup -f").trim_end().to_owned();
    host(&format!("losetup {device} block"));
    let pod = run_pod(handler, 1);
    let mut config = pod.container("database", "use_block_volume");
    config.devices.push(pod.volumes.block("data", &device, "/dev/xvda"));
    run_to_end(&pod, config).assert(&[
        ("is_block_device", "yes"),
        ("bytes", "8388608"),
        ("first_line", "given"),
    ]);
    pod.remove();
    assert_eq!(&fs::read("block").unwrap()[4096..][..8], b"written\n");

    // A loop device stays attached for as long as anyone has it open.
    host(&format!("losetup -d {device}"));
    wait_for(|| match host("losetup -a") {
        attached if attached.contains(&device) => Err(format!("{device} is still in use")),
        _ => Ok(()),
    });
}

/// More than a PCI bus has slots.
fn check_forty_block_volumes(_: &mut Node, handler: Handler) {
    let names = Vec::from_iter((10..50).map(|number| format!("volume{number}")));
    let attach = "echo $name > $name; truncate -s 1M $name; losetup -f; losetup -f $name";
    let devices = host(&format!("for name in {}; do {attach}; done", names.join(" ")));
    let pod = run_pod(handler, 1);
    let mut config = pod.container("reader", "read_block_volumes");
    for (name, device) in names.iter().zip(devices.lines()) {
        config.devices.push(pod.volumes.block(name, device, &format!("/dev/{name}")));
    }
    run_to_end(&pod, config).assert(&[("names", &names.join("\n"))]);
    pod.remove();
    host(&format!("for device in {}; do losetup -d $device; done", devices.replace('\n', " ")));
}
