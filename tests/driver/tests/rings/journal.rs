//! A device that crashes between any two steps, and the restarted devices that resume from its
//! journal.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::sample::Index;
use ringlet_test_driver::ring::{self, Buffer, DriverRing};
use ringlet_virtqueue::{
    Chain, Error, Journal, Layout, Memory, PackedRing, Position, Recorder, Ring, RingConfig,
    SplitRing, features,
};
use vm_memory::{Bytes, GuestAddress};

const DATA: u64 = 1 << 15;

#[derive(Clone, Debug)]
enum Step {
    Add(usize),
    Pop,
    Unpop,
    Complete(Index),
    Publish,
    Reap,
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (1..4usize).prop_map(Step::Add),
        6 => Just(Step::Pop),
        1 => Just(Step::Unpop),
        5 => any::<Index>().prop_map(Step::Complete),
        3 => Just(Step::Publish),
        3 => Just(Step::Reap),
        1 => Just(Step::Crash),
    ]
}

/// A driver and a device. Each request has a unique writable length, which the device must complete
/// it with.
struct Model<R> {
    memory: Memory,
    config: RingConfig,
    features: u64,
    journal: Journal,
    driver: Box<dyn DriverRing>,
    outstanding: HashMap<u16, u32>,
    last_len: u32,
    device: (R, Recorder),
    popped: Vec<Chain>,
    /// How many requests at the end of `popped` may still be unpopped.
    unpoppable: usize,
}

impl<R: Ring> Model<R> {
    fn new(size: u16, features: u64) -> Self {
        let memory = ringlet_test_driver::memory(1 << 16);
        let (config, _) = ring::place(0, size, 16);
        let store = ringlet_test_driver::memory(Journal::size(size));
        let journal =
            Journal { store, offset: 0, guest: [1, 2], required: true, frontend_index: None };
        Self {
            driver: ring::new(&memory, &config, features),
            device: journal.attach(&memory, &config, features, None).unwrap(),
            outstanding: HashMap::new(),
            last_len: 0,
            popped: Vec::new(),
            unpoppable: 0,
            memory,
            config,
            features,
            journal,
        }
    }

    fn attach(&self) -> Result<(R, Recorder), Error> {
        self.journal.attach(&self.memory, &self.config, self.features, None)
    }

    fn run(&mut self, step: &Step) {
        let (ring, recorder) = &mut self.device;
        match step {
            Step::Add(descriptors) => {
                self.last_len += 1;
                let mut buffers =
                    vec![Buffer { address: DATA, len: 1, writable: false }; *descriptors];
                buffers[descriptors - 1] =
                    Buffer { address: DATA, len: self.last_len, writable: true };
                if let Some(id) = self.driver.add(&buffers, None) {
                    self.outstanding.insert(id, self.last_len);
                }
            }
            Step::Pop => {
                let mut chain = Chain::default();
                if recorder.pop(ring, &mut chain).unwrap() {
                    self.popped.push(chain);
                    self.unpoppable += 1;
                }
            }
            Step::Unpop if self.unpoppable > 0 => {
                recorder.unpop(ring, self.popped.pop().unwrap().ticket());
                self.unpoppable -= 1;
            }
            Step::Complete(which) if !self.popped.is_empty() => {
                let in_order = self.features & features::IN_ORDER != 0;
                let index = if in_order { 0 } else { which.index(self.popped.len()) };
                let chain = self.popped.remove(index);
                recorder.complete(ring, chain.ticket(), chain.writable().len() as u32);
                self.unpoppable = 0;
            }
            Step::Publish => _ = recorder.publish(ring),
            Step::Reap => {
                while let Some(used) = self.driver.take_used() {
                    assert_eq!(self.outstanding.remove(&used.id), Some(used.len));
                }
            }
            Step::Crash => {
                self.device = self.attach().unwrap();
                self.popped.clear();
                self.unpoppable = 0;
            }
            Step::Unpop | Step::Complete(_) => {}
        }
    }

    fn run_all(&mut self, steps: &[Step]) {
        for step in steps {
            self.run(step);
        }
    }

    fn repeat(&mut self, step: &Step, times: u16) {
        for _ in 0..times {
            self.run(step);
        }
    }

