//! Random interleavings of a driver and a device, checked against a model made of plain FIFO
//! queues.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use proptest::sample::Index;
use ringlet_test_driver::ring::{self, Buffer, DriverRing, Used};
use ringlet_virtqueue::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// One memory region ends here and the next begins. Buffers straddle this address.
const REGION_BOUNDARY: u64 = 2 << 20;
const TABLES: u64 = 3 << 20;

#[derive(Clone, Debug)]
enum Step {
    Add { readable: Vec<u8>, writable: Vec<u8>, indirect: bool },
    Pop,
    PopAndUnpop,
    Complete { which: Index, in_full: bool },
    Publish,
    Reap,
    DeviceSleeps,
    DriverSleeps { skip: Index },
    DriverPolls,
    SaveAndRestore,
}

fn step() -> impl Strategy<Value = Step> {
    let lens = || prop::collection::vec(0..40u8, 0..3);
    prop_oneof![
        5 => (lens(), lens(), any::<bool>())
            .prop_map(|(readable, writable, indirect)| Step::Add { readable, writable, indirect }),
        5 => Just(Step::Pop),
        1 => Just(Step::PopAndUnpop),
        5 => any::<(Index, bool)>().prop_map(|(which, in_full)| Step::Complete { which, in_full }),
        3 => Just(Step::Publish),
        3 => Just(Step::Reap),
        1 => Just(Step::DeviceSleeps),
        1 => any::<Index>().prop_map(|skip| Step::DriverSleeps { skip }),
        1 => Just(Step::DriverPolls),
        1 => Just(Step::SaveAndRestore),
    ]
}

struct Request {
    id: u16,
    entries: usize,
    readable: Vec<u8>,
    writable_len: usize,
}

struct Model<R> {
    memory: Memory,
    config: RingConfig,
    features: u64,
    device: R,
    driver: Box<dyn DriverRing>,
    chain: Chain,
    tables_used: u64,
    available: VecDeque<Request>,
    popped: VecDeque<(Ticket, Request)>,
    completed: Vec<(Used, usize)>,
    published: VecDeque<Used>,
    kick_wanted: Option<bool>,
    /// How many entries may be published before an interrupt is due, if the driver wants one.
    interrupt_after: Option<usize>,
}

impl<R: Ring> Model<R> {
    fn new(size: u16, features: u64) -> Self {
        let regions =
            [0, REGION_BOUNDARY].map(|start| (GuestAddress(start), REGION_BOUNDARY as usize));
        let memory = Memory::new(GuestMemoryMmap::from_ranges(&regions).unwrap());
        let pattern: Vec<u8> = (0..=255).collect();
        memory.mapping().write_slice(&pattern, GuestAddress(REGION_BOUNDARY - 128)).unwrap();
        let (config, _) = ring::place(4096, size, 16);
        let mut driver = ring::new(&memory, &config, features);
        driver.disable_interrupts();
        Self {
            device: R::new(&memory, &config, features, None).unwrap(),
            driver,
            memory,
            config,
            features,
            chain: Chain::default(),
            tables_used: 0,
            available: VecDeque::new(),
            popped: VecDeque::new(),
            completed: Vec::new(),
            published: VecDeque::new(),
            kick_wanted: None,
            interrupt_after: None,
        }
    }

    fn has(&self, feature: u64) -> bool {
        self.features & feature != 0
    }

    fn add(&mut self, readable: &[u8], writable: &[u8], indirect: bool) {
        let start = |len: u8| 128 - len / 2;
        let buffer = |writable| {
            move |&len: &u8| Buffer {
                address: REGION_BOUNDARY - 128 + u64::from(start(len)),
                len: len.into(),
                writable,
            }
        };
        let buffers: Vec<_> =
            readable.iter().map(buffer(false)).chain(writable.iter().map(buffer(true))).collect();
        if buffers.is_empty() {
            return;
        }
        // Tables need no alignment.
        let table = indirect.then_some(TABLES + self.tables_used % 4096 * 67);
        let Some(id) = self.driver.add(&buffers, table) else { return };
        self.tables_used += 1;
        self.available.push_back(Request {
            id,
            entries: if indirect || !self.has(features::PACKED) { 1 } else { buffers.len() },
            readable: readable.iter().flat_map(|&len| start(len)..start(len) + len).collect(),
            writable_len: writable.iter().map(|&len| usize::from(len)).sum(),
        });
        let kicked = self.driver.needs_kick();
        if let Some(wanted) = self.kick_wanted {
            assert_eq!(kicked, wanted);
            self.kick_wanted = Some(wanted && !self.has(features::EVENT_INDEX));
        }
    }

    fn pop(&mut self) -> Option<(Ticket, Request)> {
        assert_eq!(self.device.has_available(), !self.available.is_empty());
        assert_eq!(self.device.pop(&mut self.chain), Ok(!self.available.is_empty()));
        let request = self.available.pop_front()?;
        let mut bytes = vec![0; self.chain.readable().len()];
        self.chain.readable().copy_to(&mut bytes);
        assert_eq!(bytes, request.readable);
        assert_eq!(self.chain.writable().len(), request.writable_len);
        assert_eq!(self.chain.ticket().id(), request.id);

        self.device.disable_kicks();
        // A split ring's event index keeps its old value, which matches again after 65536 requests.
        let lingers = self.has(features::EVENT_INDEX) && !self.has(features::PACKED);
        self.kick_wanted = (!lingers).then_some(false);
        Some((self.chain.ticket(), request))
    }

