//! `ringlet run`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::support::*;

crate::scenarios! {
    arguments_environment_and_streams_are_exact {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 8,
    }
    shares_are_passed_through {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 10,
    }
    the_default_root_is_public_and_thrown_away {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    an_image_is_a_root_and_stays_unchanged {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    signals_reach_the_command {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        quick: [(Ringlet, Split)],
    }
    a_panic_shows_the_kernel_log {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    memory_past_4_gib_and_an_odd_number_of_cpus {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    the_least_memory { kernels: [Ringlet], rings: [Packed], host: Any }
    the_most_cpus {
        kernels: [Ringlet], rings: [Packed], host: Any, quick: [], rest: Exotic, seconds: 20,
    }
    the_most_shares { kernels: [Ringlet], rings: [Packed], host: Any }
    a_directory_is_a_root_and_other_images_too {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10,
    }
    failures_to_start_have_the_statuses_of_container_runtimes {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10,
    }
    closed_and_full_outputs { kernels: [Ringlet], rings: [Packed], host: Any }
    kernels_are_told_apart_by_content {
        kernels: [Ringlet], rings: [Packed], host: Any, arm: No,
    }
}

const SH: Script = Script::new(include_str!("run.sh"));

fn arguments_environment_and_streams_are_exact(guest: &Guest) {
    let odd = OsStr::from_bytes(b"a 'b\" $c\n\xff\\");
    let long = "x".repeat(100_000);
    let script = SH.call(r#"echo_everything "$@""#);
    let mut run = guest.boot("run --env EMPTY= --env PASSED --workdir /usr");
    run.arg("--env").arg(OsStr::from_bytes(&[b"ODD=", odd.as_bytes()].concat()));
    run.args(["--", "sh", "-c", &script, "sh", "", "--help", &long]).arg(odd);
    let input = noise(3 << 20);
    let output = run.env("PASSED", "a=b").env("KEPT", "secret").feed(&input);

    let odd = odd.as_bytes();
    let words = [b"[][--help][", long.as_bytes(), b"][", odd, b"][", odd, b"][][a=b][unset][/usr]"];
    assert!(output.stderr == input, "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout == [words.concat(), input].concat());
    assert_eq!(output.status.code(), Some(42));
}

fn shares_are_passed_through(guest: &Guest) {
    host(&SH.call("prepare_shares"));
    let big = noise(2_500_000);
    fs::write("a:b/big", &big).unwrap();
    let flags = "--share frozen:/job/frozen:ro --share a:b:/job --workdir /job";
    guest.shell(flags, &SH.call("use_shares")).values().assert(&[
        ("unlinked_file", "open"),
        ("entries", "300"),
        ("link_leads_out", "no"),
        ("wrote_read_only", "no"),
        ("read_only_file", "cold"),
    ]);

    assert!(fs::read("a:b/moved/e/copy").unwrap() == big);
    let log = fs::metadata("a:b/log").unwrap();
    assert_eq!(log.mode(), 0o100751);
    assert_eq!(log.mtime(), 86400);
    assert_eq!(fs::metadata("a:b/hard").unwrap().nlink(), 2);
    Values::parse(&host(&SH.call("inspect_shares"))).assert(&[
        ("link", "hard"),
        ("log", "one\ntwo"),
        ("left_open", "unflushed"),
        ("truncated", "byt"),
    ]);
}

fn the_default_root_is_public_and_thrown_away(guest: &Guest) {
    let values = guest.shell("", &SH.call("use_default_root")).values();
    values.assert(&[
        ("exposed", ""),
        ("in_home", ""),
        ("user", "root"),
        ("removed_file_is_in_share", "yes"),
        ("wrote_to_share", "no"),
    ]);
    guest.assert_virtio_devices(&values, &[2, 5, 19, 26]);
    host("test ! -e /usr/ringlet-test; test -e /usr/bin/env");
}

/// `device` is where the guest must find the image. Only pmem bypasses the guest's page cache.
fn use_root(guest: &Guest, root: &str, device: &str) {
    let script = SH.call(&format!("use_root {device}"));
    guest.shell(&format!("--root {root}"), &script).values().assert(&[
        ("original", "from root"),
        ("changed", "changed"),
        ("bypassed_page_cache", if device == "pmem0" { "yes" } else { "no" }),
    ]);
}

fn an_image_is_a_root_and_stays_unchanged(guest: &Guest) {
    host(&SH.call("make_root; mke2fs -q -t ext4 -b 4096 -d root image 13M > /dev/null"));
    let before = fs::read("image").unwrap();
    use_root(guest, "image", "pmem0");
    assert!(fs::read("image").unwrap() == before);
}

fn a_directory_is_a_root_and_other_images_too(guest: &Guest) {
    host(&SH.call("make_root; make_other_images"));
    for (root, device) in
        [("root", "null"), ("erofs", "pmem0"), ("squashfs", "vda"), ("ext2", "vda")]
    {
        use_root(guest, root, device);
    }
    assert_eq!(host("ls root"), "big\nbin\nname\n");
    assert_eq!(fs::read_to_string("root/name").unwrap(), "from root\n");
}

pub fn await_signals(guest: &Guest) -> std::process::Command {
    guest.shell("", &SH.call("await_signals"))
}

/// Checks that [`await_signals`] gets both of its signals, though it never reads its endless input.
pub fn check_signals(mut command: std::process::Command) {
    let mut child = command.stdin(File::open("/dev/zero").unwrap()).spawn().unwrap();
    let mut stdout = child.stdout.take().unwrap();
    for marker in ["ready\n", "handled\nagain\n"] {
        assert_eq!(read_until(&mut stdout, marker), marker);
        signal(&child, Signal::TERM);
    }
    assert_eq!(child.wait().unwrap().code(), Some(128 + 15));
}

fn signals_reach_the_command(guest: &Guest) {
    check_signals(await_signals(guest));
}

fn a_panic_shows_the_kernel_log(guest: &Guest) {
    let words =
        ["the guest's kernel panicked", "Kernel panic - not syncing: sysrq triggered crash"];
    guest.shell("", "echo c > /proc/sysrq-trigger").fails(125, &words);
}

fn memory_past_4_gib_and_an_odd_number_of_cpus(guest: &Guest) {
    fs::write("data", noise(1 << 20)).unwrap();
    let mut run = guest.shell("--cpus 3 --memory 5G --share .:/s", &SH.call("use_high_memory"));
    run.values().assert(&[
        ("cpus", "3"),
        ("cores", "3"),
        (
            "ram",
            if IS_X86 { "00100000-bfffffff\n100000000-17fffffff" } else { "40010000-17fffffff" },
        ),
    ]);
    host("cmp data copy");
}

fn the_least_memory(guest: &Guest) {
    assert_eq!(guest.shell("--memory 64M", "uname -s").ok(), "Linux\n");
}

/// Only a few vCPUs go online, since the timers of all would swamp an emulated host's one CPU.
fn the_most_cpus(guest: &Guest) {
    let vm = guest.builder().cpus(254).memory(512 << 20).command_line("maxcpus=1").start().unwrap();
    Values::parse(&sh(&vm, &SH.call("run_on_cpus 1 127 128 253"))).assert(&[
        ("present", "0-253"),
        ("ran_on_1", "1"),
        ("ran_on_127", "127"),
        ("ran_on_128", "128"),
        ("ran_on_253", "253"),
    ]);
}

fn the_most_shares(guest: &Guest) {
    let mut flags = String::new();
    for index in 1..=28 {
        fs::create_dir(index.to_string()).unwrap();
        fs::write(format!("{index}/name"), format!("{index}\n")).unwrap();
        flags += &format!(" --share {index}:/s/{index}");
    }
    assert_eq!(
        guest.shell(&(flags + " --balloon off"), "cat $(seq -f /s/%g/name 28)").ok(),
        host("seq 28")
    );
}

fn failures_to_start_have_the_statuses_of_container_runtimes(guest: &Guest) {
    let run = |words: &[&str]| {
        let mut command = guest.boot("run");
        command.args(words);
        command
    };
    run(&["no-such-program"]).fails(127, &["can't run no-such-program: No such file"]);
    run(&["/etc/passwd"]).fails(126, &["can't run /etc/passwd: Permission denied"]);
    run(&["--workdir", "/nowhere", "true"]).fails(125, &["can't enter /nowhere"]);
    run(&["--share", ".:/etc/passwd", "true"])
        .fails(125, &["can't make the directory /etc/passwd"]);
    run(&["busybox", "poweroff", "-f"]).fails(125, &["the guest powered off"]);
}

fn closed_and_full_outputs(guest: &Guest) {
    // As with `2>&1 | head`: the order holds, and the writer dies of SIGPIPE.
    let (mut reader, writer) = io::pipe().unwrap();
    let mut run = guest.shell("", "for _ in $(seq 200); do echo out; echo err >&2; done; exec yes");
    let mut child = run.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut start = vec![0; 1602];
    reader.read_exact(&mut start).unwrap();
    drop(reader);
    assert_eq!(text(&start), "out\nerr\n".repeat(200) + "y\n");
    assert_eq!(child.wait().unwrap().code(), Some(128 + 13));

    let full = File::options().write(true).open("/dev/full").unwrap();
    guest.shell("", "echo lost").stdout(full).fails(125, &["No space left on device"]);
}

/// Ringlet's kernel has a PVH note. With the note spoiled, the VMM uses the 64-bit entry point.
fn kernels_are_told_apart_by_content(guest: &Guest) {
    let mut kernel = fs::read(&guest.kernel).unwrap();
    let note = kernel.windows(8).position(|bytes| bytes == b"\x12\0\0\0Xen\0").unwrap();
    kernel[note] = 0x7f;
    fs::write("bzImage", kernel).unwrap();
    assert!(guest.ringlet("run --kernel bzImage uname -r").ok().ends_with("-ringlet\n"));
    guest.ringlet("run --kernel /bin/busybox true").fails(125, &[NOT_A_KERNEL]);
    assert!(guest.ringlet("run uname -r").ok().ends_with("-ringlet\n"), "it is the default");
}
