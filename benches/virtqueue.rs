//! What a request costs the device: Ringlet's rings beside plain `virtio-queue`.
//!
//! Each contender does the same job on batches of up to [`BATCH`] requests: take each one, turn
//! every descriptor into a checked host buffer, complete it, and decide once on an interrupt.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Throughput};
use ringlet_benches::{Goal, Ratio, report_directory};
use ringlet_test_driver::cpus;
use ringlet_test_driver::ring::{self, Buffer, DriverRing};
use ringlet_virtqueue::{Chain, Layout, Memory, PackedRing, Ring, RingConfig, SplitRing};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

const RING_SIZE: u16 = 1024;
const BATCH: u64 = 32;
const ONE_THREAD: &str = "one thread";
const CHAIN_LENGTHS: [u64; 3] = [1, 3, 17];

trait Contender {
    const NAME: &str;
    const LAYOUT: Layout;

    fn new(memory: &Memory, config: &RingConfig) -> Self;

    /// Serves a batch, and returns its size.
    fn serve(&mut self) -> u64;
}

struct Ringlet<R> {
    ring: R,
    chain: Chain,
}

macro_rules! ringlet_contender {
    ($ring:ty, $name:literal, $layout:expr) => {
        impl Contender for Ringlet<$ring> {
            const NAME: &str = $name;
            const LAYOUT: Layout = $layout;

            fn new(memory: &Memory, config: &RingConfig) -> Self {
                let ring = <$ring>::new(memory, config, $layout.offered_features(), None);
                Self { ring: ring.unwrap(), chain: Chain::default() }
            }

            fn serve(&mut self) -> u64 {
                let Self { ring, chain } = self;
                let mut served = 0;
                while served < BATCH && ring.pop(chain).unwrap() {
                    ring.complete(chain.ticket(), black_box(&*chain).writable().len() as u32);
                    served += 1;
                }
                black_box(ring.publish());
                served
            }
        }
    };
}

ringlet_contender!(PackedRing, "packed", Layout::Packed);
ringlet_contender!(SplitRing, "split", Layout::Split);

/// `virtio-queue` in its fastest use, with one read of the available index for a whole batch.
struct VirtioQueue {
    memory: GuestMemoryMmap,
    queue: Queue,
    done: Vec<(u16, u32)>,
}

impl Contender for VirtioQueue {
    const NAME: &str = "virtio-queue";
    const LAYOUT: Layout = Layout::Split;

    fn new(memory: &Memory, config: &RingConfig) -> Self {
        let state = QueueState {
            max_size: config.size,
            size: config.size,
            ready: true,
            event_idx_enabled: true,
            desc_table: config.descriptors,
            avail_ring: config.driver_area,
            used_ring: config.device_area,
            ..QueueState::default()
        };
        Self { memory: memory.mapping().clone(), queue: state.try_into().unwrap(), done: vec![] }
    }

    fn serve(&mut self) -> u64 {
        for chain in self.queue.iter(&self.memory).unwrap().take(BATCH as usize) {
            let head = chain.head_index();
            let mut written = 0;
            for descriptor in chain {
                let len = descriptor.len();
                black_box(self.memory.get_slice(descriptor.addr(), len as usize).unwrap());
                written += if descriptor.is_write_only() { len } else { 0 };
            }
            self.done.push((head, written));
        }
        let served = self.done.len() as u64;
        for (head, written) in self.done.drain(..) {
            self.queue.add_used(&self.memory, head, written).unwrap();
        }
        black_box(served > 0 && self.queue.needs_notification(&self.memory).unwrap());
        served
    }
}

struct Load {
    ring: Box<dyn DriverRing>,
    request: Vec<Buffer>,
}

impl Load {
    /// Collects completions, then adds up to `limit` requests. Returns how many it added.
    fn refill(&mut self, limit: u64) -> u64 {
        while self.ring.take_used().is_some() {}
        (0..limit).map_while(|_| self.ring.add(&self.request, None)).count() as u64
    }
}

fn set_up<C: Contender>(descriptors: u64) -> (C, Load) {
    // Two regions, like a guest with memory on both sides of the PCI hole.
    let regions = [0, 1 << 32].map(|start| (GuestAddress(start), 1 << 20));
    let memory = Memory::new(GuestMemoryMmap::from_ranges(&regions).unwrap());
    let (config, _) = ring::place(4096, RING_SIZE, 4096);
    let buffer = |index| Buffer {
        address: (1 << 32) + 4096 * index,
        len: 4096,
        writable: index >= descriptors / 2,
    };
    let ring = ring::new(&memory, &config, C::LAYOUT.offered_features());
    (C::new(&memory, &config), Load { ring, request: (0..descriptors).map(buffer).collect() })
}

/// Serves `count` requests, and returns how long that took.
fn time_device(device: &mut impl Contender, count: u64) -> Duration {
    let start = Instant::now();
    let mut served = 0;
    while served < count {
        served += device.serve();
    }
    start.elapsed()
}

