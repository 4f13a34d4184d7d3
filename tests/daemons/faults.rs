//! Daemons that die, and rings that break.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ringlet_test_driver::block::{OK, header};
use ringlet_test_driver::daemon::{Daemon, eventually};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Layout;
use rustix::process::Signal;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use crate::{BLK, FS, Host, NET};

const RESTARTS: usize = 25;
const DISK: Kind = Kind::Block { queues: 1 };

/// Calls `work` repeatedly, and restarts the daemon after every 300 calls or so.
fn under_restarts(daemon: &mut Daemon, mut work: impl FnMut()) {
    let rounds = AtomicU64::new(0);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let restarter = scope.spawn(|| {
            for restart in 1..=RESTARTS + 1 {
                let enough = rounds.load(Relaxed) + 300;
                eventually("work goes on", || {
                    rounds.load(Relaxed) > enough || is_done.load(Relaxed)
                });
                if restart <= RESTARTS {
                    daemon.restart(if restart % 8 == 0 { Signal::TERM } else { Signal::KILL });
                }
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while !restarter.is_finished() {
                work();
                rounds.fetch_add(1, Relaxed);
            }
        }));
        is_done.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// Writes each sector, reads it back and writes it again. Flushes make requests complete out of
/// order.
#[derive(Default)]
struct Writer {
    generations: Vec<u32>,
    /// The sector and the type of each request in flight, by its id.
    in_flight: HashMap<u16, (u64, u32)>,
}

impl Writer {
    fn contents(&self, sector: u64) -> Vec<u8> {
        [sector as u32, self.generations[sector as usize]].map(u32::to_le_bytes).concat().repeat(64)
    }

    fn submit(&mut self, driver: &mut Driver, sector: u64, kind: u32) {
        let request = header(kind, sector);
        let id = match kind {
            VIRTIO_BLK_T_OUT => {
                self.generations[sector as usize] += 1;
                driver.submit(0, &[&request, &self.contents(sector)], &[1])
            }
            VIRTIO_BLK_T_IN => driver.submit(0, &[&request], &[512, 1]),
            _ => driver.submit(0, &[&request], &[1]),
        };
        self.in_flight.insert(id, (sector, kind));
    }

    /// Checks the next completion. A duplicate completion would fail here, because nobody has
    /// written its status byte.
    fn reap(&mut self, driver: &mut Driver) -> (u64, u32) {
        let completion = driver.wait(0);
        let (sector, kind) = self.in_flight.remove(&completion.id).unwrap();
        let data = if kind == VIRTIO_BLK_T_IN { self.contents(sector) } else { Vec::new() };
        assert!(completion.data == [data, vec![OK]].concat(), "type {kind}, sector {sector}");
        (sector, kind)
    }
}

#[test]
fn a_restarted_block_daemon_loses_no_write_and_completes_nothing_twice() {
    for_each_ring(|ring| {
        let host = Host::new();
        let mut daemon = host.start(BLK, "--blk-file disk");
        let (device, _) = host.connect(DISK);
        let mut driver = Driver::start(&device, ring);
        let mut writer = Writer { generations: vec![0; 64], ..Default::default() };
        for sector in 0..64 {
            writer.submit(&mut driver, sector, VIRTIO_BLK_T_OUT);
        }
        under_restarts(&mut daemon, || {
            let (sector, next) = match writer.reap(&mut driver) {
                (sector @ 0..2, VIRTIO_BLK_T_IN) => (sector, VIRTIO_BLK_T_FLUSH),
                (sector, VIRTIO_BLK_T_OUT) => (sector, VIRTIO_BLK_T_IN),
                (sector, _) => (sector, VIRTIO_BLK_T_OUT),
            };
            writer.submit(&mut driver, sector, next);
        });
        for _ in 0..64 {
            writer.reap(&mut driver);
        }
        assert!(driver.wait_within(0, Duration::from_millis(20)).is_none());
        let expected: Vec<_> = (0..64).flat_map(|sector| writer.contents(sector)).collect();
        assert!(fs::read(host.path("disk")).unwrap().starts_with(&expected));
    });
}

#[test]
fn a_restarted_network_daemon_resumes_both_queues() {
    for_each_ring(|ring| {
        let host = Host::new();
        let mut daemon = host.start(NET, "--echo");
        let (device, _) = host.connect(Kind::Net { pairs: 1 });
        let mut driver = Driver::start(&device, ring);
        let frame = |number: u64| number.to_le_bytes().repeat(20);
        let mut sent = 0;
        let mut received = 0;
        for _ in 0..100 {
            driver.submit(0, &[], &[2000]);
        }
        for _ in 0..32 {
            driver.submit(1, &[&[0; 12], &frame(0)], &[]);
        }
        let mut step = || {
            driver.wait(1);
            sent += 1;
            driver.submit(1, &[&[0; 12], &frame(sent)], &[]);
            // Frames that were inside the daemon may be lost or repeated, as on any network.
            while let Some(completion) = driver.wait_within(0, Duration::ZERO) {
                received = u64::from_le_bytes(*completion.data.last_chunk().unwrap());
                assert_eq!(completion.data[12..], frame(received));
                driver.submit(0, &[], &[2000]);
            }
            (sent, received)
        };
        under_restarts(&mut daemon, || _ = step());
        let (after_the_last_restart, _) = step();
        assert!((0..100_000).any(|_| step().1 > after_the_last_restart));
    });
}

/// Applies `fault` to a daemon that has served a request, and returns the frontend's error message.
fn loss_after(fault: impl FnOnce(&Host, &mut Daemon, Driver) -> Option<Driver>) -> String {
    let host = Host::new();
    let mut daemon = host.start(BLK, "--blk-file disk");
    let (device, loss) = host.connect(DISK);
    let mut driver = Driver::start(&device, Layout::Packed.offered_features());
    assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
    let _driver = fault(&host, &mut daemon, driver);
    loss.recv().unwrap().to_string()
}

#[test]
fn a_daemon_that_stays_dead_is_reported() {
    let cause = loss_after(|_, daemon, driver| {
        daemon.stop(Signal::KILL);
        Some(driver)
    });
    assert!(cause.starts_with("it did not come back within 15s"), "{cause}");
}

#[test]
fn a_restarted_daemon_without_the_journal_does_not_guess() {
    let cause = loss_after(|host, daemon, driver| {
        fs::remove_file(host.path("socket.journal")).unwrap();
        daemon.restart(Signal::KILL);
        Some(driver)
    });
    assert!(cause.starts_with("it did not come back"), "{cause}");
}

#[test]
fn a_restarted_daemon_with_another_disk_is_refused() {
    let cause = loss_after(|host, daemon, driver| {
        fs::write(host.path("disk"), [0; 512]).unwrap();
        daemon.restart(Signal::KILL);
        Some(driver)
    });
    assert!(cause.contains("its successor has other settings"), "{cause}");
}

#[test]
fn a_frozen_daemon_does_not_hang_a_reset() {
    let cause = loss_after(|_, daemon, _driver| {
        daemon.signal(Signal::STOP);
        let pid = rustix::process::Pid::from_child(&daemon.child);
        let options = rustix::process::WaitOptions::UNTRACED;
        rustix::process::waitpid(Some(pid), options).unwrap();
        None
    });
    assert!(cause.starts_with("it did not answer within 10s"), "{cause}");
}

#[test]
fn a_daemon_with_state_is_lost_at_once_and_a_missing_one_is_named() {
    let host = Host::new();
    let kind = Kind::Fs { tag: "a".into(), queues: 1 };
    let missing = Remote::connect(&host.path("socket"), kind.clone(), drop).err().unwrap();
    assert_eq!(missing.to_string(), "nothing listens there; start the daemon");

    let mut daemon = host.start(FS, "--shared-dir shared");
    let (device, loss) = host.connect(kind);
    let _driver = Driver::start(&device, Layout::Split.offered_features());
    daemon.restart(Signal::KILL);
    assert!(loss.recv().unwrap().to_string().contains("the state of its device"));
}

#[test]
fn a_broken_ring_needs_a_reset_and_no_more() {
    let host = Host::new();
    let _daemon = host.start(BLK, "--blk-file disk");
    let (device, _) = host.connect(DISK);
    for_each_ring(|ring| {
        let mut driver = Driver::start(&device, ring);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
        driver.submit(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[]);
        driver.expect_fault();
    });
}
