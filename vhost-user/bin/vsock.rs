//! The socket daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ringlet_devices::vsock::Vsock;
use ringlet_vhost_user::daemon::{self, Stop};

/// Joins a guest's vsock to Unix sockets, for a VMM over vhost-user.
#[derive(clap::Parser)]
#[command(name = "ringlet-vhost-vsock")]
struct Arguments {
    #[command(flatten)]
    daemon: daemon::Options,
    /// The guest's address
    #[arg(long, value_name = "CID", default_value_t = 3, value_parser = clap::value_parser!(u32).range(3..i64::from(u32::MAX)))]
    guest_cid: u32,
    /// Where the host's programs send `CONNECT <port>`; the guest reaches port N at PATH_N
    #[arg(long, value_name = "PATH")]
    uds_path: PathBuf,
}

fn run(Arguments { daemon, guest_cid, uds_path }: Arguments, stop: &Stop) -> Result<()> {
    let endpoint = daemon.endpoint()?;
    let device = Vsock::new(guest_cid, Some(&uds_path))
        .with_context(|| format!("can't listen at {}", uds_path.display()))?;
    stop.serve([(endpoint, daemon.backend(device, None)?)])
}

fn main() -> ExitCode {
    daemon::main(r#"{"type": "vsock"}"#, run)
}
