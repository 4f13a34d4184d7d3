//! A program for the guest, which notices what a migration has lost.
//!
//! Devices fill its buffers, and it only ever reads them. So KVM logs no write to these pages, and they
//! arrive intact only if the device has logged its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Instant, SystemTime};

pub const FLAG: &str = "--migration-verifier";

const PAGE: usize = 4096;
const SLOTS: usize = 32;
const SLOT_PAGES: usize = 8;
/// One more than the slots, so that each read changes its slot.
const BLOCKS: usize = SLOTS + 1;

#[derive(Clone)]
#[repr(align(4096))]
struct Slot([u8; SLOT_PAGES * PAGE]);

/// Each byte of a block is the block's number, from 1.
pub fn write_patterns(paths: &[&str]) {
    let blocks = (1..=BLOCKS as u8).map(|number| [number; size_of::<Slot>()]);
    let pattern = Vec::from_iter(blocks).concat();
    paths.iter().for_each(|path| fs::write(path, &pattern).unwrap());
}

struct Reader {
    file: File,
    /// Each with the number that it must be full of.
    slots: Vec<(Slot, u8)>,
}

impl Reader {
    fn step(&mut self, step: usize) {
        let (Slot(bytes), number) = &mut self.slots[step % SLOTS];
        let is_intact = bytes.iter().step_by(PAGE / 2).all(|byte| byte == number);
        assert!(is_intact, "a write of the device behind {:?} is lost", self.file);
        let block = step % BLOCKS;
        self.file.read_exact_at(bytes, (block * size_of::<Slot>()) as u64).unwrap();
        *number = block as u8 + 1;
    }
}

/// Reads the patterns at `paths` until the file `/enough` exists. The last one has a `shared` or
/// an `exclusive` lock meanwhile.
pub fn main(lock: &str, paths: &[&str]) {
    let open = |path| Reader {
        file: File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap(),
        slots: vec![(Slot([0; _]), 0); SLOTS],
    };
    let mut readers: Vec<_> = paths.iter().map(open).collect();
    let locked = &readers.last().unwrap().file;
    if lock == "shared" { locked.lock_shared() } else { locked.lock() }.unwrap();
    let mut connection = TcpStream::connect("10.9.0.1:7000").unwrap();
    let mut clocks = (Instant::now(), SystemTime::now());
    for step in (0..).take_while(|_| !fs::exists("/enough").unwrap()) {
        readers.iter_mut().for_each(|reader| reader.step(step));
        let now = (Instant::now(), SystemTime::now());
        assert!(now.0 >= clocks.0 && now.1 >= clocks.1, "a clock has gone back");
        clocks = now;
        if step % SLOTS == 0 {
            let mut echo = [0; 8];
            connection.write_all(&step.to_le_bytes()).unwrap();
            connection.read_exact(&mut echo).unwrap();
            assert_eq!(echo, step.to_le_bytes());
            // The first mark after the last one's removal may follow an incomplete pass.
            let _ = fs::rename("/jobs/verifier.half", "/jobs/verifier");
            fs::write("/jobs/verifier.half", "").unwrap();
        }
    }
}
