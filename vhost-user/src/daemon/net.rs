//! `ringlet-vhost-net`.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use ringlet_devices::net::{Counters, Link, MIN_MTU, Net, Sink, Tap, TapInterface, Wire};
use ringlet_sys::inherited_fd;

use crate::backend::Backend;
use crate::daemon::rate_limit::RateLimitFlags;
use crate::daemon::{self, Endpoint, Server};

/// Carries a guest's network frames, for a VMM over vhost-user.
#[derive(clap::Parser)]
#[command(name = "ringlet-vhost-net")]
struct Arguments {
    #[command(flatten)]
    daemon: daemon::Options,
    #[command(flatten)]
    link: LinkFlags,
    /// The number of receive and transmit queue pairs; each pair in use has a thread
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "tap_fd", value_parser = clap::value_parser!(u16).range(1..=128))]
    queue_pairs: u16,
    /// Drop larger packets for the guest, and give a named tap this MTU
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(i64::from(MIN_MTU)..))]
    mtu: Option<u16>,
    #[command(flatten)]
    rate_limit: RateLimitFlags,
    /// Where to record requests in flight, for a restart [default: SOCKET.journal]
    #[arg(long, value_name = "PATH")]
    journal: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct LinkFlags {
    /// Use this tap interface, creating it if it doesn't exist
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tap: Option<String>,
    /// Use these inherited tap file descriptors, one for each queue pair
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    tap_fd: Vec<RawFd>,
    /// Listen for a second VMM here, and connect the two guests back to back
    #[arg(long, value_name = "PATH", conflicts_with = "queue_pairs")]
    wire: Option<PathBuf>,
    /// Copy each frame out and drop it, and log the count on exit
    #[arg(long)]
    sink: bool,
    /// Send each frame back unchanged
    #[arg(long)]
    echo: bool,
}

impl Arguments {
    fn service(&self, endpoint: Endpoint, links: Vec<impl Link>) -> Result<(Endpoint, Backend)> {
        let journal = self.journal.clone().or(endpoint.journal_path());
        let limiters = [self.rate_limit.limiter(), self.rate_limit.limiter()];
        let device = Net::new(links, self.mtu).with_limiters(limiters);
        Ok((endpoint, self.daemon.backend(device, journal.as_deref())?))
    }
}

fn run(mut arguments: Arguments, server: &Server) -> Result<()> {
    let LinkFlags { tap, tap_fd, wire, sink, echo } = &arguments.link;
    let tap_fds = tap_fd.iter().map(|&number| inherited_fd(number)).collect::<Result<_, _>>()?;
    let endpoint = arguments.daemon.endpoint()?;
    let pairs = 0..arguments.queue_pairs;
    if let Some(name) = tap {
        let mut interface =
            TapInterface { name: name.clone(), mtu: arguments.mtu, ..Default::default() };
        let taps = Tap::open(&mut interface, pairs.len());
        let taps = taps.with_context(|| format!("can't use the tap {name:?}"))?;
        server.serve([arguments.service(endpoint, taps)?])
    } else if let Some(path) = wire {
        let [near, far] = Wire::pair()?;
        let far_endpoint = Endpoint::listen(path)?;
        let first = arguments.service(endpoint, vec![near])?;
        arguments.journal = None;
        server.serve([first, arguments.service(far_endpoint, vec![far])?])
    } else if *sink {
        let counters = Arc::<Counters>::default();
        let sinks = pairs.map(|_| Sink::new(counters.clone())).collect();
        server.serve([arguments.service(endpoint, sinks)?])?;
        let frames = counters.frames.load(Relaxed);
        let bytes = counters.bytes.load(Relaxed);
        tracing::info!("dropped {frames} frames of {bytes} bytes");
        Ok(())
    } else if *echo {
        let loops = pairs.map(|_| Wire::echo()).collect::<Result<_, _>>()?;
        server.serve([arguments.service(endpoint, loops)?])
    } else {
        let taps = Tap::adopt(tap_fds).context("can't use a descriptor as a tap")?;
        server.serve([arguments.service(endpoint, taps)?])
    }
}

/// Runs the program.
pub fn main() -> ExitCode {
    daemon::main(r#"{"type": "net"}"#, |arguments| &arguments.daemon, run)
}
