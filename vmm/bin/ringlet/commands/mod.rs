//! A module for each subcommand. Its `run` returns the status to exit with.

pub mod ctl;
pub mod doctor;
pub mod emulate;
pub mod image;
pub mod kernel;
pub mod run;
mod top;
pub mod vfio;
pub mod vm;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use ringlet::options::read_json;
use serde_json::Value;

/// Reads a config file, or standard input for `-`, and hands its JSON to `convert`.
fn read_config<T>(path: &Path, convert: fn(Value) -> ringlet::Result<T>) -> Result<T> {
    let read = || -> Result<T> {
        let json = if path == "-" { read_json(io::stdin()) } else { read_json(File::open(path)?) };
        Ok(convert(json?)?)
    };
    read().with_context(|| format!("can't use {} as the configuration", path.display()))
}
