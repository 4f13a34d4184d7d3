//! Emulated hosts, which these scenarios ask for even where KVM works.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;
use crate::{run, terminal};

crate::scenarios! {
    streams_status_directory_and_files_pass_through {
        kernels: [Ringlet], rings: [Packed], host: Native,
    }
    run_emulates_by_itself_and_says_so_once { kernels: [Ringlet], rings: [Packed], host: Native }
    a_share_acts_as_on_a_host_with_kvm { kernels: [Ringlet], rings: [Packed], host: Native }
    signals_pass_through_both_layers { kernels: [Ringlet], rings: [Packed], host: Native }
    a_terminal_passes_through_both_layers { kernels: [Ringlet], rings: [Packed], host: Native }
    the_emulator_dies_with_ringlet { kernels: [Ringlet], rings: [Packed], host: Native }
    a_silent_host_gets_interrupts_that_leave_no_trace {
        kernels: [Ringlet], rings: [Packed], host: Native,
    }
    reserved_huge_pages_back_a_guest { kernels: [Ringlet], rings: [Packed], host: Native }
    nothing_is_emulated_where_kvm_works { kernels: [Ringlet], rings: [Packed], host: Any }
}

/// The same command on a host without KVM.
pub fn without_kvm(command: &Command) -> Command {
    let mut wrapped = piped("env");
    wrapped.arg("RINGLET_KVM=never").arg(command.get_program()).args(command.get_args());
    wrapped
}

fn streams_status_directory_and_files_pass_through(guest: &Guest) {
    fs::write("given", "from outside\n").unwrap();
    let script = r#"tee made; cat given >&2; echo "$PASSED" >&2; test -c /dev/kvm && grep -qw svm /proc/cpuinfo && exit 7"#;
    let input = noise(2 << 20);
    let mut emulate = without_kvm(guest.ringlet("emulate -- sh -c").arg(script));
    let output = emulate.env("PASSED", "a b").feed(&input);
    assert_eq!((text(&output.stderr), output.status.code()), ("from outside\na b\n", Some(7)));
    assert!(output.stdout == input && fs::read("made").unwrap() == input);
    without_kvm(&guest.ringlet("emulate missing-program")).fails(127, &["missing-program"]);
}

/// The cache has no kernel of Ringlet's, as on a first run.
fn run_emulates_by_itself_and_says_so_once(guest: &Guest) {
    host("mkdir cache shared");
    let distribution = ringlet::kernel::distribution().unwrap();
    symlink(distribution.ancestors().nth(2).unwrap(), "cache/distribution").unwrap();
    let script = "uname -r > /s/release; cat /s/release; cat";
    let mut run = without_kvm(guest.ringlet("run --share shared:/s -- sh -c").arg(script));
    let output = run.env("RINGLET_CACHE_DIR", "cache").feed(b"input");

    let stderr = text(&output.stderr);
    assert!(
        stderr.starts_with("ringlet: using an emulated host") && stderr.lines().count() == 1,
        "{stderr}"
    );
    let release = fs::read_to_string("shared/release").unwrap();
    assert!(distribution.ends_with(format!("vmlinuz-{}", release.trim())));
    assert_eq!((text(&output.stdout), output.status.code()), (&*(release + "input"), Some(0)));
}

fn a_share_acts_as_on_a_host_with_kvm(guest: &Guest) {
    host("mkdir shared; touch shared/lock");
    let lock = fs::File::open("shared/lock").unwrap();
    lock.lock().unwrap();
    let script = r#"echo one > a; ln a b; rm a; cat b; mkfifo pipe; echo two > pipe & cat pipe
        perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new(Local => "socket", Listen => 1) or die;
            IO::Socket::UNIX->new(Peer => "socket") or die; print "connected\n"'
        flock -n lock echo ran || echo refused; chmod 4755 b; stat -c %a b
        exec 3< b; flock 3; echo ready; read -r _; cat b"#;
    let mut run = without_kvm(&guest.shell("--share shared:/s -w /s", script)).spawn().unwrap();
    let output = read_until(run.stdout.as_mut().unwrap(), "ready\n");
    assert_eq!(output, "one\ntwo\nconnected\nrefused\n4755\nready\n");
    assert!(fs::File::open("shared/b").unwrap().try_lock().is_err());
    assert_eq!(host("cd shared; echo changed > b; stat -c %a b; stat -c %F pipe"), "755\nfifo\n");
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert_eq!(text(&run.wait_with_output().unwrap().stdout), "changed\n");
}

fn signals_pass_through_both_layers(guest: &Guest) {
    run::check_signals(without_kvm(&guest.shell("", run::AWAIT_SIGNALS)));
}

fn a_terminal_passes_through_both_layers(guest: &Guest) {
    terminal::check_conversation(&without_kvm(&guest.shell("", terminal::CONVERSATION)));
}

fn the_emulator_dies_with_ringlet(guest: &Guest) {
    let mut emulate = without_kvm(guest.ringlet("emulate -- sh -c").arg("echo ready; sleep 1000"));
    let mut child = emulate.spawn().unwrap();
    read_until(child.stdout.as_mut().unwrap(), "ready\n");
    let qemu = host(&format!("cat /proc/{}/task/*/children", child.id()));
    let qemu = rustix::process::Pid::from_raw(qemu.trim().parse().unwrap()).unwrap();
    let qemu = rustix::process::pidfd_open(qemu, rustix::process::PidfdFlags::empty()).unwrap();
    signal(&child, Signal::KILL);
    child.wait().unwrap();
    let mut ended = [rustix::event::PollFd::new(&qemu, rustix::event::PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut ended, None), Ok(1));
    assert_eq!(child.stdout.unwrap().read(&mut [0]).unwrap(), 0);
}

/// They bring on a timer's interrupt that QEMU has overlooked.
fn a_silent_host_gets_interrupts_that_leave_no_trace(guest: &Guest) {
    let script = r"count() { sed -n 's/^0:.* \(tx:[0-9]*\) rx:\([0-9]*\).*/\1 \2/p' /proc/tty/driver/serial; }
        set -- $(count); sent=$1 enough=$(($2 + 3))
        for _ in $(seq 100); do sleep 0.5; set -- $(count); [ $2 -lt $enough ] || break; done
        [ $2 -ge $enough ] && echo interrupted; [ $1 = $sent ] && echo no echo";
    let report = without_kvm(guest.ringlet("emulate -- sh -c").arg(script)).ok();
    assert_eq!(report, "interrupted\nno echo\n");
}

/// The pool is the emulated host's to change, unlike this machine's.
fn reserved_huge_pages_back_a_guest(guest: &Guest) {
    let script = r#"echo 32 > /proc/sys/vm/nr_hugepages; cd /dev/shm; mkfifo console
        "$0" vm --memory size=64M,hugepages=on --cmdline 'console=hvc0 root=/dev/vda rootwait' > console &
        grep -q 'Waiting for root device' console; grep HugePages_Free /proc/meminfo"#;
    let report =
        without_kvm(guest.ringlet("emulate -- sh -ec").arg(script).arg(&guest.program)).ok();
    let free: u32 = report.split_whitespace().last().unwrap().parse().unwrap();
    assert!(free < 32, "{report}");
}

fn nothing_is_emulated_where_kvm_works(guest: &Guest) {
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_eq!(guest.ringlet(&format!("emulate {boot_id}")).ok(), host(boot_id));
    guest.ringlet("emulate missing-program").fails(127, &["missing-program"]);
    assert!(guest.ringlet("doctor").ok().ends_with("Guests run on KVM.\n"));
}
