//! Seeded reads, writes, truncations, holes and mappings of one file, compared with a model of its
//! contents.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::programs::{Mapping, create};

const STEPS: usize = 400;
/// All operations are near the starts of this many DAX chunks. A small window has half as many.
const CHUNKS: u64 = 16;
const CHUNK: u64 = 2 << 20;
const RADIUS: u64 = 12_000;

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
    regions: BTreeMap<u64, Vec<u8>>,
}

impl Model {
    fn check_region(&self, start: u64, file: &File) {
        let expected =
            &self.regions[&start][..self.len.saturating_sub(start).min(2 * RADIUS) as usize];
        let mut found = vec![1; expected.len()];
        file.read_exact_at(&mut found, start).unwrap();
        assert!(found == expected, "the bytes from {start} differ");
    }

    pub fn check(&self, file: &File) {
        assert_eq!(file.metadata().unwrap().len(), self.len);
        for &start in self.regions.keys() {
            self.check_region(start, file);
        }
    }

    fn truncate(&mut self, len: u64) {
        self.len = len;
        for (start, bytes) in &mut self.regions {
            bytes[len.saturating_sub(*start).min(2 * RADIUS) as usize..].fill(0);
        }
    }

    /// Performs a random operation on the model, and on the file if there is one.
    fn step(&mut self, random: &mut Random, file: &mut Option<File>) {
        let start = (random.below(CHUNKS) * CHUNK).saturating_sub(RADIUS);
        let skip = random.below(RADIUS);
        let len = 1 + random.below(RADIUS);
        let offset = start + skip;
        let seed = random.below(256) as u8;
        let data: Vec<_> = (0..len).map(|index| (index % 251) as u8 ^ seed).collect();
        let region = self.regions.entry(start).or_insert(vec![0; 2 * RADIUS as usize]);
        let bytes = &mut region[skip as usize..][..len as usize];
        let is_inside = offset + len <= self.len;
        match random.below(20) {
            0 => {
                if let Some(file) = file.as_ref() {
                    file.set_len(offset).unwrap();
                }
                self.truncate(offset);
            }
            1 => *file = file.take().map(|_| create("file")),
            2 | 3 if is_inside => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                if let Some(file) = file.as_ref() {
                    fallocate(file, punch, offset, len).unwrap();
                }
                bytes.fill(0);
            }
            4..=6 if is_inside => {
                if let Some(file) = file.as_ref() {
                    Mapping::new(file).write(offset, &data);
                }
                bytes.copy_from_slice(&data);
            }
            7..=9 if is_inside => {
                let found = file.as_ref().map(|file| Mapping::new(file).read(offset, len));
                assert!(
                    found.is_none_or(|found| found == bytes),
                    "the mapped bytes from {offset} differ"
                );
            }
            10..=13 => {
                if let Some(file) = file {
                    self.check_region(start, file);
                }
            }
            _ => {
                if let Some(file) = file.as_ref() {
                    file.write_all_at(&data, offset).unwrap();
                }
                bytes.copy_from_slice(&data);
                self.len = self.len.max(offset + len);
            }
        }
    }
}

fn play(mut file: Option<File>) -> Model {
    let mut model = Model::default();
    let mut random = Random(1);
    for _ in 0..STEPS {
        model.step(&mut random, &mut file);
    }
    if let Some(file) = file.as_ref() {
        model.check(file);
    }
    model
}

/// In a guest: takes all steps on `file`.
pub fn main() {
    play(Some(create("file")));
}

/// What the file must hold afterwards.
pub fn expected() -> Model {
    play(None)
}
