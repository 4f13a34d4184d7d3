//! Hosts that differ from the usual one: in their CPUs, kernels, distributions and users' rights.

pub mod distributions;
pub mod intel;

use std::fs;
use std::path::Path;

use ringlet::{Disk, VmBuilder};
use ringlet_test_driver::daemon::Daemon;
use rustix::process::{Signal, Uid};

use crate::support::*;

crate::scenarios! {
    the_self_test_passes_and_names_what_fails {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 15,
    }
    the_self_test_finds_an_emulated_host_by_itself {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Exotic, seconds: 30,
    }
    linux_6_1_is_a_host_and_a_guest {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Hosts, seconds: 80,
    }
    workers_poll_beside_a_pinned_vcpu { kernels: [Ringlet], rings: [Packed], host: Parallel }
    a_process_that_has_dropped_root_saves_its_vm { kernels: [Ringlet], rings: [Packed], host: Emulated }
    the_file_daemon_needs_no_user_namespace { kernels: [Ringlet], rings: [Packed], host: Emulated }
}

const SH: Script = Script::new(include_str!("mod.sh"));
/// Where `tests/fetch-old-kernel` unpacks Linux 6.1.
const OLD_KERNEL: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/linux-6.1/boot/vmlinuz");

/// Checks the report of `ringlet doctor --self-test`: every device has worked twice.
#[track_caller]
fn check_self_test(report: &str) {
    assert!(report.contains("\nThe self-test passed.\n"), "{report}");
    for subject in [
        "vsock",
        "vCPUs",
        "Share",
        "Disk",
        "pmem",
        "Network",
        "Entropy",
        "Balloon",
        "Console",
        "Serial port",
    ] {
        assert_eq!(report.matches(&format!("  {subject:<18} yes")).count(), 2, "{report}");
    }
}

/// The text after `subject` in the report.
fn line_of<'a>(report: &'a str, subject: &str) -> &'a str {
    report.lines().find_map(|line| line.strip_prefix(&format!("{subject:<20} "))).expect(subject)
}

fn the_self_test_passes_and_names_what_fails(guest: &Guest) {
    let self_test = |kernel: &Path| {
        guest.ringlet("doctor --self-test --kernel").arg(kernel).env("TMPDIR", ".").feed(b"")
    };
    let output = self_test(&guest.kernel);
    let report = text(&output.stdout);
    check_self_test(report);
    assert_eq!((text(&output.stderr), output.status.code()), ("", Some(0)));
    assert_eq!(line_of(report, "Host kernel"), host("uname -r").trim());
    assert_eq!(host("ls -A"), "", "nothing is left behind");

    let output = self_test("/bin/busybox".as_ref());
    let boot = line_of(text(&output.stdout), "Boot");
    assert!(boot.starts_with("no ") && boot.contains(NOT_A_KERNEL), "{boot}");
    assert_eq!(output.status.code(), Some(1));

    let output = guest.ringlet("doctor --kernel /bin/busybox").feed(b"");
    assert!(line_of(text(&output.stdout), "Guest kernel").starts_with("no "));
    assert_eq!(output.status.code(), Some(1));
}

fn the_self_test_finds_an_emulated_host_by_itself(guest: &Guest) {
    let report = guest.ringlet("doctor --self-test").env("RINGLET_KVM", "never").ok();
    assert!(line_of(&report, "KVM").contains("emulated"), "{report}");
    check_self_test(&report);
}

fn linux_6_1_is_a_host_and_a_guest(guest: &Guest) {
    for (kernel, release) in [(&*guest.kernel, "6.12."), (OLD_KERNEL.as_ref(), "6.1.")] {
        let mut emulate = guest.ringlet("emulate --kernel");
        emulate.arg(OLD_KERNEL).arg(&guest.program).args(["doctor", "--self-test", "--kernel"]);
        let report = emulate.arg(kernel).env("TMPDIR", "/dev/shm").ok();
        check_self_test(&report);
        assert!(line_of(&report, "Host kernel").starts_with("6.1."), "{report}");
        assert!(line_of(&report, "Guest kernel").starts_with(release), "{report}");
    }
}

/// The CPUs that each thread with this name may use.
fn affinities_of(name: &str) -> Vec<String> {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let statuses = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("status")));
    let named = statuses.filter(|status| status.starts_with(&format!("Name:\t{name}\n")));
    let cpus = |status: String| {
        status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:\t"))
            .unwrap()
            .to_owned()
    };
    named.map(cpus).collect()
}

/// Without the sandbox, nothing else would keep a vCPU's thread from starting the workers.
fn workers_poll_beside_a_pinned_vcpu(guest: &Guest) {
    let data = noise(2 << 20);
    fs::write("disk", [&data[..], &vec![0; data.len()]].concat()).unwrap();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let vm = guest.builder().pin(0, [cpu]).sandbox(false).disk(Disk::new("disk")).start().unwrap();
    sh(
        &vm,
        "dd if=/dev/vda of=/dev/vda bs=4k count=512 seek=512 iflag=direct oflag=direct status=none",
    );

    assert!(fs::read("disk").unwrap() == data.repeat(2));
    assert_eq!(affinities_of("vcpu0"), [cpu.to_string()]);
    // The second disk is the scratch disk.
    assert_eq!(
        affinities_of("virtio-blk"),
        [affinities_of("ringlet-vm"), affinities_of("ringlet-vm")].concat()
    );
    assert!(!ringlet_devices::DEFAULT_POLL.is_zero(), "the workers don't poll");
}

fn a_process_that_has_dropped_root_saves_its_vm(guest: &Guest) {
    let kernel = in_memory(guest.kernel.to_str().unwrap());
    host("chmod 666 /dev/kvm; chmod 777 .");
    rustix::thread::set_thread_uid(Uid::from_raw(1000)).unwrap();
    assert!(fs::File::open("/proc/self/pagemap").is_err());

    let vm = guest.builder().kernel(kernel).memory(96 << 20).start().unwrap();
    sh(&vm, "echo kept > /tmp/note");
    vm.snapshot("saved").unwrap();
    let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    assert_eq!(sh(&clone, "cat /tmp/note"), "kept\n");
}

/// Ubuntu 24.04 grants the namespace, and then refuses what needs a capability in it. Others refuse the
/// namespace itself.
fn the_file_daemon_needs_no_user_namespace(guest: &Guest) {
    let daemon = in_memory(FS_DAEMON);
    host("mkdir shared; echo served > shared/file; chown -R 1000 .");
    let restricted = |refused: &str, flags: &str| {
        let mut command = piped("strace");
        command.args(
            format!("-D -f -qq -o /dev/null -e {refused} -e inject={refused}:error=EPERM")
                .split(' '),
        );
        command.args("setpriv --reuid=1000 --regid=1000 --clear-groups".split(' ')).arg(&daemon);
        command
            .args(format!("--socket-path socket --shared-dir shared {flags}").split_whitespace());
        command
    };
    for refused in ["unshare", "mount"] {
        restricted(refused, "--sandbox namespace").fails(1, &["can't enter the sandbox"]);
        let _ = fs::remove_file("socket");
    }
    let mut daemon = Daemon::start(restricted("mount", ""), "socket");
    read_until(daemon.child.stderr.as_mut().unwrap(), "only seccomp and Landlock");
    let vm = guest.builder().share(ringlet::Share::vhost_user("socket", "files")).start().unwrap();
    assert_eq!(sh(&vm, &SH.call("read_share")), "served\n");
    drop(vm);
    daemon.stop(Signal::TERM);
}
