//! The log on standard error, as text or as JSON.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::ValueEnum;
use rustix::io::Errno;
use tracing::Level;
use tracing_subscriber::fmt::format::DefaultFields;
use tracing_subscriber::fmt::{FormatEvent, MakeWriter};
use tracing_subscriber::registry::Registry;

static IS_JSON: AtomicBool = AtomicBool::new(false);
static IS_IN_FILE: AtomicBool = AtomicBool::new(false);

/// The format of each log line.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    /// For people
    #[default]
    Text,
    /// An object, with a timestamp, a level, a message and its fields
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Default, clap::Args)]
#[allow(missing_docs, reason = "it would become the summary of each command with these flags")]
pub struct Log {
    /// The format of log lines on standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: Format,
    /// The lowest severity to log
    #[arg(long, value_enum, value_name = "LEVEL", default_value_t)]
    log_level: LogLevel,
}

impl Log {
    /// The flags that give another process the same log.
    pub fn flags(self) -> [String; 2] {
        fn name(value: impl ValueEnum) -> String {
            value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
        }
        [
            format!("--log-format={}", name(self.log_format)),
            format!("--log-level={}", name(self.log_level)),
        ]
    }

    /// The same log, with everything in it.
    pub fn verbose(self) -> Self {
        Self { log_level: LogLevel::Debug, ..self }
    }

    /// Sends all events of `tracing` to standard error from now on.
    pub fn start(self, text: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static) {
        self.start_with(io::stderr, text);
    }

    /// Like [`start`](Self::start), for a file. A [failure](fail) also goes to standard error.
    pub fn start_in(
        self,
        file: File,
        text: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static,
    ) {
        IS_IN_FILE.store(true, Relaxed);
        self.start_with(file, text);
    }

    fn start_with(
        self,
        writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
        text: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static,
    ) {
        let log = tracing_subscriber::fmt().with_writer(writer).log_internal_errors(false);
        let log = log.with_max_level(match self.log_level {
            LogLevel::Error => Level::ERROR,
            LogLevel::Warn => Level::WARN,
            LogLevel::Info => Level::INFO,
            LogLevel::Debug => Level::DEBUG,
        });
        IS_JSON.store(self.log_format == Format::Json, Relaxed);
        match self.log_format {
            Format::Text => log.event_format(text).init(),
            Format::Json => log.json().flatten_event(true).with_target(false).init(),
        }
    }
}

/// Formats an error with its causes, and adds the remedy if a resource limit of the host caused it.
pub fn explain(error: &anyhow::Error) -> String {
    let mut text = format!("{error:#}");
    // Any step can hit a limit, and most errors keep only their cause's text, so match on the text.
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

/// Prints the error with which `program` is about to exit.
pub fn fail(program: &str, error: &anyhow::Error) {
    let text = explain(error);
    let (is_json, is_in_file) = (IS_JSON.load(Relaxed), IS_IN_FILE.load(Relaxed));
    if is_json || is_in_file {
        tracing::error!("{text}");
    }
    if !is_json || is_in_file {
        let _ = writeln!(io::stderr(), "{program}: {text}");
    }
}
