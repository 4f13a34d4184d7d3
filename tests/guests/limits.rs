//! A host that runs out of room, descriptors or memory.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    isolated;
    Once: a_full_disk_fails_new_writes_and_keeps_old_ones,
    Once: too_few_descriptors_are_named_at_any_stage,
}

fn a_full_disk_fails_new_writes_and_keeps_old_ones(guest: &Guest) {
    host(
        "mkdir small; mount -t tmpfs -o size=2M none small; mkdir small/share; truncate -s 8M small/disk",
    );
    let flags = "--disk path=small/disk --fs tag=share,path=small/share";
    let mut vm = Session::start(vm(guest, flags, "", OBEY));
    vm.expect("ready\n");
    let sum = vm.run(
        "mount -t virtiofs share /mnt; head -c 524288 /dev/urandom > data; md5sum < data; \
         for to in /dev/vda /mnt/kept; do dd if=data of=$to bs=64k conv=fsync 2> /dev/null; done",
    );
    let fill =
        |to: &str| format!("! dd if=/dev/urandom of={to} bs=64k seek=8 count=64 conv=fsync 2>&1");
    assert!(vm.run(&fill("/mnt/more")).contains("No space left on device"));
    assert!(vm.run(&fill("/dev/vda oflag=direct")).contains("Input/output error"));
    for file in ["disk", "share/kept"] {
        assert_eq!(host(&format!("head -c 524288 small/{file} | md5sum")), sum);
    }
    vm.run(
        "rm /mnt/more; dd if=data of=/dev/vda bs=64k seek=8 oflag=direct conv=fsync 2> /dev/null",
    );
    vm.say("poweroff -f\n");
    let log = vm.finish_with_log();
    assert!(log.contains("small/disk") && log.contains("No space left on device"), "{log}");
}

fn limited(limit: &str, command: Command) -> Command {
    let mut prlimit = piped("prlimit");
    prlimit.arg(limit).arg(command.get_program()).args(command.get_args());
    prlimit
}

fn too_few_descriptors_are_named_at_any_stage(guest: &Guest) {
    host("mkdir shared; cd shared; touch $(seq 300)");
    let run = |limit, script| {
        limited(&format!("--nofile={limit}"), guest.shell("--share shared:/s", script)).feed(b"")
    };
    let mut limits = (8..300).step_by(7);
    let enough = limits.find(|&limit| {
        let output = run(limit, "true");
        let log = text(&output.stderr);
        assert!(
            output.status.success() || log.contains("`ulimit -n`"),
            "{limit}: {}: {log}",
            output.status
        );
        output.status.success()
    });

    // The guest's open files are the host's too.
    let script =
        "echo kept > /s/kept; bash -c 'for it in $(seq 300); do exec {fd}< /s/$it || break; done'
        cat /s/kept";
    let output = run(enough.unwrap() + 40, script);
    let log = text(&output.stderr);
    assert!(log.contains("Too many open files") && log.contains("`ulimit -n`"), "{log}");
    assert_eq!(
        (text(&output.stdout), &*fs::read_to_string("shared/kept").unwrap()),
        ("kept\n", "kept\n")
    );
}

/// This changes its host.
pub mod memory {
    use super::*;

    crate::scenarios! {
        EmulatedOnce: a_limit_is_named_and_what_was_flushed_stays,
    }

    fn a_limit_is_named_and_what_was_flushed_stays(guest: &Guest) {
        limited("--as=400000000", guest.shell("", "true")).fails(125, &["512 MiB", "`ulimit -v`"]);

        host(
            "truncate -s 1M disk; mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir -p small/inner
            echo +memory > cgroup.subtree_control; echo 160M > small/memory.max",
        );
        let script =
            "echo flushed | dd of=/dev/vda conv=fsync 2> /dev/null; mount -t tmpfs none /mnt
            head -c 200000000 /dev/zero > /mnt/file";
        let (command, mut inside) = (vm(guest, "--disk path=disk", "", script), piped("sh"));
        inside.args([
            "-c",
            r#"echo $$ > /sys/fs/cgroup/small/inner/cgroup.procs; exec "$@""#,
            "sh",
        ]);
        let output = inside.arg(command.get_program()).args(command.get_args()).feed(b"");
        let log = text(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{log}");
        assert!(
            log.contains("512 MiB") && log.contains("small/memory.max allows 160 MiB"),
            "{log}"
        );
        assert!(fs::read("disk").unwrap().starts_with(b"flushed\n"));
    }
}
