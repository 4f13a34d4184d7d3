//! Which pages the balloon releases, its statistics and its configuration space.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ringlet_devices::LiveConfig;
use ringlet_devices::balloon::*;
use ringlet_devices::regions::{Source, Window};
use ringlet_test_driver::daemon::eventually;
use ringlet_test_driver::ring::Buffer;
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::{Memory, features};
use vm_memory::{Bytes, GuestAddress};

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const POISON: usize = 12;

fn balloon() -> Balloon {
    Balloon::new(Options { deflate_on_oom: true, free_page_reporting: true, ..Default::default() })
        .unwrap()
}

/// A driver, and a huge page of guest memory at `start` in which every byte is 1.
struct Guest {
    driver: Driver,
    memory: Memory,
    start: u64,
}

impl Guest {
    fn start(balloon: &Balloon, ring: u64, own_features: u64) -> Self {
        let mut driver = Driver::with_features(balloon, ring & !features::IN_ORDER | own_features);
        let (memory, start) = driver.reserve();
        memory.mapping().write_slice(&vec![1; 2 << 20], GuestAddress(start)).unwrap();
        Self { driver, memory, start }
    }

    fn send_pages(&mut self, queue: usize, pages: impl IntoIterator<Item = u64>) {
        let number = |page| ((self.start / PAGE + page) as u32).to_le_bytes();
        let numbers: Vec<_> = pages.into_iter().flat_map(number).collect();
        self.driver.request(queue, &[&numbers], &[]);
    }

    fn report(&mut self, queue: usize, ranges: &[(u64, u32)]) {
        let buffer = |&(at, len)| Buffer { address: self.start + at, len, writable: true };
        self.driver.ring(queue).add(&ranges.iter().map(buffer).collect::<Vec<_>>(), None).unwrap();
        self.driver.kick(queue);
        eventually("the report is taken", || self.driver.ring(queue).take_used().is_some());
    }

    fn released(&self) -> Vec<u64> {
        let byte =
            |at| self.memory.mapping().read_obj::<u8>(GuestAddress(self.start + at)).unwrap();
        (0..512).filter(|page| byte(page * PAGE) == 0 || byte((page + 1) * PAGE - 1) == 0).collect()
    }
}

#[test]
fn every_combination_of_features_releases_just_what_it_is_given() {
    for_each_ring(|ring| {
        let all = MUST_TELL_HOST | STATISTICS | DEFLATE_ON_OOM | PAGE_POISON | REPORTING;
        for features in (0..=all).filter(|bits| bits & !all == 0) {
            let mut guest = Guest::start(&balloon(), ring, features);
            let mut expected = vec![3, 4, 9];
            guest.send_pages(INFLATE, [9, 4, 3, 4, 1 << 30]);
            if features & MUST_TELL_HOST != 0 {
                eventually("the pages are released", || guest.released().len() >= 3);
            }
            if features & REPORTING != 0 {
                let queue = 2 + usize::from(features & STATISTICS != 0);
                guest.report(queue, &[(21 * PAGE, 6000), (20 * PAGE, 4096), (30 * PAGE + 1, 8192)]);
                expected.extend([20, 21, 31]);
            }
            assert_eq!(guest.released(), expected, "features {features:#b}");
        }
    });
}

#[test]
fn a_whole_huge_page_is_released_at_once() {
    for_each_ring(|ring| {
        let mut guest = Guest::start(&balloon(), ring, MUST_TELL_HOST);
        guest.send_pages(INFLATE, (0..512).rev());
        assert_eq!(guest.released().len(), 512);
    });
}

#[test]
fn a_deflated_page_is_never_released() {
    for_each_ring(|ring| {
        let mut guest = Guest::start(&balloon(), ring, MUST_TELL_HOST);
        guest.send_pages(INFLATE, [1, 2]);
        guest.send_pages(DEFLATE, [1, 7]);
        guest
            .memory
            .mapping()
            .write_slice(&[1; PAGE as usize], GuestAddress(guest.start + PAGE))
            .unwrap();
        eventually("the other page is released", || guest.released().contains(&2));
        assert_eq!(guest.released(), [2]);
    });
}

#[test]
fn poisoned_pages_are_kept() {
    for_each_ring(|ring| {
        let balloon = balloon();
        balloon.write(POISON, &[1; 4]);
        let mut guest = Guest::start(&balloon, ring, PAGE_POISON | REPORTING);
        guest.report(2, &[(0, 2 << 20)]);
        assert!(guest.released().is_empty());
    });
}

#[test]
fn a_mapped_file_is_left_alone() {
    let file = tempfile::tempfile().unwrap();
    let window = Window::new(PAGE).unwrap();
    file.write_all_at(&[1; PAGE as usize], 0).unwrap();
    window.map(0..PAGE, Some(Source { file: file.as_fd(), offset: 0, writable: true })).unwrap();
    let mut guest = Guest::start(&balloon(), features::VERSION_1, REPORTING);
    guest.memory.place(&(Arc::new(window) as _), Some(guest.start + (1 << 40)));
    guest.report(2, &[(1 << 40, PAGE as u32)]);
    guest.send_pages(INFLATE, [(1 << 40) / PAGE]);
    assert_eq!(std::io::read_to_string(file).unwrap(), "\x01".repeat(PAGE as usize));
}

#[test]
fn statistics_are_newer_than_the_query() {
    for_each_ring(|ring| {
        let balloon = balloon();
        let Guest { mut driver, .. } = Guest::start(&balloon, ring, STATISTICS);
        let entry = |tag: u16, value: u64| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
        driver.submit(2, &[&entry(4, 0)], &[]);
        assert!(driver.wait_within(2, Duration::from_millis(20)).is_none());
        for value in 1..4 {
            let statistics = thread::scope(|scope| {
                let query = scope.spawn(|| balloon.statistics(Duration::from_secs(30)));
                driver.wait(2);
                driver.submit(2, &[&entry(999, 7), &entry(4, value), &[5, 0, 1]], &[]);
                query.join().unwrap().unwrap()
            });
            assert_eq!(statistics[3..6], [None, Some(value), None]);
        }
        assert_eq!(balloon.statistics(Duration::from_millis(20)), None);
    });
}

#[test]
fn the_driver_is_notified_of_a_resize_and_cannot_change_it() {
    let balloon = balloon();
    let (notify, notices) = mpsc::channel();
    balloon.reset(Arc::new(move || notify.send(()).unwrap()));
    balloon.resize(5 * PAGE - 1);
    notices.try_recv().unwrap();
    for offset in [0, 4, 14, 4000] {
        balloon.write(offset, &[3, 0, 0, 0]);
    }
    assert_eq!((balloon.read()[0], balloon.size()), (5, 3 * PAGE));
    balloon.reset(Arc::new(|| ()));
    assert_eq!((balloon.read()[0], balloon.size()), (5, 0));
}
