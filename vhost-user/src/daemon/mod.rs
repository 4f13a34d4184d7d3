//! What the daemons' programs share: options, signals, the log and the loop over front ends.

mod endpoint;
pub mod sandbox;

use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
pub use endpoint::Endpoint;
use ringlet_devices::{DEFAULT_POLL, Device, warn_limited};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::backend::{Backend, JournalFile};

/// The options of every daemon.
#[derive(clap::Args)]
pub struct Options {
    /// Listen for a VMM at this Unix socket
    #[arg(long, alias = "socket", value_name = "PATH", required_unless_present = "fd")]
    socket_path: Option<PathBuf>,
    /// Use this inherited socket instead, either listening or connected
    #[arg(long, value_name = "N", conflicts_with = "socket_path")]
    fd: Option<RawFd>,
    /// The longest to poll a busy queue before sleeping [default: 50, or 0 on a single CPU]
    #[arg(long, value_name = "MICROSECONDS", value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    poll_us: Option<u64>,
    /// Describe this daemon in JSON, and exit
    #[arg(long)]
    print_capabilities: bool,
}

impl Options {
    /// Opens the socket that the options name.
    pub fn endpoint(&self) -> Result<Endpoint> {
        match (&self.socket_path, self.fd) {
            (Some(path), _) => Endpoint::listen(path),
            (None, fd) => Endpoint::inherit(fd.expect("clap requires one of the two")),
        }
    }

    /// A back end for `device`, with its journal at `journal` if given.
    pub fn backend(
        &self,
        device: impl Device + 'static,
        journal: Option<&Path>,
    ) -> Result<Backend> {
        let open = |path: &Path| {
            let journal = JournalFile::open(path, device.queue_sizes().len()).map(Arc::new);
            journal.with_context(|| format!("can't use {} as the journal", path.display()))
        };
        Ok(Backend {
            journal: journal.map(open).transpose()?,
            poll: self.poll_us.map_or(*DEFAULT_POLL, Duration::from_micros),
            device: Arc::new(device),
        })
    }
}

/// A socket that becomes readable when the daemon is to stop, and its other end.
pub struct Stop(UnixStream, UnixStream);

impl Stop {
    fn on_signals() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(Self(reader, writer))
    }

    /// Serves one front end after another at each endpoint, until a signal comes or one of the
    /// endpoints can have no more.
    pub fn serve<const N: usize>(&self, services: [(Endpoint, Backend); N]) -> Result<()> {
        thread::scope(|scope| {
            let threads = services.map(|(endpoint, backend)| {
                scope.spawn(move || {
                    let outcome = self.serve_one(endpoint, &backend);
                    (&self.1).write_all(b"!")?;
                    outcome
                })
            });
            threads.into_iter().try_for_each(|it| it.join().expect("the thread does not panic"))
        })
    }

    fn serve_one(&self, mut endpoint: Endpoint, backend: &Backend) -> Result<()> {
        while let Some(connection) = endpoint.accept(self.0.as_fd()).context("can't accept")? {
            match backend.serve(connection, self.0.as_fd()) {
                Err(error) if endpoint.listens() => warn_limited!("dropped a front end: {error}"),
                outcome => outcome.context("dropped the front end")?,
            }
        }
        Ok(())
    }
}

/// Runs a daemon. `capabilities` is the JSON that `--print-capabilities` prints.
pub fn main<A: clap::Parser>(capabilities: &str, run: fn(A, &Stop) -> Result<()>) -> ExitCode {
    // The protocol's conventions have this option override all others, valid or not.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        return u8::from(writeln!(io::stdout(), "{capabilities}").is_err()).into();
    }
    let mut command = A::command().version(env!("CARGO_PKG_VERSION"));
    let matches = command.get_matches_mut();
    let arguments = A::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let name = command.get_name().to_owned();
    drop((command, matches));

    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).init();
    // Guests' open files and connections are this process's descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let stop = Stop::on_signals().context("can't catch signals");
    match stop.and_then(|stop| run(arguments, &stop)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{name}: {error:#}");
            ExitCode::FAILURE
        }
    }
}
