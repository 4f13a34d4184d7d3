//! A host that runs out of room, descriptors, threads or memory.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use ringlet::{Console, Disk, Error, Share};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::library::shell;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    a_full_disk_fails_new_writes_and_keeps_old_ones {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    too_few_descriptors_are_named_at_any_stage {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_guest_that_runs_out_of_memory_says_so {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_limit_on_file_sizes_fails_writes_and_spares_the_process {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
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

fn a_guest_that_runs_out_of_memory_says_so(guest: &Guest) {
    let mut run = guest.shell("--memory 96M", "exec tail /dev/zero");
    run.fails(137, &["ran out of memory", "more than 96 MiB with --memory"]);
}

/// Through the library, since that can't count on a handler for SIGXFSZ.
fn a_limit_on_file_sizes_fails_writes_and_spares_the_process(guest: &Guest) {
    host("mkdir shared; truncate -s 40M disk log output");
    let limit = Some(20 << 20);
    setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
    let refusal = guest.builder().shared_memory(true).prepare().err().unwrap().to_string();
    assert!(refusal.contains("`ulimit -f`"), "{refusal}");

    let log = File::options().append(true).open("log").unwrap();
    let builder = guest.builder().disk(Disk::new("disk")).share(Share::new("shared", "/s"));
    let vm = builder.serial(Console::File("log".into())).start().unwrap();
    log.set_len(20 << 20).unwrap();
    let write = |to: &str| format!("echo x | dd of={to} bs=1M seek=30 conv=fsync 2>&1 || true");
    assert!(sh(&vm, &write("/s/file")).contains("File too large"));
    assert!(sh(&vm, &write("/dev/vda")).contains("Input/output error"));
    sh(&vm, "echo '<2>a line for the serial port' > /dev/kmsg");

    let output = File::options().append(true).open("output").unwrap();
    let failures = [shell("echo x").stdout(output).status(&vm).map(drop), vm.snapshot("saved")];
    for failure in failures {
        let (Err(Error::System { source, .. }) | Err(Error::Save { source, .. })) = failure else {
            panic!("{failure:?}");
        };
        assert_eq!(source.kind(), ErrorKind::FileTooLarge);
    }
    assert_eq!(sh(&vm, "echo kept > /s/kept; cat /s/kept"), "kept\n");
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(status.contains("SigBlk:\t0000000000000000"), "{status}");
}

/// This changes its host.
pub mod memory {
    use super::*;

    crate::scenarios! {
        a_limit_is_named_and_what_was_flushed_stays {
            kernels: [Ringlet], rings: [Packed], host: Private,
        }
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
        check_every_limit_on_threads(guest);
    }

    fn check_every_limit_on_threads(guest: &Guest) {
        host("cd /sys/fs/cgroup; mkdir few; echo +pids > cgroup.subtree_control");
        let program = in_memory(guest.program.to_str().unwrap());
        let run = |limit: u32, line: &str| {
            fs::write("/sys/fs/cgroup/few/pids.max", limit.to_string()).unwrap();
            let mut inside = piped("sh");
            inside.args(["-c", r#"echo $$ > /sys/fs/cgroup/few/cgroup.procs; exec "$@""#, "sh"]);
            inside.arg(&program).args(line.split(' ')).env("RINGLET_CACHE_DIR", "cache").feed(b"")
        };
        let warm = format!("run --warm --memory 128M --kernel {} true", guest.kernel.display());
        assert!(run(99, &warm).status.success());
        let mut logs = String::new();
        let enough = (1..40).step_by(if guest.long { 1 } else { 3 }).find(|&limit| {
            let output = run(limit, &warm);
            let log = text(&output.stderr);
            let is_explained = output.status.code() == Some(125) && log.contains("pids.max");
            assert!(output.status.success() || is_explained, "{limit}: {}: {log}", output.status);
            logs += log;
            output.status.success()
        });
        assert!(enough.is_some() && !logs.contains("panicked"), "{logs}");
        let server = run(2, "vm --api-socket api");
        assert!(text(&server.stderr).contains("pids.max") && server.status.code() == Some(1));

        // KVM starts a thread of its own when the guest first runs.
        let vm = guest.builder().own_init(None).prepare().unwrap().start_paused().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        fs::write("/sys/fs/cgroup/few/cgroup.procs", "0").unwrap();
        let failure = format!("{:#}", anyhow::Error::from(vm.resume().and(vm.wait()).unwrap_err()));
        assert!(failure.starts_with("can't start KVM's own thread: KVM_RUN failed"), "{failure}");
        fs::write("/sys/fs/cgroup/few/pids.max", "1").unwrap();
        let failure = runtime.block_on(guest.builder().start_async()).err().unwrap();
        assert_eq!(failure.to_string(), "can't start a thread");
    }
}
