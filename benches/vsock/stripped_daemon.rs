//! The socket daemon with some of its optimizations, to show what each adds.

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
    let (rules, device) = (options.rules(), Vsock::new(3, options)?);
    server.serve_within(rules, [(daemon.endpoint()?, daemon.backend(device, None)?)])
}

pub fn main() -> ExitCode {
    daemon::main("", |it| &it.daemon, run)
}
