//! `ringlet doctor`.

mod host;
mod report;
mod self_test;

use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// Boot a guest, use each device, save and restore it, and print a report for a bug tracker
    #[arg(long)]
    self_test: bool,
    /// The guest kernel to try [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
}

pub fn run(Arguments { self_test, kernel }: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    if self_test { self_test::run(kernel) } else { host::examine(kernel) }
}
