//! Repeats requests that failed for a passing reason.

use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use ureq::http::{Response, header};

use crate::error::fail;
use crate::progress::{Progress, Report};

const MAX_RETRIES: u32 = 4;
/// It doubles with each retry.
const FIRST_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(120);

/// Whether the connection broke or stalled. One that was refused would be refused again.
pub fn is_transient(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof
    )
}

pub fn is_transient_status(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502..=504)
}

/// The delay in a `Retry-After` header, which has either seconds or a date.
pub fn requested_delay<T>(response: &Response<T>) -> Option<Duration> {
    let text = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let time = httpdate::parse_http_date(text).ok()?;
        Some(time.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

pub struct Retries<'a> {
    count: u32,
    report: Report<'a>,
}

impl<'a> Retries<'a> {
    pub fn new(report: Report<'a>) -> Self {
        Self { count: 0, report }
    }

    /// Waits until the next try, or returns the `error` if there is to be none.
    pub fn wait(&mut self, error: io::Error, requested: Option<Duration>) -> io::Result<()> {
        let delay = requested.unwrap_or(FIRST_DELAY * 2u32.pow(self.count));
        if delay > MAX_DELAY {
            fail!("{error}; try again in {} minutes, as it asks", delay.as_secs().div_ceil(60));
        }
        if self.count == MAX_RETRIES {
            fail!("{error}, in each of {} tries; try again later", MAX_RETRIES + 1);
        }
        self.count += 1;
        tracing::debug!("retrying in {delay:?}: {error}");
        (self.report)(Progress::Retrying { delay });
        std::thread::sleep(delay);
        Ok(())
    }
}
