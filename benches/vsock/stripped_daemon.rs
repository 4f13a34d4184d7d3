//! The vsock daemon with only some of its optimizations, to show what each one adds.

use std::process::ExitCode;

use ringlet_devices::vsock::{Optimizations, Options, Vsock};
use ringlet_vhost_user::daemon::{self, Server};

pub const ROLE: &str = "--optimizations";

#[derive(clap::Parser)]
struct Arguments {
    #[arg(long)]
    optimizations: usize,
    #[command(flatten)]
    daemon: daemon::Options,
}

fn run(
    Arguments { optimizations: count, daemon }: Arguments,
    server: &Server,
) -> anyhow::Result<()> {
    let optimizations = Optimizations {
        lazy_credit: count > 0,
        gathered_writes: count > 1,
        scattered_reads: count > 2,
    };
    let options = Options { socket: Some("vsock".into()), optimizations, ..Options::default() };
    let rules = options.rules();
    let device = Vsock::new(3, options)?;
    server.serve_within(rules, [(daemon.endpoint()?, daemon.backend(device, None)?)])
}

pub fn main() -> ExitCode {
    daemon::main("", |arguments| &arguments.daemon, run)
}
