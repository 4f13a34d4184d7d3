//! Decides when to stop the guest, and how much to slow it down until then.

use std::time::Duration;

/// What is left is not worth another round.
const NEGLIGIBLE: Duration = Duration::from_millis(1);
const MAX_THROTTLE_PERCENT: u32 = 99;
/// A round that is shorter than this shows the link's latency more than its bandwidth.
const MIN_SAMPLE_BYTES: u64 = 1 << 20;
/// A round that takes this long shows a slow link, however little it has sent.
const SLOW_ROUND: Duration = Duration::from_millis(100);

/// A pass over the memory that was dirty at its start.
#[derive(Clone, Copy)]
pub struct Round {
    /// How much it had to look at.
    pub dirty_bytes: u64,
    /// How much of that it sent. The rest was zeroes.
    pub sent_bytes: u64,
    pub time: Duration,
}

pub struct Precopy {
    downtime: Duration,
    /// The last round that tells the bandwidth.
    sample: Option<Round>,
    pub throttle_percent: u32,
}

impl Precopy {
    pub fn new(downtime: Duration) -> Self {
        Self { downtime, sample: None, throttle_percent: 0 }
    }

    /// Whether to stop the guest, which has written `dirty_bytes` during this `round`.
    pub fn is_done(&mut self, round: Round, dirty_bytes: u64) -> bool {
        if round.sent_bytes >= MIN_SAMPLE_BYTES {
            self.sample = Some(round);
        }
        let Round { sent_bytes, time, .. } = self.sample.unwrap_or(round);
        let scaled = |time: Duration, bytes: u64| time.mul_f64(dirty_bytes as f64 / bytes as f64);
        let mut estimate = scaled(time, sent_bytes.max(1));
        if round.time >= SLOW_ROUND && round.dirty_bytes > 0 {
            estimate = estimate.max(scaled(round.time, round.dirty_bytes));
        }
        // The target is only an upper bound. While each round is much shorter than the last, another one
        // costs little, and shortens the downtime.
        if dirty_bytes < round.dirty_bytes / 4 * 3 {
            return estimate <= NEGLIGIBLE.min(self.downtime);
        }
        if estimate > self.downtime {
            let halved = 100 - (100 - self.throttle_percent) / 2;
            self.throttle_percent = halved.min(MAX_THROTTLE_PERCENT);
        }
        estimate <= self.downtime
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// Migrates 1 GiB at 100 MiB/s, while the guest rewrites `working_set` MiB at `rate` MiB/s. Returns the
    /// downtime in milliseconds and the throttle, unless 100 rounds are too few.
    fn simulate(working_set: f64, rate: f64) -> Option<(u32, u32)> {
        let mut precopy = Precopy::new(Duration::from_millis(300));
        let mut dirty = 1024.0;
        for _ in 0..100 {
            let bytes = (dirty * MIB) as u64;
            let time = Duration::from_secs_f64(dirty / 100.0);
            let share = f64::from(100 - precopy.throttle_percent) / 100.0;
            dirty = working_set.min(rate * share * time.as_secs_f64());
            if precopy.is_done(
                Round { dirty_bytes: bytes, sent_bytes: bytes, time },
                (dirty * MIB) as u64,
            ) {
                return Some(((dirty * 10.0) as u32, precopy.throttle_percent));
            }
        }
        None
    }

    #[test]
    fn only_a_guest_that_would_miss_the_target_is_slowed() {
        assert_eq!(simulate(0.0, 0.0), Some((0, 0)));
        assert_eq!(simulate(512.0, 50.0), Some((0, 0)));
        assert_eq!(simulate(10.0, 5000.0), Some((100, 0)));
        assert_eq!(simulate(512.0, 1000.0), Some((0, 94)));
        assert_eq!(simulate(512.0, 20_000.0), None);
    }

    #[test]
    fn a_link_that_has_slowed_down_is_noticed_in_small_rounds() {
        const SMALL: u64 = 900 << 10;
        let round = |bytes, millis| Round {
            dirty_bytes: bytes,
            sent_bytes: bytes,
            time: Duration::from_millis(millis),
        };
        let mut precopy = Precopy::new(Duration::from_millis(300));
        assert!(!precopy.is_done(round(100 << 20, 1000), SMALL));
        assert!(!precopy.is_done(round(SMALL, 600), SMALL));
        assert_eq!(precopy.throttle_percent, 50);
        assert!(precopy.is_done(round(SMALL, 10), SMALL));
    }
}