    fn complete(&mut self, index: usize, in_full: bool) {
        let Some((ticket, request)) = self.popped.remove(index) else { return };
        let len = (request.writable_len / if in_full { 1 } else { 2 }) as u32;
        self.device.complete(ticket, len);
        self.completed.push((Used { id: request.id, len }, request.entries));
    }

    fn publish(&mut self) {
        let entries: usize = self.completed.iter().map(|(_, entries)| entries).sum();
        self.published.extend(self.completed.drain(..).map(|(used, _)| used));
        let due = self.interrupt_after.is_some_and(|after| entries > after);
        assert_eq!(self.device.publish(), due);
        if self.has(features::EVENT_INDEX) {
            self.interrupt_after =
                self.interrupt_after.and_then(|after| after.checked_sub(entries));
            if due {
                self.driver.disable_interrupts();
            }
        }
    }

    fn reap(&mut self) {
        while let Some(expected) = self.published.pop_front() {
            assert_eq!(self.driver.take_used(), Some(expected));
        }
        assert_eq!(self.driver.take_used(), None);
    }

    fn run(&mut self, step: &Step) {
        match step {
            Step::Add { readable, writable, indirect } => self.add(readable, writable, *indirect),
            Step::Pop => {
                let popped = self.pop();
                self.popped.extend(popped);
            }
            Step::PopAndUnpop => {
                if let Some((ticket, request)) = self.pop() {
                    self.device.unpop(ticket);
                    self.available.push_front(request);
                }
            }
            Step::Complete { which, in_full } => {
                let choices = if self.has(features::IN_ORDER) { 1 } else { self.popped.len() };
                self.complete(which.index(choices.max(1)), *in_full);
            }
            Step::Publish => self.publish(),
            Step::Reap => self.reap(),
            Step::DeviceSleeps => {
                assert_eq!(self.device.enable_kicks(), !self.available.is_empty());
                self.kick_wanted = self.available.is_empty().then_some(true);
            }
            Step::DriverSleeps { skip } => {
                assert_eq!(self.driver.enable_interrupts(0), !self.published.is_empty());
                self.reap();
                let choices = if self.has(features::EVENT_INDEX) { self.config.size } else { 1 };
                let skip = skip.index(choices.into());
                assert!(!self.driver.enable_interrupts(skip as u16));
                self.interrupt_after = Some(skip);
            }
            Step::DriverPolls => {
                self.driver.disable_interrupts();
                self.interrupt_after = None;
            }
            Step::SaveAndRestore => {
                self.publish();
                let position = Some(self.device.position());
                self.device = R::new(&self.memory, &self.config, self.features, position).unwrap();
            }
        }
    }

    fn run_all(mut self, warm_up: u32, steps: &[Step]) {
        for _ in 0..warm_up {
            self.add(&[1], &[], false);
            self.run(&Step::Pop);
            self.complete(0, true);
            self.publish();
            self.reap();
            self.driver.disable_interrupts();
        }
        for step in steps {
            self.run(step);
        }
    }
}

fn options() -> impl Strategy<Value = u64> {
    any::<u64>()
        .prop_map(|bits| bits & (features::EVENT_INDEX | features::IN_ORDER) | features::INDIRECT)
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(step(), 400)
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn packed_ring_of_any_size(size in 1..20u16, options in options(), steps in steps()) {
        Model::<PackedRing>::new(size, options | features::PACKED).run_all(0, &steps);
    }

    #[test]
    fn split_ring(order in 0..5u16, options in options(), steps in steps()) {
        Model::<SplitRing>::new(1 << order, options).run_all(0, &steps);
    }
}

proptest! {
    #![proptest_config(crate::seeded(12))]

    #[test]
    fn largest_rings_as_their_counters_overflow(options in options(), steps in steps()) {
        Model::<PackedRing>::new(MAX_RING_SIZE, options | features::PACKED).run_all(65_520, &steps);
        Model::<SplitRing>::new(MAX_RING_SIZE, options).run_all(65_520, &steps);
    }
}

#[test]
fn an_in_order_batch_is_one_packed_descriptor_up_to_each_length() {
    let mut model = Model::<PackedRing>::new(9, features::PACKED | features::IN_ORDER);
    let sent = (&[4, 6][..], &[][..]);
    let answered = (&[4][..], &[6][..]);
    for (readable, writable) in [sent, sent, answered, answered] {
        model.add(readable, writable, false);
        model.run(&Step::Pop);
        model.complete(0, true);
    }
    let ids = [2, 3].map(|index| model.completed[index].0.id);
    model.publish();

    let descriptors = Area::new(&model.memory, model.config.descriptors, 9 * 16, 16).unwrap();
    let [id, flags] = [12, 14].map(|at| {
        let descriptors = &descriptors;
        move |index: usize| descriptors.load_u16(16 * index + at, Relaxed)
    });
    assert_eq!([0, 6].map(|index| (id(index), flags(index))), ids.map(|id| (id, 0x8082)));
    assert!((1..6).all(|index| flags(index) & 0x8000 == 0), "the others stay as they were");
    assert_eq!(model.device.position(), Position { next_available: 0x8008, next_used: 0x8008 });
    model.reap();
}
