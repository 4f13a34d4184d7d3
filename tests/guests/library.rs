//! The `ringlet` crate.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::{fs, thread};

use ringlet::{Command, Disk, Error, Exit, Stdio, Vm};
use ringlet_test_driver::daemon::eventually;

use crate::support::*;

crate::scenarios! {
    commands_behave_like_those_of_std {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 10,
    }
    several_vms_run_at_once_and_leave_nothing_behind {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 12,
    }
    waiters_hear_how_the_vm_ended { kernels: [Ringlet], rings: [Packed], host: Any }
    the_examples_work {
        kernels: [Ringlet], rings: [Packed], host: Any,
        quick: [], rest: Exotic, seconds: 20,
    }
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn commands_behave_like_those_of_std(guest: &Guest) {
    let vm = guest.builder().start().unwrap();
    let output = shell("cat; echo out; echo err >&2; exit 3").output(&vm).unwrap();
    assert_eq!(
        (text(&output.stdout), text(&output.stderr), output.status.code()),
        ("out\n", "err\n", Some(3))
    );
    let output = Command::new("/usr/bin/env").env_clear().env("A", "b").output(&vm).unwrap();
    assert_eq!(text(&output.stdout), "A=b\n");

    // Unread output keeps neither other commands nor a kill from working.
    let mut flood = Command::new("yes").stdout(Stdio::piped()).spawn(&vm).unwrap();
    thread::scope(|scope| {
        for len in [0, 1, 400_000] {
            let mut cat = Command::new("cat");
            let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(&vm).unwrap();
            let mut stdin = cat.stdin.take().unwrap();
            scope.spawn(move || stdin.write_all(&noise(len)).unwrap());
            scope.spawn(move || assert!(cat.wait_with_output().unwrap().stdout == noise(len)));
        }
    });
    assert_eq!(flood.try_wait().unwrap(), None);
    flood.kill();
    assert_eq!(flood.wait().unwrap().signal(), Some(9));

    let output = shell("stty size >&2").terminal(10, 20).stdin(Stdio::piped()).output(&vm).unwrap();
    assert_eq!(text(&output.stdout), "10 20\r\n");
    let spawn_error = |command: &mut Command| match command.spawn(&vm).err() {
        Some(Error::Spawn { source, .. }) => source.kind(),
        other => panic!("{other:?}"),
    };
    assert_eq!(spawn_error(&mut Command::new("missing")), io::ErrorKind::NotFound);
    assert_eq!(spawn_error(Command::new("true").arg("a\0b")), io::ErrorKind::InvalidInput);
    for len in [1 << 18, 9 << 20] {
        let kind = spawn_error(Command::new("true").arg("x".repeat(len)));
        assert_eq!(kind, io::ErrorKind::ArgumentListTooLong);
    }

    // The agent survives `kill -1`, and reaps the orphans.
    assert!(shell("(true &); kill -9 -1; sleep 0.5").status(&vm).unwrap().success());
    let zombies = shell("cat /proc/[0-9]*/stat | grep -c ') Z '").output(&vm).unwrap();
    assert_eq!(text(&zombies.stdout), "0\n");
    vm.shutdown().unwrap();
}

/// What a VM could leak in this process.
#[derive(Debug, PartialEq)]
pub struct Resources {
    pub threads: usize,
    pub fds: usize,
    /// Mappings of guest RAM and of KVM's files.
    pub mappings: usize,
    pub signal_handlers: String,
}

pub fn resources() -> Resources {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let is_about_handlers = |line: &&str| line.starts_with("SigCgt") || line.starts_with("SigIgn");
    Resources {
        threads: ringlet_sys::threads::count_running().unwrap(),
        fds: fs::read_dir("/proc/self/fd").unwrap().count(),
        mappings: maps.matches(" 262144 kB").count() + maps.matches("kvm").count(),
        signal_handlers: status.lines().filter(is_about_handlers).collect(),
    }
}

fn several_vms_run_at_once_and_leave_nothing_behind(guest: &Guest) {
    // The C library installs a handler of its own with the first thread.
    thread::spawn(|| ()).join().unwrap();
    let before = resources();
    let vms: Vec<Vm> = (1..=3).map(|cpus| guest.builder().cpus(cpus).start().unwrap()).collect();
    for (cpus, vm) in (1..).zip(&vms) {
        assert_eq!(text(&Command::new("nproc").output(vm).unwrap().stdout), format!("{cpus}\n"));
        // A busy guest, and a command that nobody waits for.
        shell("while :; do :; done")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn(vm)
            .unwrap();
    }
    let during = resources();
    assert!(during.threads > before.threads && during.fds > before.fds);
    assert!(during.mappings > before.mappings);
    assert_eq!(during.signal_handlers, before.signal_handlers);
    drop(vms);
    // An abandoned command's threads end when they see its connection close.
    eventually("the threads have ended", || resources().threads <= before.threads);
    assert_eq!(resources(), before);
}

fn waiters_hear_how_the_vm_ended(guest: &Guest) {
    host("truncate -s 1M disk");
    let builder = guest.builder().disk(Disk::new("disk"));
    let vm = builder.clone().start().unwrap();
    let busy = builder.clone().prepare().err();
    assert!(
        matches!(busy, Some(Error::File { source, .. }) if source.kind() == io::ErrorKind::ResourceBusy)
    );
    let mut sleeper = Command::new("sleep").arg("1000").spawn(&vm).unwrap();
    assert_eq!(vm.try_wait().unwrap(), None);
    vm.stop();
    assert!(matches!(sleeper.wait(), Err(Error::GuestEnded { exit: Exit::Stopped, .. })));
    assert_eq!(vm.wait().unwrap(), Exit::Stopped);
    assert!(matches!(shell("true").status(&vm), Err(Error::GuestEnded { .. })));

    // The stopped VM has released the disk, though its handle is still alive. A shutdown writes out
    // the guest's page cache.
    let second = builder.start().unwrap();
    let mut writer = shell("exec > /dev/vda; echo cached; echo >&2; sleep 1000");
    let mut writer = writer.stderr(Stdio::piped()).spawn(&second).unwrap();
    read_until(writer.stderr.as_mut().unwrap(), "\n");
    second.shutdown().unwrap();
    assert!(fs::read("disk").unwrap().starts_with(b"cached\n"));
}

fn the_examples_work(_: &Guest) {
    let examples = std::path::Path::new(env!("CARGO_BIN_EXE_ringlet")).with_file_name("examples");
    let run = |name| {
        let output = std::process::Command::new(examples.join(name)).env("TMPDIR", ".").output();
        let output =
            output.expect("`cargo test` builds the examples, unless it is given one target");
        assert!(output.status.success(), "{}", text(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(run("hello").starts_with("The guest runs Linux 6.12."));
    assert_eq!(run("workers"), "LEFT\nRIGHT\n");
    assert_eq!(run("streams"), "HELLO\n");
    assert_eq!(run("watch"), "vCPU 0 set vm_swappiness to 10\nvCPU 0 set vm_swappiness to 90\n");
}
