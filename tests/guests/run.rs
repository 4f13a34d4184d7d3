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
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    shares_are_passed_through {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    the_default_root_is_public_and_thrown_away {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    an_image_is_a_root_and_stays_unchanged {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    signals_reach_the_command {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    a_panic_shows_the_kernel_log {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    memory_past_4_gib_and_an_odd_number_of_cpus {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    the_least_memory { kernels: [Ringlet], rings: [Packed], host: Any }
    the_most_cpus { kernels: [Ringlet], rings: [Packed], host: Any }
    the_most_shares { kernels: [Ringlet], rings: [Packed], host: Any }
    a_directory_is_a_root_and_other_images_too { kernels: [Ringlet], rings: [Packed], host: Any }
    failures_to_start_have_the_statuses_of_container_runtimes {
        kernels: [Ringlet], rings: [Packed], host: Any,
    }
    closed_and_full_outputs { kernels: [Ringlet], rings: [Packed], host: Any }
    kernels_are_told_apart_by_content { kernels: [Ringlet], rings: [Packed], host: Any }
}

fn arguments_environment_and_streams_are_exact(guest: &Guest) {
    let odd = OsStr::from_bytes(b"a 'b\" $c\n\xff\\");
    let long = "x".repeat(100_000);
    let script = r#"printf '[%s]' "$@" "$ODD" "$EMPTY" "$PASSED" "${KEPT-unset}" "$PWD"
        cat > /tmp/input; cat /tmp/input; sleep 1000 & cat /tmp/input > /dev/stderr; exit 42"#;
    let mut run = guest.boot("run --env EMPTY= --env PASSED --workdir /usr");
    run.arg("--env").arg(OsStr::from_bytes(&[b"ODD=", odd.as_bytes()].concat()));
    run.args(["--", "sh", "-c", script, "sh", "", "--help", &long]).arg(odd);
    let input = noise(3 << 20);
    let output = run.env("PASSED", "a=b").env("KEPT", "secret").feed(&input);

    let odd = odd.as_bytes();
    let words = [b"[][--help][", long.as_bytes(), b"][", odd, b"][", odd, b"][][a=b][unset][/usr]"];
    assert!(output.stderr == input, "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout == [words.concat(), input].concat());
    assert_eq!(output.status.code(), Some(42));
}

fn shares_are_passed_through(guest: &Guest) {
    host(
        "mkdir a:b frozen; echo cold > frozen/file; echo private > outside; ln -s \"$PWD/outside\" a:b/out",
    );
    let big = noise(2_500_000);
    fs::write("a:b/big", &big).unwrap();
    let script = r#"
        mkdir -p d/e; cp big d/e/copy; mv d moved; ln moved/e/copy hard; ln -s hard soft; cmp soft big
        echo one > log; echo two >> log; chmod 4751 log; touch -d @86400 log
        printf 'bytes' > "$(printf 'n\377me')"; truncate -s 3 n*me; mkfifo fifo
        exec 3<> gone; echo open >&3; rm gone; cat /dev/fd/3
        mkdir many; cd many; seq 300 | xargs touch; ls | wc -l; cd ..; rm -r many
        cat out 2>/dev/null || echo confined
        mount -o remount,rw frozen; (echo warm > frozen/file) 2>/dev/null || cat frozen/file
        (echo unflushed; touch started; exec sleep 1000) > left-open &
        until [ -e started ]; do sleep 0.1; done"#;
    let flags = "--share frozen:/job/frozen:ro --share a:b:/job --workdir /job";
    assert_eq!(guest.shell(flags, script).ok(), "open\n300\nconfined\ncold\n");

    assert!(fs::read("a:b/moved/e/copy").unwrap() == big);
    let log = fs::metadata("a:b/log").unwrap();
    assert_eq!(
        (log.mode(), log.mtime(), fs::metadata("a:b/hard").unwrap().nlink()),
        (0o100751, 86400, 2)
    );
    let rest = host("cd a:b; test -p fifo; test ! -e many; readlink soft; cat log left-open n*me");
    assert_eq!(rest, "hard\none\ntwo\nunflushed\nbyt");
}

fn the_default_root_is_public_and_thrown_away(guest: &Guest) {
    let script = format!(
        r#"echo mine > /usr/ringlet-test; rm /usr/bin/env; mkdir /raw; mount -t virtiofs ringlet.root /raw
        for it in home root tmp var etc/shadow etc/passwd etc/ssh etc/ssl/private; do test ! -e /raw/$it; done
        test -z "$(ls -A /root)"; test "$(whoami)" = root; test -e /raw/usr/bin/env
        mount -o remount,rw /raw; if touch /raw/usr/ringlet-test 2>/dev/null; then exit 1; fi
        awk 'BEGIN {{ exit 0 }}'; {REPORT_RINGS}"#
    );
    guest.assert_rings(&guest.shell("", &script).ok(), &[4, 5, 19, 26]);
    host("test ! -e /usr/ringlet-test; test -e /usr/bin/env");
}

fn make_root() {
    host(
        "mkdir -p root/bin; cp /bin/busybox root/bin; ln -s busybox root/bin/sh; echo from root > root/name
        yes | head -c 2M > root/big",
    );
}

/// `device` is where the guest must find an image.
fn use_root(guest: &Guest, root: &str, device: &str) {
    let script = format!(
        "cat /name; echo changed > /name; cat /name; test ! -e /usr; test -e /dev/{device}
        cached() {{ awk '/^Cached/ {{ print $2 }}' /proc/meminfo; }}; before=$(cached)
        cat /big > /dev/null; test $(($(cached) - before)) -lt 1000 && echo mapped || echo cached"
    );
    let expected = if device == "pmem0" { "mapped" } else { "cached" };
    let output = guest.shell(&format!("--root {root}"), &script).ok();
    assert_eq!(output, format!("from root\nchanged\n{expected}\n"));
}

fn an_image_is_a_root_and_stays_unchanged(guest: &Guest) {
    make_root();
    host("mke2fs -q -t ext4 -b 4096 -d root image 13M >/dev/null");
    let before = fs::read("image").unwrap();
    use_root(guest, "image", "pmem0");
    assert!(fs::read("image").unwrap() == before);
}

fn a_directory_is_a_root_and_other_images_too(guest: &Guest) {
    make_root();
    host(
        "mkfs.erofs --quiet -E noinline_data erofs root; mksquashfs root squashfs -quiet -no-progress
        mke2fs -q -t ext2 -b 1024 -d root ext2 8M > /dev/null",
    );
    for (root, device) in
        [("root", "null"), ("erofs", "pmem0"), ("squashfs", "vda"), ("ext2", "vda")]
    {
        use_root(guest, root, device);
    }
    assert_eq!(host("ls root; cat root/name"), "big\nbin\nname\nfrom root\n");
}

pub const AWAIT_SIGNALS: &str =
    "trap 'echo handled; trap - TERM; echo again' TERM; echo ready; while :; do sleep 0.2; done";

/// The command handles one SIGTERM and dies of the next, all the while ignoring a flood of input.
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
    check_signals(guest.shell("", AWAIT_SIGNALS));
}

fn a_panic_shows_the_kernel_log(guest: &Guest) {
    let words =
        ["the guest's kernel panicked", "Kernel panic - not syncing: sysrq triggered crash"];
    guest.shell("", "echo c > /proc/sysrq-trigger").fails(125, &words);
}

fn memory_past_4_gib_and_an_odd_number_of_cpus(guest: &Guest) {
    fs::write("data", noise(1 << 20)).unwrap();
    // Linux takes high memory first, so this file's pages and the rings lie past the hole.
    let script = "cat /s/data > /s/copy; nproc; taskset -c 2 grep -c '^core id' /proc/cpuinfo
        grep 'System RAM' /proc/iomem | tail -n 2 | cut -d ' ' -f 1";
    let report = guest.shell("--cpus 3 --memory 5G --share .:/s", script).ok();
    assert_eq!(report, "3\n3\n00100000-bfffffff\n100000000-17fffffff\n");
    host("cmp data copy");
}

fn the_least_memory(guest: &Guest) {
    assert_eq!(guest.shell("--memory 64M", "uname -s").ok(), "Linux\n");
}

/// An emulated host has one processor, which so many timers at once would swamp.
fn the_most_cpus(guest: &Guest) {
    let vm = guest.builder().cpus(254).memory(512 << 20).command_line("maxcpus=1").start().unwrap();
    let script = "cd /sys/devices/system/cpu; cat present; for it in 1 127 128 253; do
        echo 1 > cpu$it/online; taskset -c $it cut -d ' ' -f 39 /proc/self/stat; done";
    let output = ringlet::Command::new("sh").args(["-ec", script]).output(&vm).unwrap();
    assert_eq!(text(&output.stdout), "0-253\n1\n127\n128\n253\n", "{}", text(&output.stderr));
}

fn the_most_shares(guest: &Guest) {
    host("for it in $(seq 28); do mkdir $it; echo $it > $it/name; done");
    let flags: String = (1..=28).map(|index| format!(" --share {index}:/s/{index}")).collect();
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
    let mut run =
        guest.shell("", "for it in $(seq 200); do echo out; echo err >&2; done; exec yes");
    let mut child = run.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut start = vec![0; 1602];
    reader.read_exact(&mut start).unwrap();
    drop(reader);
    assert_eq!(text(&start), "out\nerr\n".repeat(200) + "y\n");
    assert_eq!(child.wait().unwrap().code(), Some(128 + 13));

    let full = File::options().write(true).open("/dev/full").unwrap();
    guest.shell("", "echo lost").stdout(full).fails(125, &["No space left on device"]);
}

/// Ringlet's kernel has a PVH note. Without it, it takes the 64-bit entry.
fn kernels_are_told_apart_by_content(guest: &Guest) {
    let mut kernel = fs::read(&guest.kernel).unwrap();
    let note = kernel.windows(8).position(|bytes| bytes == b"\x12\0\0\0Xen\0").unwrap();
    kernel[note] = 0x7f;
    fs::write("bzImage", kernel).unwrap();
    assert!(guest.ringlet("run --kernel bzImage uname -r").ok().ends_with("-ringlet\n"));
    guest.ringlet("run --kernel /bin/busybox true").fails(125, &["not an x86-64 Linux kernel"]);
    assert!(guest.ringlet("run uname -r").ok().ends_with("-ringlet\n"), "it is the default");
}
