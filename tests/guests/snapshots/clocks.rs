//! A guest's clocks and timers across snapshots.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringlet::{Cache, Command, Share, Stdio, Vsock};
use rustix::time::{ClockId, clock_gettime, clock_settime};

use super::restore;
use crate::clocks::{COMPLAINTS, PORT, WATCH, lead, wall_time};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    time_goes_on_through_generations {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Private, long: Long, seconds: 20,
    }
    a_host_that_has_just_booted_takes_an_old_guest {
        kernels: [Ringlet], rings: [Packed], host: Native, quick: [], rest: Exotic, seconds: 30,
    }
}

const SH: Script = Script::new(include_str!("clocks.sh"));

const DAY: i64 = 24 * 60 * 60;

/// Steps the host's clock. A restore can't tell that from having waited so long.
fn step_wall_clock(seconds: i64) {
    let mut time = clock_gettime(ClockId::Realtime);
    time.tv_sec += seconds;
    clock_settime(ClockId::Realtime, time).unwrap();
}

fn time_goes_on_through_generations(guest: &Guest) {
    let program = Share::new(this_program().0, "/mnt").cache(Cache::Always);
    let vsock = Vsock::default().forward_to_guest(PORT, "clock");
    let mut vm = guest.builder().cpus(2).share(program).vsock(vsock).start().unwrap();
    let mut command = Command::new(this_program().1);
    let mut watcher =
        command.arg(WATCH).stdin(Stdio::null()).stdout(Stdio::piped()).spawn(&vm).unwrap();
    read_until(watcher.stdout.as_mut().unwrap(), "\n");
    sh(&vm, &SH.call("start_long_timer"));

    let rounds = if guest.long { 100 } else { 4 };
    for round in 0..rounds {
        let mut old = UnixStream::connect("clock").unwrap();
        lead(&old);
        match round % 4 {
            0 => vm.snapshot("saved0"),
            layer => vm.snapshot_diff(format!("saved{layer}"), format!("saved{}", layer - 1)),
        }
        .unwrap();
        drop(vm);
        assert!(old.write_all(b"\n").is_err());
        let is_last = round + 1 == rounds;
        match round {
            0 if guest.long => std::thread::sleep(Duration::from_secs(60)),
            _ if is_last => step_wall_clock(-3600),
            2 => step_wall_clock(400 * DAY),
            _ => step_wall_clock([60, 0, DAY, 1][round % 4]),
        }
        vm = restore(&format!("saved{}", round % 4));
        // A host whose clock is behind can't tell how long the guest was stopped.
        let expected = if is_last { 3600.0 - 60.0..3600.0 + 1.0 } else { -1.0..1.0 };
        let lead = lead(&UnixStream::connect("clock").unwrap());
        assert!(lead.start < expected.end && lead.end > expected.start, "round {round}: {lead:?}");
    }
    // The long timer expired while the guest was stopped.
    let log = sh(&vm, "while pgrep -x sleep > /dev/null; do :; done; dmesg");
    assert!(!COMPLAINTS.iter().any(|complaint| log.contains(complaint)), "{log}");
}

fn a_host_that_has_just_booted_takes_an_old_guest(guest: &Guest) {
    let flags = "--cpus boot=2 --memory size=128M --api-socket /dev/shm/api";
    let boot = vm(guest, flags, "", &SH.call("report_clocks"));
    let emulated = |function: &str| {
        let script = SH.call(&format!(r#"{function} "$0" "$@""#));
        let mut command = guest.ringlet("emulate -- sh -ec");
        command.arg(script).arg(&guest.program).args(boot.get_args()).env("RINGLET_KVM", "never");
        Session::start(command)
    };
    let report = |vm: &mut Session| {
        let asked = wall_time();
        vm.say("now\n");
        let values = vm.values_until("reported");
        let [earlier, uptime, guest_time] = ["uptime_on_cpu0", "uptime_on_cpu1", "wall_time"]
            .map(|name| values[name].parse::<f64>().unwrap());
        assert!(earlier <= uptime, "{values:?}");
        // The range bounds how far the guest's wall clock is ahead.
        (uptime, guest_time - wall_time()..guest_time + 1.0 - asked)
    };

    let mut first = emulated("boot_and_save");
    first.expect("ready\n");
    let (before, lead_before) = report(&mut first);
    host("touch enough");
    let old_uptime: f64 = first.expect("\n").parse().unwrap();
    first.finish();

    let mut second = emulated("restore");
    let new_uptime: f64 = second.expect("\n").parse().unwrap();
    println!("the first host was up for {old_uptime} s, and the second for {new_uptime}");
    let (after, lead) = report(&mut second);
    assert!(after > before + new_uptime, "{before} {after}");
    assert!(
        lead.start < lead_before.end + 1.0 && lead.end > lead_before.start - 1.0,
        "{lead_before:?} {lead:?}"
    );
    second.say("\n");
    let output = second.0.wait_with_output().unwrap();
    let log = text(&output.stdout);
    assert!(
        log.contains("machine fork") && !COMPLAINTS.iter().any(|complaint| log.contains(complaint)),
        "{log}"
    );
}
