//! Keeps a guest from flooding the host's log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// Lets ten events a minute through.
#[derive(Default)]
pub struct LogThrottle(Mutex<Option<(Instant, u32)>>);

impl LogThrottle {
    /// A limit that has seen no event.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Whether an event at `now` may pass.
    pub fn admits(&self, now: Instant) -> bool {
        let mut period = self.0.lock();
        period.take_if(|(start, _)| now.duration_since(*start) >= PERIOD);
        let (_, count) = period.get_or_insert((now, 0));
        *count = count.saturating_add(1);
        *count <= BURST
    }
}

/// `tracing::warn!` with a [`LogThrottle`] per call site, for whatever a guest can provoke.
#[macro_export]
macro_rules! warn_limited {
    ($($argument:tt)*) => {{
        static LIMIT: $crate::LogThrottle = $crate::LogThrottle::new();
        if LIMIT.admits(std::time::Instant::now()) {
            tracing::warn!($($argument)*);
        }
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admits_one_burst_per_period() {
        let (limit, start) = (LogThrottle::new(), Instant::now());
        let admitted = |now| (0..100).filter(|_| limit.admits(now)).count();
        assert_eq!(admitted(start), 10);
        assert_eq!(admitted(start + PERIOD / 2), 0);
        assert_eq!(admitted(start + PERIOD), 10);
    }
}
