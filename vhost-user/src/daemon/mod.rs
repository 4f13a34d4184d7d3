//! The four daemons, and what they share: options, signals, the log and the loop that accepts
//! frontends.

pub mod blk;
mod endpoint;
pub mod fs;
mod fs_sandbox;
pub mod net;
mod rate_limit;
pub mod vsock;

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
use ringlet_devices::roles::confine_process;
use ringlet_devices::{DEFAULT_POLL, Device};
use ringlet_program::log::{self, Log};
use ringlet_sandbox::{Rule, syscalls};
use ringlet_sys::warn_limited;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::backend::{Backend, JournalFile};

/// The system calls of a daemon's main threads, which start all of its workers.
const SYSCALLS: &[&syscalls::Group] = {
    use syscalls::*;
    &[
        &BASIC,
        &THREADS,
        &FILE_IO,
        &IO_URING,
        &TAP,
        &MESSAGES,
        &UNIX_SOCKETS,
        &INOTIFY,
        &FILES,
        &PROCESS,
    ]
};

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
    /// Leave system calls and paths unrestricted
    #[arg(long)]
    pub no_sandbox: bool,
    #[command(flatten)]
    log: Log,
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

    /// A backend for `device`, with a journal at the path `journal` if there is one.
    pub fn backend(
        &self,
        device: impl Device + 'static,
        journal: Option<&Path>,
    ) -> Result<Backend> {
        let open = |path| open_journal(path, device.queue_sizes().len());
        Ok(Backend {
            journal: journal.map(open).transpose()?,
            poll: self.poll_us.map_or(*DEFAULT_POLL, Duration::from_micros),
            device: Arc::new(device),
        })
    }
}

/// Opens or creates the journal of a device that has `queues` virtqueues.
pub fn open_journal(path: &Path, queues: usize) -> Result<Arc<JournalFile>> {
    let journal = JournalFile::open(path, queues).map(Arc::new);
    journal.with_context(|| format!("can't use {} as the journal", path.display()))
}

/// Runs a daemon's backends until SIGINT or SIGTERM.
pub struct Server {
    /// Becomes readable when the daemon is to stop.
    stop: UnixStream,
    stopper: UnixStream,
    is_sandboxed: bool,
}

impl Server {
    fn new(is_sandboxed: bool) -> io::Result<Self> {
        let (stop, stopper) = UnixStream::pair()?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, stopper.try_clone()?)?;
        }
        Ok(Self { stop, stopper, is_sandboxed })
    }

    /// Enters the sandbox, and serves one frontend after another at each endpoint. Returns after a
    /// signal, or when an endpoint that is a single connection has been served.
    pub fn serve<const N: usize>(&self, services: [(Endpoint, Backend); N]) -> Result<()> {
        self.serve_within(Vec::new(), services)
    }

    /// Like [`serve`](Self::serve), for devices that must still open the paths that `rules` allow.
    pub fn serve_within<const N: usize>(
        &self,
        mut rules: Vec<Rule>,
        services: [(Endpoint, Backend); N],
    ) -> Result<()> {
        for (endpoint, backend) in &services {
            if let Some(socket) = &endpoint.file {
                rules.push(Rule::to_remove(socket.path()));
            }
            if let Some(journal) = &backend.journal {
                rules.push(Rule::to_remove(journal.path()));
            }
        }
        if self.is_sandboxed {
            confine_process(SYSCALLS, Some(&rules))?;
        }
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (endpoint, backend) in services {
                let serve = move || {
                    let outcome = self.serve_one(endpoint, &backend);
                    self.stop_all()?;
                    outcome
                };
                match thread::Builder::new().spawn_scoped(scope, serve) {
                    Ok(thread) => threads.push(thread),
                    Err(error) => {
                        return self.stop_all().and(Err(error)).context("can't start a thread");
                    }
                }
            }
            threads.into_iter().try_for_each(|thread| thread.join().expect("a panic exits"))
        })
    }

    fn stop_all(&self) -> io::Result<()> {
        (&self.stopper).write_all(b"!")
    }

    fn serve_one(&self, mut endpoint: Endpoint, backend: &Backend) -> Result<()> {
        while let Some(connection) = endpoint.accept(self.stop.as_fd()).context("can't accept")? {
            match backend.serve(connection, self.stop.as_fd()) {
                Err(error) if endpoint.listens() => warn_limited!("dropped a front end: {error}"),
                outcome => outcome.context("dropped the front end")?,
            }
        }
        Ok(())
    }
}

/// Runs a daemon. `capabilities` is the JSON that `--print-capabilities` prints.
pub fn main<A: clap::Parser>(
    capabilities: &str,
    options: fn(&A) -> &Options,
    run: fn(A, &Server) -> Result<()>,
) -> ExitCode {
    // By vhost-user's conventions for backend programs, this option overrides all others, even
    // invalid ones.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        return u8::from(writeln!(io::stdout(), "{capabilities}").is_err()).into();
    }
    let arguments = ringlet_program::parse().unwrap_or_else(|error| error.exit());
    let &Options { log, no_sandbox, .. } = options(&arguments);
    log.start(tracing_subscriber::fmt::format().with_target(false));
    // Clean nothing up after a panic: as after a crash, the restarted daemon recovers from the
    // journal.
    ringlet_program::handle_faults(A::command().get_name(), 1, || ());
    ringlet_program::raise_fd_limit();
    let server = Server::new(!no_sandbox).context("can't catch signals");
    match server.and_then(|server| run(arguments, &server)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::fail(A::command().get_name(), &error);
            ExitCode::FAILURE
        }
    }
}
