//! The log on standard error, for people or for machines.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::ValueEnum;
use rustix::io::Errno;
use tracing::Level;
use tracing_subscriber::fmt::FormatEvent;
use tracing_subscriber::fmt::format::DefaultFields;
use tracing_subscriber::registry::Registry;

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// How each line is written.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    /// For people
    #[default]
    Text,
    /// An object, with a timestamp, a level, a message and its fields
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Detail {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Default, clap::Args)]
#[allow(missing_docs, reason = "it would become the summary of each command with these flags")]
pub struct Log {
    /// The form of each line on standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: Format,
    /// The least that is worth a line
    #[arg(long, value_enum, value_name = "LEVEL", default_value_t)]
    log_level: Detail,
}

impl Log {
    /// Sends all events of `tracing` to standard error from now on.
    pub fn start(self, text: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static) {
        let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
        let log = log.with_max_level(match self.log_level {
            Detail::Error => Level::ERROR,
            Detail::Warn => Level::WARN,
            Detail::Info => Level::INFO,
            Detail::Debug => Level::DEBUG,
        });
        IS_JSON.store(self.log_format == Format::Json, Relaxed);
        match self.log_format {
            Format::Text => log.event_format(text).init(),
            Format::Json => log.json().flatten_event(true).with_target(false).init(),
        }
    }
}

/// An error with its causes, and with the remedy if a limit of the host is behind it.
pub fn explain(error: &anyhow::Error) -> String {
    let mut text = format!("{error:#}");
    // Any step can be the one that runs out, and most keep only the words of their cause.
    for (errno, remedy) in [
        (Errno::MFILE, "; raise the limit with `ulimit -n`, or LimitNOFILE= in a systemd unit"),
        (Errno::FBIG, "; raise the limit with `ulimit -f`, or LimitFSIZE= in a systemd unit"),
        (Errno::AGAIN, "; raise the limit on threads with `ulimit -u`, or the cgroup's pids.max"),
    ] {
        if text.contains(&io::Error::from(errno).to_string()) && !text.contains("`ulimit") {
            text += remedy;
        }
    }
    text
}

/// Says why the `program` ends.
pub fn fail(program: &str, error: &anyhow::Error) {
    let text = explain(error);
    match IS_JSON.load(Relaxed) {
        true => tracing::error!("{text}"),
        false => drop(writeln!(io::stderr(), "{program}: {text}")),
    }
}
