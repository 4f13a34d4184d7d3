//! The workloads, which run in the guest and report on its console.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use ringlet_bench_support::files::make_initramfs;

pub const ROLE: &str = "--guest";

pub const TOUCH_AND_FREE: &str = "touch-and-free";
pub const ANONYMOUS_FAULTS: &str = "anonymous-faults";
pub const FILE_FAULTS: &str = "file-faults";
pub const READ_ROOT: &str = "read-root";

/// Distinguishes the workload's lines from the kernel's.
pub const PREFIX: &str = "> ";
pub const TOUCHED_MIB: usize = 1024;
pub const ROOT_FILES: usize = 120;
const FAULT_BYTES: usize = 128 << 20;
/// Long enough for several passes of free page reporting.
const FAULT_TIME: Duration = Duration::from_secs(4);

/// Returns a kernel and an initramfs.
pub fn prepare(directory: &Path, is_stock: bool) -> (PathBuf, PathBuf) {
    let kernel = match is_stock {
        true => ringlet::kernel::distribution().unwrap(),
        false => ringlet_kernel::build(None, |_| {}).unwrap(),
    };
    let modules = ringlet_kernel::modules(&kernel, &["virtio_pci", "virtio_balloon"]);
    let modules = modules.unwrap().unwrap_or_default();
    let load = |file: &PathBuf| format!("insmod /files/{}\n", file.file_name().unwrap().display());
    let init = modules.iter().map(load).collect::<String>() + include_str!("init.sh");
    (kernel, make_initramfs(directory, &init, &modules))
}

/// Makes a private mapping, and writes to each of its pages.
fn touch(len: usize, file: Option<&File>) -> MmapRegion {
    let source = file.map(|file| FileOffset::new(file.try_clone().unwrap(), 0));
    let flags = libc::MAP_PRIVATE | if file.is_some() { 0 } else { libc::MAP_ANONYMOUS };
    let region = MmapRegion::build(source, len, libc::PROT_READ | libc::PROT_WRITE, flags).unwrap();
    for offset in (0..len).step_by(4096) {
        region.as_volatile_slice().write_obj(1u8, offset).unwrap();
    }
    region
}

fn touch_and_free() {
    println!("{PREFIX}idle");
    sleep(Duration::from_secs(1));
    let memory = touch(TOUCHED_MIB << 20, None);
    println!("{PREFIX}touched");
    // Let any pending pass of free page reporting finish.
    sleep(Duration::from_secs(3));
    drop(memory);
    println!("{PREFIX}freed");
}

fn fault(file: Option<&File>) {
    drop(touch(FAULT_BYTES, file));
    let lacks_huge_pages =
        fs::read_to_string("/proc/vmstat").unwrap().contains("thp_fault_alloc 0");
    assert!(file.is_some() || !lacks_huge_pages, "the guest uses no huge pages");
    let start = Instant::now();
    let mut rounds = 0;
    while start.elapsed() < FAULT_TIME {
        drop(touch(FAULT_BYTES, file));
        rounds += 1;
    }
    println!("{PREFIX}{}", start.elapsed().as_secs_f64() * 1e3 / f64::from(rounds));
}

fn read_root() {
    let on_pmem = Path::new("/dev/pmem0").exists();
    let (device, options) = if on_pmem { ("/dev/pmem0", c"dax") } else { ("/dev/vda", c"") };
    mount(device, "/mnt", "ext4", MountFlags::RDONLY, options).unwrap();
    for index in 0..ROOT_FILES {
        let mut file = File::open(format!("/mnt/{index}")).unwrap();
        assert_eq!(io::copy(&mut file, &mut io::sink()).unwrap(), 1 << 20);
    }
    println!("{PREFIX}read");
}

pub fn main(work: &str) {
    // Wait until the guest has reported the pages that its boot freed.
    sleep(Duration::from_secs(if work == TOUCH_AND_FREE { 15 } else { 3 }));
    match work {
        TOUCH_AND_FREE => touch_and_free(),
        ANONYMOUS_FAULTS => fault(None),
        FILE_FAULTS => {
            fs::write("/file", vec![0; FAULT_BYTES]).unwrap();
            fault(Some(&File::open("/file").unwrap()));
        }
        _ => read_root(),
    }
    sleep(Duration::MAX);
}
