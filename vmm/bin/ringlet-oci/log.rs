//! The log, in the format that engines read from runc.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use ringlet_program::log::Format;
use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

static LOGS_TO_FILE: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Options {
    /// Append warnings and errors to this file [default: standard error]
    #[arg(long, value_name = "PATH")]
    log: Option<PathBuf>,
    /// The format of each line
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: Format,
    /// Log debug messages too
    #[arg(long)]
    debug: bool,
}

struct RuncFormat(Format);

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for RuncFormat {
    fn format_event(
        &self,
        context: &FmtContext<S, DefaultFields>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let mut time = String::new();
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        let level = match *event.metadata().level() {
            Level::WARN => "warning".into(),
            other => other.as_str().to_lowercase(),
        };
        match self.0 {
            Format::Text => writeln!(line, "ringlet-oci: {message}"),
            Format::Json => {
                writeln!(line, "{}", json!({ "level": level, "msg": message, "time": time }))
            }
        }
    }
}

impl Options {
    pub fn start(self) -> Result<()> {
        let log = tracing_subscriber::fmt()
            .log_internal_errors(false)
            .event_format(RuncFormat(self.log_format));
        let log = log.with_max_level(if self.debug { Level::DEBUG } else { Level::INFO });
        let Some(path) = self.log else {
            log.with_writer(io::stderr).init();
            return Ok(());
        };
        let file = File::options().create(true).append(true).open(&path);
        log.with_writer(file.with_context(|| format!("can't log to {}", path.display()))?).init();
        LOGS_TO_FILE.store(true, Relaxed);
        Ok(())
    }
}

/// Writes to both the log and standard error, since engines differ in where they look.
pub fn report_error(error: &anyhow::Error) {
    let text = ringlet_program::log::explain(error);
    tracing::error!("{text}");
    if LOGS_TO_FILE.load(Relaxed) || !tracing::dispatcher::has_been_set() {
        let _ = writeln!(io::stderr(), "ringlet-oci: {text}");
    }
}
