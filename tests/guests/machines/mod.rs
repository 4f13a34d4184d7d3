//! Named machines, driven from the command line.

pub mod overlay;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use ringlet::machines::{DEFAULT_GRACE, Spec, State, Store};

use crate::support::*;

crate::scenarios! {
    a_machine_keeps_its_files_from_run_to_removal {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 30,
    }
    files_are_copied_in_and_out { kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15 }
    a_fork_goes_on_with_memory_and_disk {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 15,
    }
    a_crash_of_the_host_loses_no_saved_file {
        kernels: [Ringlet], rings: [Packed], host: Emulated, seconds: 30,
    }
    a_machine_is_reached_on_an_emulated_host {
        kernels: [Ringlet], rings: [Packed], host: Native, seconds: 40,
    }
    the_library_runs_a_machine_of_an_image { kernels: [Ringlet], rings: [Packed], host: Any }
    format_1_still_starts {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, arm: No,
    }
}

const SH: Script = Script::new(include_str!("mod.sh"));
const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests");

/// Ends the machines that a case leaves running, since they are outside its process group.
pub struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        for machine in Store::for_user().and_then(|store| store.list()).unwrap_or_default() {
            let _ = machine.kill();
        }
    }
}

/// A shell on the host for `script`, in which `ringlet` is the program, and `run` boots this guest.
pub fn on_host(guest: &Guest, script: &str) -> Command {
    let functions = r#"ringlet() { "$PROGRAM" "$@"; }; run() { ringlet run $BOOT "$@"; }"#;
    let mut shell = piped("sh");
    shell.args(["-ec", &format!("{functions}\n{script}")]).env("PROGRAM", &guest.program);
    let boot = guest.boot("--log-level warn");
    shell.env("BOOT", Vec::from_iter(boot.get_args()).join(" ".as_ref()));
    shell
}

fn a_machine_keeps_its_files_from_run_to_removal(guest: &Guest) {
    let _cleanup = Cleanup;
    on_host(guest, &SH.call("live_through_a_life")).values().assert(&[
        ("name", "dev"),
        ("exec", "input /srv one"),
        ("exec_status", "7"),
        ("missing_status", "127"),
        ("timeout_status", "124"),
        ("running", "dev running"),
        ("stopped", "dev exited (3)"),
        ("kept", "note 2"),
        ("root_is_same", "yes"),
        ("hosts_lines", "1"),
        ("stdout", "boot 1\nstopping\nboot 2"),
        ("stderr", "complaint\ncomplaint"),
        ("followed", "stopping"),
    ]);
    let listed: serde_json::Value = serde_json::from_str(&guest.ringlet("ps --json").ok()).unwrap();
    assert_eq!((&listed[0]["state"], &listed[0]["status"]), (&"stopped".into(), &3.into()));
    guest.ringlet("exec dev true").fails(125, &["has stopped", "`ringlet start dev`"]);
    guest.shell("--name dev", "true").fails(125, &["\"dev\" is in use", "`ringlet rm dev`"]);

    guest.ringlet("start dev").ok();
    guest.ringlet("rm dev").fails(1, &["is running"]);
    guest.ringlet("rm --force dev").ok();
    guest.ringlet("logs dev").fails(1, &["there is no machine \"dev\""]);

    // Neither a machine that never ran nor a temporary one stays.
    guest.boot("run --name never -d").arg("missing").fails(127, &["can't run missing"]);
    assert_eq!(guest.shell("--rm --name brief", "cat").feed(b"input").stdout, b"input");
    assert_eq!(guest.ringlet("ps --quiet").ok(), "");
    assert_eq!(host("ls -A data/machines"), ".lock\n");
}

fn files_are_copied_in_and_out(guest: &Guest) {
    let _cleanup = Cleanup;
    let data = noise(1 << 20);
    fs::write("large", &data).unwrap();
    on_host(guest, &SH.call("copy_both_ways")).values().assert(&[
        ("round_trip_is_same", "yes"),
        ("in_guest", "file\nrenamed\nsub\ntree"),
        ("warning", "ringlet: left out 1 devices, FIFOs or sockets, which can't be copied"),
        ("modes", "755 600"),
        ("wrote_through_link", "no"),
        ("outside", "untouched"),
        ("while_stopped", "late"),
    ]);
    assert!(fs::read("back/sub/large").unwrap() == data);
    guest.ringlet("cp box:/missing out").fails(1, &["\"/missing\": No such file"]);
    guest.ringlet("cp large box:/missing/").fails(1, &["\"/missing/\": No such file"]);
}

