//! A host that runs out of disk space, file descriptors, threads or memory.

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
    too_few_fds_are_named_at_any_stage {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
        quick: [], rest: Exotic, seconds: 12,
    }
    a_guest_that_runs_out_of_memory_says_so {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_limit_on_file_sizes_fails_writes_and_spares_the_process {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    cgroup_limits_are_named_and_what_was_flushed_stays {
        kernels: [Ringlet], rings: [Packed], host: Private,
        quick: [], rest: Exotic, long: Long, seconds: 25,
    }
    a_device_is_not_added_at_the_limit_on_threads {
        kernels: [Ringlet], rings: [Packed], host: Private,
        quick: [], rest: Exotic, seconds: 12,
    }
}

const SH: Script = Script::new(include_str!("limits.sh"));

fn a_full_disk_fails_new_writes_and_keeps_old_ones(guest: &Guest) {
    host(&SH.call("make_small_file_system"));
    let flags = "--disk path=small/disk --fs tag=share,path=small/share";
    let mut vm = Session::start(vm(guest, flags, "", &SH.call("fill_host_file_system")));
    let values = Values::parse(&vm.expect("\nfull\n"));
    assert!(values["share_error"].contains("No space left on device"), "{values:?}");
    assert!(values["disk_error"].contains("Input/output error"), "{values:?}");
    for file in ["disk", "share/kept"] {
        let checksum = host(&format!("head -c 524288 small/{file} | md5sum"));
        values.assert(&[("checksum", checksum.trim_end())]);
    }
    vm.say("\n");
    let log = vm.finish_with_log();
    assert!(log.contains("small/disk") && log.contains("No space left on device"), "{log}");
}

fn limited(limit: &str, command: Command) -> Command {
    wrapped(&["prlimit", limit], &command)
}

fn in_cgroup(cgroup: &str, command: &Command) -> Command {
    wrapped(
        &["sh", "-c", r#"echo $$ > /sys/fs/cgroup/$0/cgroup.procs; exec "$@""#, cgroup],
        command,
    )
}

fn too_few_fds_are_named_at_any_stage(guest: &Guest) {
    host("mkdir shared; cd shared; touch $(seq 300)");
    let run = |limit, script: &str| {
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

    // Each file that the guest has open takes an fd on the host.
    let output = run(enough.unwrap() + 40, &SH.call("open_many_files"));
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

/// This uses the library, which unlike the programs can't install a handler for SIGXFSZ.
fn a_limit_on_file_sizes_fails_writes_and_spares_the_process(guest: &Guest) {
    host("mkdir shared; truncate -s 40M disk log output");
    let limit = Some(20 << 20);
    setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
    let refusal = guest.builder().disk_size(1 << 30).prepare().err().unwrap().to_string();
    assert!(refusal.contains("the disk size to 0"), "{refusal}");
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

fn cgroup_limits_are_named_and_what_was_flushed_stays(guest: &Guest) {
    limited("--as=400000000", guest.shell("", "true")).fails(125, &["512 MiB", "`ulimit -v`"]);

    host(&SH.call("truncate -s 1M disk; make_cgroups"));
    let command = vm(guest, "--disk path=disk", "", &SH.call("flush_and_use_memory"));
    let output = in_cgroup("small/inner", &command).feed(b"");
    let log = text(&output.stderr);
    assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{log}");
    assert!(log.contains("512 MiB") && log.contains("small/memory.max allows 160 MiB"), "{log}");
    assert!(fs::read("disk").unwrap().starts_with(b"flushed\n"));
    check_every_limit_on_threads(guest);
}

fn a_device_is_not_added_at_the_limit_on_threads(guest: &Guest) {
    host(&SH.call("echo contents > disk; truncate -s 1M disk; make_cgroups"));
    let vm = guest.builder().hotplug(true).start().unwrap();
    fs::write("/sys/fs/cgroup/few/cgroup.procs", "0").unwrap();
    fs::write("/sys/fs/cgroup/few/pids.max", "1").unwrap();
    let refusal = anyhow::Error::from(vm.add_device(Disk::new("disk")).unwrap_err());
    let refusal = format!("{refusal:#}");
    assert!(refusal.starts_with("can't start the device's threads"), "{refusal}");

    fs::write("/sys/fs/cgroup/few/pids.max", "max").unwrap();
    vm.add_device(Disk::new("disk")).unwrap();
    assert_eq!(sh(&vm, &SH.call("await -b /dev/vda; head -n 1 /dev/vda")), "contents\n");
}

fn check_every_limit_on_threads(guest: &Guest) {
    let run = |limit: u32, line: &str| {
        fs::write("/sys/fs/cgroup/few/pids.max", limit.to_string()).unwrap();
        in_cgroup("few", &guest.ringlet(line)).env("RINGLET_CACHE_DIR", "cache").feed(b"")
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
