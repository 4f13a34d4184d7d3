//! One request at a time to each device that has no daemon, natively. `daemons` has the others.
//!
//! The driver waits for each interrupt, so these are round trips between two threads.

use std::fs::File;
use std::sync::Arc;

use criterion::Criterion;
use ringlet_devices::balloon::{self, Balloon};
use ringlet_devices::console::Console;
use ringlet_devices::pmem::Pmem;
use ringlet_devices::rng::Rng;
use ringlet_test_driver::Driver;
use ringlet_virtqueue::Layout;

const CONSOLE_OUTPUT: usize = 1;
const BALLOON_INFLATE: usize = 0;

fn measure(criterion: &mut Criterion, layout: Layout) {
    let features = layout.offered_features();
    let mut bench = |work: &str, request: &mut dyn FnMut() -> Vec<u8>| {
        let name = format!("{work}/{layout:?}");
        criterion.bench_function(&name, |bencher| bencher.iter(&mut *request));
    };

    let mut driver = Driver::start(&Rng::open("/dev/urandom".as_ref()).unwrap(), features);
    bench("Entropy: 64 B", &mut || driver.request(0, &[], &[64]));

    let null = Arc::new(File::create("/dev/null").unwrap());
    let mut driver = Driver::start(&Console::new(None, Some(null)), features);
    bench("Console: 4 KiB of output", &mut || {
        driver.request(CONSOLE_OUTPUT, &[&[b'.'; 4096]], &[])
    });

    let image = tempfile::tempfile().unwrap();
    let mut driver =
        Driver::start(&Pmem::new(1 << 32..1 << 33, move || image.sync_data()), features);
    bench("pmem: a flush of a clean image", &mut || driver.request(0, &[&[0; 4]], &[4]));

    let mut driver = Driver::with_features(&Balloon::new(Default::default()).unwrap(), features);
    let first_page = (driver.reserve().1 / balloon::PAGE) as u32;
    let pages: Vec<_> = (first_page..first_page + 256).flat_map(u32::to_le_bytes).collect();
    bench("Balloon: 256 pages in a row", &mut || driver.request(BALLOON_INFLATE, &[&pages], &[]));
}

fn main() {
    let mut criterion = ringlet_benches::criterion();
    for layout in [Layout::Packed, Layout::Split] {
        measure(&mut criterion, layout);
    }
    criterion.final_summary();
}
