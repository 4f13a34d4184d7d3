//! The logs of the cluster's programs, which outlast the case.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use super::kubectl::kubectl;
use crate::support::*;

pub struct Logs(PathBuf);

impl Logs {
    pub fn new(directory: &str) -> Self {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(directory);
        fs::create_dir_all(&directory).unwrap();
        Self(directory)
    }

    pub fn create(&self, name: &str) -> File {
        File::create(self.0.join(format!("{name}.log"))).unwrap()
    }

    /// The control plane must outlive the result.
    pub fn report_on_failure(&self) -> FailureReport<'_> {
        FailureReport(&self.0)
    }
}

/// Prints the cluster's state if it is dropped in a panic.
pub struct FailureReport<'a>(&'a Path);

impl Drop for FailureReport<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        for line in ["get nodes,pods --output wide", "events --types Warning"] {
            let output = kubectl(line).feed(b"");
            eprintln!("{}{}", text(&output.stdout), text(&output.stderr));
        }
        eprintln!("The logs are in {}", self.0.display());
    }
}
