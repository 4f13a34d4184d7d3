//! Checked traffic on every device, during pauses, snapshots, hotplug and daemon crashes.

use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::Signal;

use crate::api::ctl;
use crate::balloon::memory_of;
use crate::daemons::{BLK, NET, ours};
use crate::network::make_tap;
use crate::own_init::*;
use crate::snapshots::devices::{SH, check_progress, start_echo_server, stop_jobs};
use crate::support::*;

crate::scenarios! {
    nothing_is_lost_and_nothing_grows {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
        long: Soak, seconds: 40,
    }
    nothing_is_lost_on_parallel_cpus {
        kernels: [Ringlet], rings: [Packed], host: Parallel, isolated: true,
        quick: [], long: Soak, seconds: 40,
    }
}

const FLAGS: &str = "--api-socket api --cpus boot=2 --memory size=192M --vsock cid=3,socket=vsock
    --disk vhost_user=on,socket=blk,num_queues=2 --net vhost_user=on,socket=net --pmem file=pmem
    --fs tag=files,path=files,cache=shared tag=dax,path=dax,dax=16M tag=host,path=/,readonly=on
    --balloon size=0,free_page_reporting=on";

#[derive(Clone, Copy, Debug)]
enum Event {
    Pause,
    Snapshot,
    Hotplug,
    KillDaemon(usize),
    ResizeBalloon,
}

const EVENTS: [Event; 6] = [
    Event::Pause,
    Event::Snapshot,
    Event::Hotplug,
    Event::KillDaemon(0),
    Event::KillDaemon(1),
    Event::ResizeBalloon,
];

/// Each process's number of fds and bytes of anonymous memory.
fn usage(pids: [u32; 3]) -> [(usize, u64); 3] {
    pids.map(|pid| {
        (fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(), memory_of(pid, "Anonymous:"))
    })
}

/// QEMU's parallel hosts can crash under this load, so `make test` has none. See docs/emulation.md.
fn nothing_is_lost_on_parallel_cpus(guest: &Guest) {
    nothing_is_lost_and_nothing_grows(guest);
}

fn nothing_is_lost_and_nothing_grows(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M disk pmem extra");
    make_tap("");
    start_echo_server();
    let listener = UnixListener::bind("vsock_7000").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
    let mut daemons = [ours(BLK, "blk", "--blk-file disk"), ours(NET, "net", "--tap tap0")];
    let script = SH.call("soak");
    let mut vm = Session::start(vm(guest, FLAGS, "", &script));
    assert_eq!(vm.expect("ready\n"), "");

    let length = if guest.long { duration() } else { Duration::ZERO };
    let start = Instant::now();
    let mut choices = noise(1 << 16).into_iter().map(usize::from);
    let mut baseline = None;
    // Each event comes once, and then they come at random.
    for round in (0..).take_while(|&round| round < 2 * EVENTS.len() || start.elapsed() < length) {
        let choice = choices.next().unwrap();
        let event = EVENTS[if round < EVENTS.len() { round } else { choice % EVENTS.len() }];
        println!("{:.0?}: {event:?}", start.elapsed());
        match event {
            Event::Pause => {
                ctl(guest, "pause");
                ctl(guest, "resume");
            }
            Event::Snapshot => _ = ctl(guest, "snapshot file://saved"),
            Event::ResizeBalloon => _ = ctl(guest, &format!("resize --balloon {}M", choice / 8)),
            Event::Hotplug => {
                ctl(guest, "add-disk path=extra,id=extra");
                check_progress(&mut vm);
                ctl(guest, "remove-device extra");
            }
            Event::KillDaemon(index) => daemons[index].restart(Signal::KILL),
        }
        check_progress(&mut vm);
        if round >= EVENTS.len() {
            let now = usage([vm.0.id(), daemons[0].child.id(), daemons[1].child.id()]);
            let first = baseline.get_or_insert(now);
            for (&(fds, memory), &(first_fds, first_memory)) in now.iter().zip(&*first) {
                // The margins allow for the files and connections that the jobs have open just now.
                let is_level = fds < first_fds + 16 && memory < first_memory + (4 << 20);
                assert!(is_level, "round {round}: {now:?} after {first:?}");
            }
        }
    }
    stop_jobs(&mut vm, "open");
    let log = vm.finish_with_log();
    assert!(log.lines().all(|line| line.contains("has gone; waiting")), "{log}");
}

/// How long the load lasts.
pub fn duration() -> Duration {
    let seconds = std::env::var("RINGLET_TEST_SOAK_SECONDS");
    Duration::from_secs(
        seconds.map_or(600, |seconds| seconds.parse().expect("a number of seconds")),
    )
}
