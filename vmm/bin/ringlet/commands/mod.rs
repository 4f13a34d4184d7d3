//! A module for each subcommand. Its `run` returns the status to exit with.

mod command_flags;
pub mod ctl;
pub mod doctor;
pub mod emulate;
mod environment;
pub mod image;
pub mod kernel;
pub mod machines;
mod migration;
pub mod run;
mod text;
mod top;
pub mod vfio;
pub mod vm;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use ringlet::options::read_json;
use ringlet_program::log::fail;
use serde_json::Value;

/// Goes on after a failure, as `rm` does. Returns the status to exit with.
fn for_each<T>(items: &[T], mut task: impl FnMut(&T) -> Result<()>) -> Result<u8> {
    let mut status = 0;
    for error in items.iter().filter_map(|item| task(item).err()) {
        fail("ringlet", &error);
        status = 1;
    }
    Ok(status)
}

/// Reads a config file, or standard input for `-`, and hands its JSON to `convert`.
fn read_config<T>(path: &Path, convert: fn(Value) -> ringlet::Result<T>) -> Result<T> {
    let read = || -> Result<T> {
        let json = if path == "-" { read_json(io::stdin()) } else { read_json(File::open(path)?) };
        Ok(convert(json?)?)
    };
    read().with_context(|| format!("can't use {} as the configuration", path.display()))
}