/// The driver fills the ring and the device drains it, in turns. Only the device is timed.
fn one_thread<C: Contender>(descriptors: u64, requests: u64) -> Duration {
    let (mut device, mut load) = set_up::<C>(descriptors);
    let mut left = requests;
    let mut time = Duration::ZERO;
    while left > 0 {
        let added = load.refill(left);
        time += time_device(&mut device, added);
        left -= added;
    }
    time
}

/// Runs `driver` and `device` on separate CPUs, and returns the device's time.
fn side_by_side(
    driver: impl FnOnce() + Send,
    device: impl FnOnce() -> Duration + Send,
) -> Duration {
    let (first, others) = cpus::first_and_others();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cpus::pin(&[first]);
            driver();
        });
        let device_thread = scope.spawn(|| {
            cpus::pin(&others[..1]);
            device()
        });
        device_thread.join().unwrap()
    })
}

/// Like [`one_thread`], but with the driver on another CPU, so that the device pays for each cache
/// line that moves.
fn two_threads<C: Contender + Send>(descriptors: u64, requests: u64) -> Duration {
    let (mut device, mut load) = set_up::<C>(descriptors);
    let filled = AtomicU64::new(0);
    let await_turn = |is_device_turn: bool| loop {
        match filled.load(Ordering::Acquire) {
            count if (count > 0) == is_device_turn => break count,
            _ => spin_loop(),
        }
    };
    let driver = || {
        let mut left = requests;
        while left > 0 {
            await_turn(false);
            let added = load.refill(left);
            filled.store(added, Ordering::Release);
            left -= added;
        }
    };
    side_by_side(driver, || {
        let mut left = requests;
        let mut time = Duration::ZERO;
        while left > 0 {
            let count = await_turn(true);
            time += time_device(&mut device, count);
            filled.store(0, Ordering::Release);
            left -= count;
        }
        time
    })
}

/// Both ends run freely, so this is the rate of the pair, the driver's work included.
fn streaming<C: Contender + Send>(descriptors: u64, requests: u64) -> Duration {
    let (mut device, mut load) = set_up::<C>(descriptors);
    let driver = move || {
        let mut left = requests;
        while left > 0 {
            left -= load.refill(left.min(BATCH));
        }
    };
    side_by_side(driver, move || time_device(&mut device, requests))
}

type Run = fn(descriptors: u64, requests: u64) -> Duration;

macro_rules! contenders {
    ($run:ident) => {
        [
            (Ringlet::<PackedRing>::NAME, $run::<Ringlet<PackedRing>> as Run),
            (Ringlet::<SplitRing>::NAME, $run::<Ringlet<SplitRing>>),
            (VirtioQueue::NAME, $run::<VirtioQueue>),
        ]
    };
}

/// Sets the contenders side by side, because Criterion compares a benchmark only with its own
/// earlier runs. Returns a row of times, and each layout's ratio to `virtio-queue`.
fn compare(mode: &str, contenders: &[(&str, Run); 3], descriptors: u64) -> (String, [Ratio; 2]) {
    const REQUESTS: u64 = 200_000;
    const ROUNDS: usize = 31;
    let mut rates = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (rates, (_, run)) in rates.iter_mut().zip(contenders) {
            rates.push(REQUESTS as f64 / run(descriptors, REQUESTS).as_secs_f64());
        }
    }
    let ratios = [0, 1].map(|index| {
        let work = format!("Ring: {}, {mode}, chains of {descriptors}", contenders[index].0);
        let goal = if mode == ONE_THREAD { Goal::AtLeast(3.0) } else { Goal::Higher };
        Ratio::of_rounds(&work, VirtioQueue::NAME, [&rates[index], &rates[2]], goal)
    });
    let [packed, split, plain] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        1e9 / rates[ROUNDS / 2]
    });
    (format!("| {mode} | {descriptors} | {packed:.1} | {split:.1} | {plain:.1} |\n"), ratios)
}

fn main() {
    let modes = [
        (ONE_THREAD, contenders!(one_thread)),
        ("two threads", contenders!(two_threads)),
        ("streaming", contenders!(streaming)),
    ];
    let mut criterion = ringlet_benches::criterion();
    let mut table = String::from(
        "| Mode | Descriptors | packed | split | virtio-queue |\n| --- | --- | --- | --- | --- |\n",
    );
    let mut ratios = Vec::new();
    for (mode, contenders) in &modes {
        let mut group = criterion.benchmark_group(*mode);
        group.throughput(Throughput::Elements(1));
        for descriptors in CHAIN_LENGTHS {
            let mut is_selected = false;
            for (name, run) in contenders {
                group.bench_function(BenchmarkId::new(*name, descriptors), |bencher| {
                    is_selected = true;
                    bencher.iter_custom(|requests| run(descriptors, requests));
                });
            }
            if is_selected {
                let (row, more) = compare(mode, contenders, descriptors);
                table += &row;
                ratios.extend(more);
            }
        }
    }
    criterion.final_summary();
    println!("\nNanoseconds a request, native, medians.\n\n{table}");
    let directory = report_directory(env!("CARGO_TARGET_TMPDIR").as_ref());
    ringlet_benches::save(&directory, "virtqueue", "native", &ratios);
}
