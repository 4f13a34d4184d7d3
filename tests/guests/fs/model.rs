//! Seeded reads, writes, truncations, holes and mappings of one file, beside what it should hold.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::programs::{Mapping, create};

const STEPS: usize = 400;
/// All happens around the starts of chunks, of which a small DAX window has half as many.
const CHUNKS: u64 = 16;
const CHUNK: u64 = 2 << 20;
const REACH: u64 = 12_000;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }
}

#[derive(Default)]
pub struct Model {
    len: u64,
    /// The bytes around the start of each chunk, by the offset of the first.
    spots: BTreeMap<u64, Vec<u8>>,
}

impl Model {
    fn check_spot(&self, start: u64, file: &File) {
        let expected =
            &self.spots[&start][..self.len.saturating_sub(start).min(2 * REACH) as usize];
        let mut found = vec![1; expected.len()];
        file.read_exact_at(&mut found, start).unwrap();
        assert!(found == expected, "the bytes from {start} differ");
    }

    pub fn check(&self, file: &File) {
        assert_eq!(file.metadata().unwrap().len(), self.len);
        self.spots.keys().for_each(|&start| self.check_spot(start, file));
    }

    fn truncate(&mut self, len: u64) {
        self.len = len;
        for (start, bytes) in &mut self.spots {
            bytes[len.saturating_sub(*start).min(2 * REACH) as usize..].fill(0);
        }
    }

    /// Takes a step, and takes it on the file too if there is one.
    fn step(&mut self, random: &mut Random, file: &mut Option<File>) {
        let start = (random.below(CHUNKS) * CHUNK).saturating_sub(REACH);
        let (skip, len) = (random.below(REACH), 1 + random.below(REACH));
        let (offset, seed) = (start + skip, random.below(256) as u8);
        let data: Vec<_> = (0..len).map(|index| (index % 251) as u8 ^ seed).collect();
        let spot = self.spots.entry(start).or_insert(vec![0; 2 * REACH as usize]);
        let (bytes, is_inside) =
            (&mut spot[skip as usize..][..len as usize], offset + len <= self.len);
        match random.below(20) {
            0 => {
                file.iter().for_each(|file| file.set_len(offset).unwrap());
                self.truncate(offset);
            }
            1 => *file = file.take().map(|_| create("file")),
            2 | 3 if is_inside => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                file.iter().for_each(|file| fallocate(file, punch, offset, len).unwrap());
                bytes.fill(0);
            }
            4..=6 if is_inside => {
                file.iter().for_each(|file| Mapping::new(file).write(offset, &data));
                bytes.copy_from_slice(&data);
            }
            7..=9 if is_inside => {
                let found = file.as_ref().map(|file| Mapping::new(file).read(offset, len));
                assert!(
                    found.is_none_or(|it| it == bytes),
                    "the mapped bytes from {offset} differ"
                );
            }
            10..=13 => file.iter().for_each(|file| self.check_spot(start, file)),
            _ => {
                file.iter().for_each(|file| file.write_all_at(&data, offset).unwrap());
                bytes.copy_from_slice(&data);
                self.len = self.len.max(offset + len);
            }
        }
    }
}

fn play(mut file: Option<File>) -> Model {
    let (mut model, mut random) = (Model::default(), Random(1));
    (0..STEPS).for_each(|_| model.step(&mut random, &mut file));
    file.iter().for_each(|file| model.check(file));
    model
}

/// In a guest: takes all steps on `file`.
pub fn main() {
    play(Some(create("file")));
}

/// What the file must hold afterwards.
pub fn outcome() -> Model {
    play(None)
}