    fn check(mut self, steps: &[Step], last: Index) {
        self.run_all(steps);
        for step in [Step::Pop, Step::Complete(last), Step::Publish, Step::Reap] {
            self.repeat(&step, self.config.size + 1);
        }
        assert_eq!(self.outstanding, HashMap::new());
    }

    /// Crashes the device after it has served `served` requests, with five more in flight. The
    /// frontend then discards all requests from `stale` on, or else from the device's position, and
    /// a new device takes over.
    fn check_takeover(mut self, served: usize, stale: Option<Position>) {
        let ring_at = |model: &Self, at| R::new(&model.memory, &model.config, model.features, at);
        self.journal.frontend_index = Some(self.device.0.position().next_used);
        self.run(&Step::Crash);
        let serve_one = |model: &mut Self| {
            model.run_all(&[Step::Add(1), Step::Pop]);
            let (ring, recorder) = &mut model.device;
            let chain = model.popped.pop().unwrap();
            recorder.complete(ring, chain.ticket(), model.last_len);
            model.run_all(&[Step::Publish, Step::Reap]);
            assert_eq!(model.outstanding, HashMap::new());
        };
        for _ in 0..served {
            serve_one(&mut self);
        }
        let mut front_end = ring_at(&self, stale.or(Some(self.device.0.position()))).unwrap();
        self.repeat(&Step::Add(1), 5);
        self.repeat(&Step::Pop, 2);

        let mut chain = Chain::default();
        while front_end.pop(&mut chain).unwrap() {
            front_end.complete(chain.ticket(), 0);
            let _ = front_end.publish();
        }
        self.journal.frontend_index = Some(front_end.position().next_available);
        self.run(&Step::Crash);
        while self.device.1.pop(&mut self.device.0, &mut chain).unwrap() {
            self.device.1.complete(&mut self.device.0, chain.ticket(), 0);
        }
        self.run(&Step::Publish);
        while let Some(used) = self.driver.take_used() {
            self.outstanding.remove(&used.id).unwrap();
        }
        serve_one(&mut self);
    }

    fn check_identity(mut self) {
        self.run_all(&[Step::Add(1), Step::Pop]);
        let (ring, recorder) = &mut self.device;
        recorder.complete(ring, self.popped[0].ticket(), 1);
        let _ = recorder.publish(ring);

        self.journal.guest[1] += 1;
        assert_eq!(self.attach().err(), Some(Error::Journal), "the record is another guest's");
        self.journal.guest[1] -= 1;
        let resumed = self.attach().unwrap().0.position();
        // The driver resets the device while nobody serves it, and makes a ring in the same place.
        self.memory.mapping().write_slice(&[0; DATA as usize], GuestAddress(0)).unwrap();
        let start = R::new(&self.memory, &self.config, self.features, None).unwrap().position();
        assert_eq!(
            (self.attach().unwrap().0.position(), resumed.next_used),
            (start, start.next_used + 1)
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn each_request_completes_exactly_once(
        steps in prop::collection::vec(step(), 0..600),
        (size, in_order, last) in (3..12u16, any::<bool>(), any::<Index>()),
    ) {
        let order = if in_order { features::IN_ORDER } else { 0 };
        Model::<PackedRing>::new(size, Layout::Packed.offered_features() | order).check(&steps, last);
        let size = size.next_power_of_two();
        Model::<SplitRing>::new(size, Layout::Split.offered_features() | order).check(&steps, last);
    }
}

#[test]
fn a_record_applies_only_to_the_ring_that_it_was_made_for() {
    Model::<PackedRing>::new(8, Layout::Packed.offered_features()).check_identity();
    Model::<SplitRing>::new(8, Layout::Split.offered_features()).check_identity();
}

#[test]
fn a_restarted_device_resumes_after_the_requests_that_the_frontend_discarded() {
    let start = Position { next_available: 1 << 15, next_used: 1 << 15 };
    for served in 0..40 {
        let [packed, split] =
            [Layout::Packed, Layout::Split].map(|layout| layout.offered_features());
        Model::<PackedRing>::new(8, packed).check_takeover(served, Some(start));
        Model::<SplitRing>::new(8, split).check_takeover(served, None);
    }
}
