//! The workloads, which run in the guest on the share at `/s`, and report on its console.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use ringlet_bench_support::files::make_initramfs;

pub const ROLE: &str = "--guest";

pub const BIG_FILE: &str = "big-file";
pub const STAT_WALK: &str = "stat-walk";
pub const SOURCE_TREE: &str = "source-tree";
pub const COMMON_FILE: &str = "common-file";

/// The lines before and after each piece of work. `END` is followed by the nanoseconds and the
/// work's name.
pub const BEGIN: &str = "begin";
pub const END: &str = "end ";
pub const DONE: &str = "done";

/// Each page of the file `data` begins with its own offset.
pub const PAGE: u64 = 4096;
const ACCESSES: usize = 20_000;
const WALKS: usize = 3;
/// Some of Linux's headers. The tree is small because each request takes milliseconds to emulate.
const TREE: [&str; 4] = ["linux/netfilter", "mtd", "rdma", "sound"];

/// Makes `tree.tar`.
pub fn pack_tree(directory: &Path) {
    let mut tar = Command::new("tar");
    tar.args(["-cf", "tree.tar", "--owner=0", "--group=0", "-C", "/usr/include"]).args(TREE);
    assert!(tar.current_dir(directory).status().unwrap().success(), "is libc6-dev installed?");
}

/// Returns a kernel and an initramfs.
pub fn prepare(directory: &Path, is_stock: bool) -> (PathBuf, PathBuf) {
    let kernel = match is_stock {
        true => ringlet::kernel::distribution().unwrap(),
        false => ringlet_kernel::build(None, |_| {}).unwrap(),
    };
    let drivers = ["virtio_pci", "virtiofs", "9pnet_virtio", "9p"];
    let mut files = ringlet_kernel::modules(&kernel, &drivers).unwrap().unwrap_or_default();
    let load = |file: &PathBuf| format!("insmod /files/{}\n", file.file_name().unwrap().display());
    let init = files.iter().map(load).collect::<String>() + include_str!("init.sh");
    files.push(directory.join("tree.tar"));
    pack_tree(directory);
    (kernel, make_initramfs(directory, &init, &files))
}

fn timed(name: &str, work: impl FnOnce()) {
    println!("{BEGIN}");
    let start = Instant::now();
    work();
    println!("{END}{} {name}", start.elapsed().as_nanos());
}

fn read_through(file: &File) {
    let mut buffer = vec![0; 1 << 20];
    for offset in (0..file.metadata().unwrap().len()).step_by(buffer.len()) {
        file.read_exact_at(&mut buffer, offset).unwrap();
        assert_eq!(buffer[..8], offset.to_le_bytes());
    }
}

fn big_file() {
    let file = File::open("data").unwrap();
    let len = file.metadata().unwrap().len();
    let mut state = 0u64;
    timed("first read", || read_through(&file));
    let mut check_pages = |read: &mut dyn FnMut(&mut [u8], u64)| {
        let mut page = [0; PAGE as usize];
        for _ in 0..ACCESSES {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let offset = (state >> 32) % (len / PAGE) * PAGE;
            read(&mut page, offset);
            assert_eq!(page[..8], offset.to_le_bytes());
        }
    };
    timed("random reads", || check_pages(&mut |page, at| file.read_exact_at(page, at).unwrap()));
    timed("mapped reads", || {
        let source = FileOffset::new(file, 0);
        let len = len as usize;
        let mapping = MmapRegion::<()>::build(Some(source), len, libc::PROT_READ, libc::MAP_SHARED);
        let mapping = mapping.unwrap();
        advise_random(&mapping);
        check_pages(&mut |page, at| {
            mapping.as_volatile_slice().read_slice(page, at as usize).unwrap()
        });
    });
}

/// Turns readahead off. Otherwise a server without DAX would be asked for each page's neighbours
/// too.
#[allow(unsafe_code)]
fn advise_random(mapping: &MmapRegion) {
    // SAFETY: the range is mapped, and this advice changes none of its bytes.
    let status =
        unsafe { libc::madvise(mapping.as_ptr().cast(), mapping.size(), libc::MADV_RANDOM) };
    assert_eq!(status, 0);
}

/// Lists each directory and calls `lstat` on each entry. Returns the paths of the files.
fn walk(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let files_below = |entry: fs::DirEntry| {
        if entry.metadata().unwrap().is_dir() { walk(&entry.path()) } else { vec![entry.path()] }
    };
    entries.flat_map(files_below).collect()
}

fn untar() {
    let mut tar = Command::new("/bin/busybox");
    assert!(tar.args(["tar", "-xf", "/files/tree.tar"]).status().unwrap().success());
    rustix::fs::sync();
}

fn source_tree() {
    let root = Path::new(".");
    let mut files = Vec::new();
    let drop_caches = || fs::write("/proc/sys/vm/drop_caches", "3").unwrap();
    timed("untar", untar);
    drop_caches();
    timed("walk", || files = walk(root));
    assert!(files.len() > 100);
    timed("read", || {
        assert!(files.iter().map(|path| fs::read(path).unwrap().len()).sum::<usize>() > 1 << 18)
    });
}

fn stat_walk() {
    let root = Path::new(".");
    let files = walk(root).len();
    assert!(files > 100);
    timed("stat walk", || {
        for _ in 0..WALKS {
            assert_eq!(walk(root).len(), files);
        }
    });
}

fn common_file() {
    println!("{BEGIN}");
    while !Path::new("data").exists() {
        sleep(Duration::from_millis(100));
    }
    read_through(&File::open("data").unwrap());
}

pub fn main(work: &str) {
    // The kernel is still busy with the rest of its boot.
    sleep(Duration::from_secs(2));
    match work {
        BIG_FILE => big_file(),
        STAT_WALK => stat_walk(),
        SOURCE_TREE => source_tree(),
        _ => common_file(),
    }
    println!("{DONE}");
    sleep(Duration::MAX);
}
