//! `ringlet-vhost-vsock`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use ringlet_devices::vsock::packet::SocketType;
use ringlet_devices::vsock::{Forward, Options, Vsock};

use crate::daemon::{self, Server};

/// Connects a guest's vsock to Unix sockets, for a VMM over vhost-user.
#[derive(clap::Parser)]
#[command(name = "ringlet-vhost-vsock")]
struct Arguments {
    #[command(flatten)]
    daemon: daemon::Options,
    /// The guest's context ID
    #[arg(long, value_name = "CID", default_value_t = 3, value_parser = clap::value_parser!(u32).range(3..i64::from(u32::MAX)))]
    guest_cid: u32,
    #[command(flatten)]
    sockets: Sockets,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Sockets {
    /// Where the host's programs send `CONNECT <port>`; the guest reaches port N at PATH_N
    #[arg(long, value_name = "PATH")]
    uds_path: Option<PathBuf>,
    /// Listen at PATH, and forward each client to the guest's PORT with no handshake
    #[arg(long, value_name = "PORT=PATH", value_parser = OsStringValueParser::new().try_map(parse_forward))]
    to_guest: Vec<(u32, PathBuf)>,
    /// Like --to-guest, with SOCK_SEQPACKET on both sides
    #[arg(long, value_name = "PORT=PATH", value_parser = OsStringValueParser::new().try_map(parse_forward))]
    seqpacket_to_guest: Vec<(u32, PathBuf)>,
    /// Forward the guest's connections to the host's PORT to the listener at PATH
    #[arg(long, value_name = "PORT=PATH", value_parser = OsStringValueParser::new().try_map(parse_forward))]
    to_host: Vec<(u32, PathBuf)>,
}

fn parse_forward(text: OsString) -> Result<(u32, PathBuf), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let port = parts.next().and_then(|port| port.to_str()?.parse().ok());
    let path = parts.next().filter(|path| !path.is_empty()).map(PathBuf::from);
    port.zip(path).ok_or("write a port and a path, as in 52=agent.sock")
}

impl From<Sockets> for Options {
    fn from(sockets: Sockets) -> Self {
        let to_guest = |pairs: Vec<_>, socket_type| {
            pairs.into_iter().map(move |(port, path)| Forward::ToGuest { path, port, socket_type })
        };
        let forwards = to_guest(sockets.to_guest, SocketType::Stream)
            .chain(to_guest(sockets.seqpacket_to_guest, SocketType::Seqpacket))
            .chain(sockets.to_host.into_iter().map(|(port, path)| Forward::ToHost { port, path }));
        Self { socket: sockets.uds_path, forwards: forwards.collect(), ..Self::default() }
    }
}

fn run(Arguments { daemon, guest_cid, sockets }: Arguments, server: &Server) -> Result<()> {
    let endpoint = daemon.endpoint()?;
    let options = Options::from(sockets);
    let rules = options.rules();
    let device = Vsock::new(guest_cid, options)?;
    server.serve_within(rules, [(endpoint, daemon.backend(device, None)?)])
}

/// Runs the program.
pub fn main() -> ExitCode {
    daemon::main(r#"{"type": "vsock"}"#, |arguments| &arguments.daemon, run)
}
