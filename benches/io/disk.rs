//! Direct I/O in a guest, on an image that is in the host's memory.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};
use ringlet_bench_support::files::shell;
use ringlet_bench_support::machine::{DISK, Image, Machine};

use crate::Timer;

pub const WORK: [&str; 6] = [
    "4 KiB random reads at depth 1, thousands/s",
    "4 KiB random reads at depth 32, thousands/s",
    "4 KiB random writes at depth 1, thousands/s",
    "4 KiB random writes at depth 32, thousands/s",
    "1 MiB sequential reads, MiB/s",
    "1 MiB sequential writes, MiB/s",
];
const JOBS: [Job; WORK.len()] = [
    Job { writes: false, size: PAGE, depth: 1, count: 2000 },
    Job { writes: false, size: PAGE, depth: 32, count: 6000 },
    Job { writes: true, size: PAGE, depth: 1, count: 2000 },
    Job { writes: true, size: PAGE, depth: 32, count: 6000 },
    Job { writes: false, size: MIB, depth: 1, count: IMAGE_SIZE / MIB },
    Job { writes: true, size: MIB, depth: 1, count: IMAGE_SIZE / MIB },
];
/// Time for the host to read its counters between jobs.
const PAUSE: Duration = Duration::from_millis(100);
const PAGE: usize = 4096;
const MIB: usize = 1 << 20;
const IMAGE_SIZE: usize = 64 * MIB;

#[derive(Clone, Copy)]
struct Job {
    writes: bool,
    size: usize,
    depth: usize,
    count: usize,
}

/// Aligned for direct I/O. Each page of the image starts with its own offset.
#[derive(Clone)]
#[repr(C, align(4096))]
struct Page([u64; PAGE / 8]);

impl Job {
    /// Small requests stride through the image, so that no two can be merged.
    fn offset(self, request: usize) -> u64 {
        let stride = if self.size == PAGE { 7919 } else { 1 };
        (request * stride * self.size % IMAGE_SIZE) as u64
    }

    /// Keeps `depth` requests in flight, like fio's io_uring engine with batches.
    fn run(self, ring: &mut IoUring, disk: &File, pages: &mut [Page]) {
        let mut buffers: Vec<_> = pages.chunks_mut(self.size / PAGE).take(self.depth).collect();
        let mut free: Vec<_> = (0..self.depth).collect();
        let mut offsets = vec![0; self.depth];
        let mut submitted = 0;
        while submitted < self.count || free.len() < self.depth {
            while submitted < self.count
                && let Some(index) = free.pop()
            {
                offsets[index] = self.offset(submitted);
                let entry =
                    self.entry(disk, buffers[index], offsets[index]).user_data(index as u64);
                // SAFETY: the buffer is left alone until its request has completed.
                #[allow(unsafe_code)]
                unsafe { ring.submission().push(&entry) }.unwrap();
                submitted += 1;
            }
            ring.submit_and_wait(1).unwrap();
            for completion in ring.completion() {
                let index = completion.user_data() as usize;
                assert_eq!(completion.result(), self.size as i32);
                assert_eq!(buffers[index][0].0[0], offsets[index], "the disk gave wrong data");
                free.push(index);
            }
        }
    }

    fn entry(self, disk: &File, buffer: &mut [Page], offset: u64) -> io_uring::squeue::Entry {
        let disk = types::Fd(disk.as_raw_fd());
        let len = self.size as u32;
        if !self.writes {
            return opcode::Read::new(disk, buffer.as_mut_ptr().cast(), len).offset(offset).build();
        }
        for (page, offset) in buffer.iter_mut().zip((offset..).step_by(PAGE)) {
            page.0[0] = offset;
        }
        opcode::Write::new(disk, buffer.as_ptr().cast(), len).offset(offset).build()
    }
}

/// Prints each job's nanoseconds. It takes no commands, since Cloud Hypervisor reads only a terminal.
pub fn guest() {
    let mut options = File::options();
    let disk =
        options.read(true).write(true).custom_flags(libc::O_DIRECT).open("/dev/vda").unwrap();
    let mut ring = IoUring::new(32).unwrap();
    let mut pages = vec![Page([1; PAGE / 8]); MIB / PAGE];
    println!("ready");
    for job in JOBS {
        thread::sleep(PAUSE);
        let start = Instant::now();
        job.run(&mut ring, &disk, &mut pages);
        println!("{} ns", start.elapsed().as_nanos());
    }
    thread::park();
}

pub fn measure(machine: Machine) {
    let mut image = vec![0; IMAGE_SIZE];
    for offset in (0..IMAGE_SIZE).step_by(PAGE) {
        image[offset..][..8].copy_from_slice(&offset.to_le_bytes());
    }
    fs::write("raw", image).unwrap();
    shell(&match machine.image {
        Image::Qcow2 => format!("qemu-img convert -O qcow2 raw {DISK}"),
        Image::Overlay => format!("qemu-img create -q -f qcow2 -F raw -b raw {DISK}"),
        Image::Raw => format!("mv raw {DISK}"),
    });
    let mut guest = machine.boot();
    let mut timer = Timer::new(&guest);
    for job in JOBS {
        let amount = if job.size == PAGE { job.count as f64 / 1e3 } else { job.count as f64 };
        timer.measure_in_guest(amount, || {
            Duration::from_nanos(guest.expect(" ns").split(' ').next().unwrap().parse().unwrap())
        });
    }
    timer.report();
}
