//! Has loom try every interleaving, and every stale read, of a driver and a device that both sleep
//! when idle. If a notification can be lost, both sleep forever, and loom reports the deadlock.
//! The data that they exchange are loom's atomics too, so a missing acquire or release shows as stale
//! data, as it could on Arm.
//!
//! Built only with `--cfg loom`; `make test` does that.
#![cfg(loom)]

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, Condvar, Mutex};
use ringlet_test_driver::memory;
use ringlet_test_driver::ring::{self, Buffer};
use ringlet_virtqueue::{Chain, PackedRing, Ring, SplitRing, features};

/// One more than the ring holds, so that it wraps.
const REQUESTS: u32 = 3;

#[derive(Default)]
struct Event(Mutex<bool>, Condvar);

impl Event {
    fn signal(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut signalled = self.0.lock().unwrap();
        while !std::mem::take(&mut *signalled) {
            signalled = self.1.wait(signalled).unwrap();
        }
    }
}

fn serve(mut ring: impl Ring, kick: &Event, interrupt: &Event) {
    let mut chain = Chain::default();
    for number in 1..=REQUESTS {
        while !ring.pop(&mut chain).unwrap() {
            if !ring.enable_kicks() {
                kick.wait();
            }
            ring.disable_kicks();
        }
        assert_eq!(chain.writable().len(), number as usize);
        ring.complete(chain.ticket(), number);
        if ring.publish() {
            interrupt.signal();
        }
    }
}

fn check<R: Ring + 'static>(features: u64) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let memory = memory(4096);
        let (config, _) = ring::place(16, 2, 8);
        let mut driver = ring::new(&memory, &config, features);
        let device = R::new(&memory, &config, features, None).unwrap();
        let events = Arc::new((Event::default(), Event::default()));
        let device_events = events.clone();
        let device = loom::thread::spawn(move || serve(device, &device_events.0, &device_events.1));

        let (kick, interrupt) = &*events;
        let mut unsent = (1..=REQUESTS).peekable();
        for number in 1..=REQUESTS {
            let buffer = |len| [Buffer { address: 2048, len, writable: true }];
            while unsent.next_if(|&len| driver.add(&buffer(len), None).is_some()).is_some() {
                if driver.needs_kick() {
                    kick.signal();
                }
            }
            let used = loop {
                if let Some(used) = driver.take_used() {
                    break used;
                }
                if !driver.enable_interrupts(0) {
                    interrupt.wait();
                }
                driver.disable_interrupts();
            };
            assert_eq!(used.len, number);
        }
        device.join().unwrap();
    });
}

/// Two requests that the device completes in one batch. Both sides poll, so that no notification orders
/// their accesses for them.
fn check_data<R: Ring + 'static>(features: u64) {
    loom::model(move || {
        let memory = memory(4096);
        let (config, _) = ring::place(16, 2, 8);
        let mut driver = ring::new(&memory, &config, features);
        let mut device = R::new(&memory, &config, features, None).unwrap();
        let data = Arc::new([AtomicU32::new(0), AtomicU32::new(0)]);
        let device_data = data.clone();
        let device = loom::thread::spawn(move || {
            let mut chain = Chain::default();
            for (number, word) in (1..).zip(&*device_data) {
                while !device.pop(&mut chain).unwrap() {
                    loom::thread::yield_now();
                }
                assert_eq!((chain.writable().len() as u32, word.load(Relaxed)), (number, number));
                word.store(10 * number, Relaxed);
                device.complete(chain.ticket(), number);
            }
            let _ = device.publish();
        });

        for (len, word) in (1..).zip(&*data) {
            word.store(len, Relaxed);
            driver.add(&[Buffer { address: 2048, len, writable: true }], None).unwrap();
            let _ = driver.needs_kick();
        }
        for (number, word) in (1..).zip(&*data) {
            let used = loop {
                match driver.take_used() {
                    Some(used) => break used,
                    None => loom::thread::yield_now(),
                }
            };
            assert_eq!((used.len, word.load(Relaxed)), (number, 10 * number));
        }
        device.join().unwrap();
    });
}

#[test]
fn packed_data() {
    check_data::<PackedRing>(features::PACKED);
}

#[test]
fn split_data() {
    check_data::<SplitRing>(0);
}

#[test]
fn packed_with_flags() {
    check::<PackedRing>(features::PACKED);
}

#[test]
fn packed_with_event_index() {
    check::<PackedRing>(features::PACKED | features::EVENT_INDEX);
}

#[test]
fn split_with_flags() {
    check::<SplitRing>(0);
}

#[test]
fn split_with_event_index() {
    check::<SplitRing>(features::EVENT_INDEX);
}
