//! Keeps a guest from flooding the host's log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// Admits ten messages a minute.
#[derive(Default)]
pub struct LogThrottle(Mutex<Option<(Instant, u32)>>);

impl LogThrottle {
    /// A throttle that has admitted no message yet.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Whether a message at `now` may be logged.
    pub fn admits(&self, now: Instant) -> bool {
        let mut period = self.0.lock();
        period.take_if(|(start, _)| now.duration_since(*start) >= PERIOD);
        let (_, count) = period.get_or_insert((now, 0));
        *count = count.saturating_add(1);
        *count <= BURST
    }
}

/// `tracing::warn!` with a [`LogThrottle`] for each call site. Use it for any message that a guest
/// or a peer can cause.
#[macro_export]
macro_rules! warn_limited {
    ($($argument:tt)*) => {{
        static THROTTLE: $crate::LogThrottle = $crate::LogThrottle::new();
        if THROTTLE.admits(std::time::Instant::now()) {
            tracing::warn!($($argument)*);
        }
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admits_one_burst_per_period() {
        let limit = LogThrottle::new();
        let start = Instant::now();
        let admitted = |now| (0..100).filter(|_| limit.admits(now)).count();
        assert_eq!(admitted(start), 10);
        assert_eq!(admitted(start + PERIOD / 2), 0);
        assert_eq!(admitted(start + PERIOD), 10);
    }
}
