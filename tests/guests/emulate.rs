//! Emulated hosts, which these scenarios ask for even where KVM works.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;

use crate::own_init::Session;
use crate::support::*;
use crate::{run, terminal};

crate::scenarios! {
    streams_status_directory_and_files_pass_through {
        kernels: [Ringlet], rings: [Packed], host: Native, seconds: 15,
    }
    run_emulates_by_itself_and_says_so_once {
        kernels: [Distribution], rings: [Packed], host: Native, seconds: 10,
    }
    a_share_acts_as_on_a_host_with_kvm {
        kernels: [Ringlet], rings: [Packed], host: Native, seconds: 15,
    }
    an_ordinary_user_keeps_their_ids_in_a_share {
        kernels: [Ringlet], rings: [Packed], host: Native, seconds: 12,
    }
    signals_pass_through_both_layers {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Exotic, seconds: 12,
    }
    a_terminal_passes_through_both_layers {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Exotic, seconds: 12,
    }
    the_emulator_dies_with_ringlet { kernels: [Ringlet], rings: [Packed], host: Native, seconds: 8 }
    a_silent_host_gets_interrupts_that_leave_no_trace {
        kernels: [Ringlet], rings: [Packed], host: Emulated, arm: No,
    }
    reserved_huge_pages_back_a_guest { kernels: [Ringlet], rings: [Packed], host: Emulated }
    nothing_is_emulated_where_kvm_works { kernels: [Ringlet], rings: [Packed], host: Any }
}

const SH: Script = Script::new(include_str!("emulate.sh"));

/// `command`, made to treat KVM as unusable.
pub fn without_kvm(command: &Command) -> Command {
    wrapped(&["env", "RINGLET_KVM=never"], command)
}

fn streams_status_directory_and_files_pass_through(guest: &Guest) {
    fs::write("given", "from outside\n").unwrap();
    let script = SH.call("pass_streams");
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
    let distribution = &guest.kernel;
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
    let run = guest.shell("--share shared:/s -w /s", &SH.call("use_share"));
    let mut run = Session::start(without_kvm(&run));
    run.values_until("ready").assert(&[
        ("hard_link", "one"),
        ("fifo", "two"),
        ("socket", "connected"),
        ("took_hosts_lock", "no"),
        ("mode", "4755"),
    ]);
    assert!(fs::File::open("shared/b").unwrap().try_lock().is_err());
    assert_eq!(host("echo changed > shared/b; stat -c %a shared/b"), "755\n");
    assert_eq!(host("stat -c %F shared/pipe"), "fifo\n");
    run.say("\n");
    assert_eq!(text(&run.0.wait_with_output().unwrap().stdout), "changed\n");
}

fn an_ordinary_user_keeps_their_ids_in_a_share(guest: &Guest) {
    let flags = "--log-level warn --user 1234:56 -v .:/s -w /s";
    let run = without_kvm(&guest.shell(flags, "touch new; stat -c %u:%g . new"));
    let output = wrapped(&["unshare", "--map-user=1234", "--map-group=56"], &run).ok();
    assert_eq!(output, "1234:56\n1234:56\n");
}

fn signals_pass_through_both_layers(guest: &Guest) {
    run::check_signals(without_kvm(&run::await_signals(guest)));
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

/// Ringlet types on a silent host's console, since any interrupt makes QEMU deliver a timer
/// interrupt that it has overlooked. The host must not echo those bytes.
fn a_silent_host_gets_interrupts_that_leave_no_trace(_: &Guest) {
    let values = Values::parse(&host(&SH.call("watch_silent_console")));
    assert!(values.number("received") >= 3, "{values:?}");
    values.assert(&[("sent", "0")]);
}

/// A test may change the huge page pool of an emulated host, but not that of a real one.
fn reserved_huge_pages_back_a_guest(guest: &Guest) {
    const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
    fs::write(format!("{POOL}/nr_hugepages"), "32").unwrap();
    let mut command = guest.boot("vm --memory size=64M,hugepages=on");
    command.args(["--cmdline", "console=hvc0 root=/dev/vda rootwait"]);
    let mut vm = Session::start(command);
    vm.expect("Waiting for root device");
    let free = fs::read_to_string(format!("{POOL}/free_hugepages")).unwrap();
    assert!(free.trim().parse::<u32>().unwrap() < 32, "{free}");
    signal(&vm.0, Signal::KILL);
    vm.0.wait().unwrap();
    fs::write(format!("{POOL}/nr_hugepages"), "0").unwrap();
}

fn nothing_is_emulated_where_kvm_works(guest: &Guest) {
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_eq!(guest.ringlet(&format!("emulate {boot_id}")).ok(), host(boot_id));
    guest.ringlet("emulate missing-program").fails(127, &["missing-program"]);
    assert!(guest.ringlet("doctor").ok().ends_with("Guests run on KVM.\n"));
}
