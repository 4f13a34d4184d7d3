//! The files and the CPUs that all comparisons share.

use std::fs::{self, File};
use std::io::Write;

use ringlet_test_driver::cpus;
use tempfile::TempDir;

/// The size of a read.
pub const PAGE: u32 = 4096;
/// The size of the file `data`, in pages. Each is filled with its own offset.
const PAGES: u64 = 1 << 16;
/// How many empty files the directory `many` has.
pub const FILES: u64 = 1000;

pub struct Host {
    /// Each server runs in a directory of its own below this one, which has `files`.
    pub directory: TempDir,
    /// The load generator's CPU.
    pub load_cpu: usize,
    /// All other CPUs. Every server gets the same ones.
    pub server_cpus: Vec<usize>,
}

impl Host {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let (load_cpu, server_cpus) = cpus::first_and_others();
        let files = directory.path().join("files");
        for name in ["many", "new"] {
            fs::create_dir_all(files.join(name)).unwrap();
        }
        for index in 0..FILES {
            fs::write(files.join(format!("many/{index:04}")), "").unwrap();
        }
        let mut data = File::create(files.join("data")).unwrap();
        for offset in (0..PAGES).map(|page| page * u64::from(PAGE)) {
            data.write_all(&offset.to_le_bytes().repeat(PAGE as usize / 8)).unwrap();
        }
        fs::copy(files.join("data"), files.join("scratch")).unwrap();
        // Otherwise the kernel would write these files back in the middle of a measurement.
        rustix::fs::syncfs(data).unwrap();
        Self { directory, load_cpu, server_cpus }
    }

    pub fn describe(&self) -> String {
        format!(
            "Native, on {}. The load has one CPU, and each server has {}.",
            cpus::model(),
            self.server_cpus.len()
        )
    }
}

/// Random numbers that are the same in every run.
#[derive(Default)]
pub struct Random(u64);

impl Random {
    /// The offset of a page of `data`.
    pub fn offset(&mut self) -> u64 {
        self.below(PAGES) * u64::from(PAGE)
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) % limit
    }
}
