//! Pauses, and the guest's clocks and timers.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{fs, thread};

use ringlet::{Cache, Child, Command, Disk, Error, Latency, Share, Stdio, Vm, VmBuilder, Vsock};
use rustix::thread::{CpuSet, sched_setaffinity};
use socket2::Type;

use crate::support::*;
use crate::vsock::programs::listen;

crate::scenarios! {
    pauses_lose_no_data_and_no_time {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Parallel,
        long: Long, seconds: 40,
    }
    idle_vcpus_sleep_poll_or_stay_as_asked {
        kernels: [Ringlet], rings: [Packed], host: Emulated, seconds: 8, arm: No,
    }
}

pub const WATCH: &str = "--watch-clock";
pub const PORT: u32 = 52;
/// What Linux logs when it notices lost time.
pub const COMPLAINTS: [&str; 5] =
    ["soft lockup", "detected stall", "starved", "blocked for", "as unstable"];
/// Longer than the timeouts of Linux's watchdogs.
const LONG_PAUSE: Duration = Duration::from_secs(25);

/// In the guest: checks on two vCPUs that time never goes back, on either or between them. Answers
/// each line on a vsock port with the wall time, once a timer has fired on each vCPU.
pub fn watch() {
    static LATEST: AtomicU64 = AtomicU64::new(0);
    static WAKE_UPS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    static FAULT: OnceLock<String> = OnceLock::new();
    let start = Instant::now();
    for (cpu, wake_ups) in WAKE_UPS.iter().enumerate() {
        thread::spawn(move || {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only).unwrap();
            loop {
                let earlier = LATEST.load(SeqCst);
                let now = start.elapsed().as_nanos() as u64;
                if now < earlier {
                    FAULT.get_or_init(|| format!("vCPU {cpu} went from {earlier} to {now}"));
                }
                LATEST.fetch_max(now, SeqCst);
                thread::sleep(Duration::from_millis(20));
                wake_ups.fetch_add(1, SeqCst);
            }
        });
    }
    let listener = listen(Type::STREAM, PORT);
    println!("ready");
    // Serving one connection at a time exposes a connection that outlives a restore.
    while let Ok((socket, _)) = listener.accept() {
        for _ in BufReader::new(&socket).lines().map_while(Result::ok) {
            for (wake_ups, before) in WAKE_UPS.iter().map(|count| (count, count.load(SeqCst))) {
                while wake_ups.load(SeqCst) == before {
                    thread::sleep(Duration::from_millis(5));
                }
            }
            let answer = FAULT.get().cloned().unwrap_or(wall_time().to_string()) + "\n";
            let _ = (&socket).write_all(answer.as_bytes());
        }
    }
}

pub fn wall_time() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// The bounds on how far the guest's clock is ahead of the host's, however long the answer takes.
pub fn lead(mut watcher: &UnixStream) -> Range<f64> {
    let asked = wall_time();
    watcher.write_all(b"\n").unwrap();
    let line = read_until(&mut watcher, "\n");
    let guest_time: f64 = line.trim().parse().expect(&line);
    guest_time - wall_time()..guest_time - asked
}

fn spawn(vm: &Vm, command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(vm).unwrap()
}

fn pauses_lose_no_data_and_no_time(guest: &Guest) {
    host("mkdir shared; truncate -s 4M disk");
    let program = Share::new(this_program().0, "/mnt").cache(Cache::Always);
    let builder = guest.builder().cpus(2).share(program).share(Share::new("shared", "/s"));
    let builder = builder.vsock(Vsock::default().forward_to_guest(PORT, "clock"));
    let vm = builder.disk(Disk::new("disk")).start().unwrap();
    let mut watcher = spawn(&vm, Command::new(this_program().1).arg(WATCH));
    read_until(watcher.stdout.as_mut().unwrap(), "\n");
    let watcher = UnixStream::connect("clock").unwrap();
    sh(&vm, "dmesg --clear");

    let data = noise(100 << 14);
    let script = "tee /s/copy | dd of=/dev/vda bs=16k iflag=fullblock oflag=direct status=none";
    let mut copier = spawn(&vm, Command::new("sh").args(["-ec", script]));
    for (round, piece) in data.chunks(1 << 14).enumerate() {
        copier.stdin.as_mut().unwrap().write_all(piece).unwrap();
        thread::sleep(Duration::from_millis(round as u64 % 20));
        vm.pause().and_then(|()| vm.resume()).unwrap();
    }
    assert!(copier.wait_with_output().unwrap().status.success());
    assert!(
        fs::read("shared/copy").unwrap() == data && fs::read("disk").unwrap().starts_with(&data)
    );

    // The watchdogs complain only of a CPU that was busy throughout the pause.
    let mut busy =
        spawn(&vm, Command::new("sh").args(["-c", "echo; exec cat /dev/zero >/dev/null"]));
    read_until(busy.stdout.as_mut().unwrap(), "\n");
    lead(&watcher);
    vm.pause().and_then(|()| vm.pause()).unwrap();
    assert!(vm.is_paused() && matches!(Command::new("true").status(&vm), Err(Error::Paused)));
    let exits = || ["vcpu0", "vcpu1"].map(|vcpu| vm.counters().unwrap()[vcpu]["exits"]);
    let at_pause = exits();
    thread::sleep(if guest.long { Duration::from_secs(60) } else { LONG_PAUSE });
    assert_eq!(exits(), at_pause);
    vm.resume().unwrap();
    let after = lead(&watcher);
    assert!(after.end > -1.0 && after.start < 1.0, "{after:?}");
    busy.kill();
    let log = sh(&vm, "echo kept > /dev/vda; dmesg");
    assert!(!COMPLAINTS.iter().any(|complaint| log.contains(complaint)), "{log}");

    vm.pause().and_then(|()| vm.shutdown()).unwrap();
    assert!(fs::read("disk").unwrap().starts_with(b"kept\n"));
}

fn idle_vcpus_sleep_poll_or_stay_as_asked(guest: &Guest) {
    host("mount -t debugfs none /sys/kernel/debug");
    let halts_and_polls = |builder: VmBuilder| {
        let vm = builder.start().unwrap();
        let timer = "cat /sys/devices/system/clockevents/clockevent0/current_device; sleep 0.2";
        assert_eq!(sh(&vm, timer), "lapic-deadline\n");
        let counters = &vm.counters().unwrap()["vcpu0"];
        assert!(counters["lapic_timer_advance_ns"] > 0);
        [counters["halt_exits"] > 0, counters["halt_attempted_poll"] > 0]
    };
    let polling = |limit| guest.builder().halt_polling(limit);
    assert_eq!(halts_and_polls(polling(Duration::ZERO)), [true, false]);
    assert_eq!(halts_and_polls(polling(Duration::from_secs(1))), [true, true]);
    assert_eq!(halts_and_polls(guest.builder().pin(0, [0]).latency(Latency::Low)), [false, false]);
}
