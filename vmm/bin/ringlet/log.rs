//! Shows the library's notices and warnings on standard error.

use std::fmt;

use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Formats an event as `ringlet: MESSAGE`, with a line ending that suits the terminal's mode.
pub struct PlainLine {
    pub is_on_stderr: bool,
}

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        line.write_str("ringlet: ")?;
        context.format_fields(line.by_ref(), event)?;
        line.write_str(if self.is_on_stderr && crate::terminal::is_raw() { "\r\n" } else { "\n" })
    }
}