fn a_fork_goes_on_with_memory_and_disk(guest: &Guest) {
    let _cleanup = Cleanup;
    on_host(guest, &SH.call("fork_a_machine")).values().assert(&[
        ("original_log", "1\n2"),
        ("copy_log", "2\n3"),
        ("original_files", "in memory\non disk\noriginal"),
        ("copy_files", "in memory\non disk\ncopy"),
        ("drew_the_same_bytes", "no"),
        ("after_restart", "on disk\ncopy"),
        ("states", "copy running\nlater stopped"),
    ]);
}

/// The store is on XFS on a loop device. A copy of the device's file is what a crash would leave.
fn a_crash_of_the_host_loses_no_saved_file(guest: &Guest) {
    let _cleanup = Cleanup;
    let modules = host_kernel_tree().display().to_string();
    let script = SH.call(&format!("crash_the_host '{modules}'"));
    let values = on_host(guest, &script).values();
    values.assert(&[
        ("states", "copy stopped\nrunning stopped\nstopped exited (0)"),
        ("stopped_file", "written"),
        ("running_file", "flushed"),
        ("copy_file", "flushed"),
        ("is_clean", "yes"),
    ]);
    assert!(values.number("fork_mib") < 20, "the fork doesn't share the disk's 40 MiB");
}

fn a_machine_is_reached_on_an_emulated_host(guest: &Guest) {
    let _cleanup = Cleanup;
    fs::write("large", noise(1 << 20)).unwrap();
    on_host(guest, &SH.call("use_from_outside")).env("RINGLET_KVM", "never").values().assert(&[
        ("name", "far"),
        ("stream_is_same", "yes"),
        ("state", "far exited (143)"),
        ("copy_is_same", "yes"),
    ]);
}

fn the_library_runs_a_machine_of_an_image(guest: &Guest) {
    let config = r#"{"Cmd": ["sh", "/main"], "StopSignal": "SIGUSR1", "Env": ["A=image"]}"#;
    host(&SH.call(&format!("make_layer; {TESTS}/make-image app '{config}' layer.tar")));
    let images = ringlet::image::Store::for_user().unwrap();
    let image = images.pull(&"oci:app".parse().unwrap(), drop).unwrap();
    let command = ringlet::Command::from_image(image.defaults(), [""; 0]).unwrap();
    let store = Store::for_user().unwrap();
    let claim = store.create("app", &Spec::new(guest.builder(), command).image(&image)).unwrap();
    images.prune(true).unwrap();
    let monitor = claim.prepare().unwrap().start().unwrap();

    let machine = store.open("app").unwrap();
    assert_eq!(machine.logs(true).next().unwrap().unwrap().data, b"ready\n");
    let output = machine.output(machine.command("sh").unwrap().args(["-c", "echo $A"])).unwrap();
    assert_eq!(text(&output.stdout), "image\n");
    std::thread::scope(|scope| {
        scope.spawn(|| machine.stop(10 * DEFAULT_GRACE).unwrap());
        assert_eq!(monitor.wait().unwrap().code(), Some(5));
    });
    assert!(matches!(machine.info().unwrap().state, State::Exited(_)));
    let mode = machine.path().metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0, "the record may have secrets");
}

fn format_1_still_starts(guest: &Guest) {
    let _cleanup = Cleanup;
    host(&format!(
        "mkdir data; tar -C data --no-same-owner -xf {TESTS}/fixtures/machine-store-1.tar.xz"
    ));
    // The machine has an overlay on /mnt, whose one change was applied.
    host("mount -t tmpfs none /mnt; echo host > /mnt/file");
    assert_eq!(guest.ringlet("diff fixture").ok(), "");
    assert_eq!(guest.ringlet("logs fixture").ok(), "run 1 as 7 in /work with value\n");
    // The record has no kernel, and so this is Ringlet's.
    assert_eq!(guest.ringlet("start --attach fixture").ok(), "run 2 as 7 in /work with value\n");
}
