//! Token buckets that limit the bytes and the operations of disks and networks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A bucket holds at least this long's worth of tokens, so that a worker that wakes late loses none.
const MIN_REFILL_TIME: Duration = Duration::from_millis(20);

/// Allows `size` tokens in each `refill_time`, and as many at once after a pause.
#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    /// How many tokens the bucket holds. With 0, there is no limit.
    pub size: u64,
    /// How long the empty bucket takes to fill.
    pub refill_time: Duration,
    /// Further tokens, which are used first and never come back.
    pub one_time_burst: u64,
}

/// A bucket's level, kept as the time at which it was or will be empty. A request may overdraw it.
struct Level {
    bucket: TokenBucket,
    /// Since the limiter's creation, and counted from one capacity before that.
    empty_at: Duration,
}

impl Level {
    /// Takes `tokens`, and returns how long the debt takes to pay.
    fn take(&mut self, tokens: u64, elapsed: Duration) -> Duration {
        let TokenBucket { size, refill_time, one_time_burst } = &mut self.bucket;
        let from_burst = tokens.min(*one_time_burst);
        *one_time_burst -= from_burst;
        let nanoseconds = u128::from(tokens - from_burst).saturating_mul(refill_time.as_nanos());
        let cost = (nanoseconds / u128::from(*size)).try_into().unwrap_or(u64::MAX);
        self.empty_at = self.empty_at.max(elapsed).saturating_add(Duration::from_nanos(cost));
        self.empty_at.saturating_sub(elapsed.saturating_add(MIN_REFILL_TIME.max(*refill_time)))
    }
}

/// A budget that any number of virtqueues share.
pub struct RateLimiter {
    created: Instant,
    /// For bytes, and for operations.
    levels: Mutex<[Option<Level>; 2]>,
}

impl RateLimiter {
    /// A limiter whose buckets are full, or `None` if neither limits anything.
    pub fn new(bytes: Option<TokenBucket>, operations: Option<TokenBucket>) -> Option<Arc<Self>> {
        let levels = [bytes, operations].map(|bucket| {
            let bucket = bucket.filter(|bucket| bucket.size > 0)?;
            Some(Level { bucket, empty_at: Duration::ZERO })
        });
        let has_limit = levels.iter().any(Option::is_some);
        has_limit.then(|| Arc::new(Self { created: Instant::now(), levels: Mutex::new(levels) }))
    }

    /// Returns how long the caller must wait after an operation of `bytes`.
    fn charge(&self, bytes: u64, elapsed: Duration) -> Duration {
        let mut levels = self.levels.lock();
        let waits = levels.iter_mut().zip([bytes, 1]);
        waits
            .filter_map(|(level, tokens)| Some(level.as_mut()?.take(tokens, elapsed)))
            .max()
            .unwrap_or_default()
    }
}

/// One virtqueue's use of a [`RateLimiter`]. It waits only for the debt as of its own last request, so
/// no busy virtqueue starves another.
pub(crate) struct Throttle {
    limiter: Arc<RateLimiter>,
    /// The worker must wake at this time.
    pub(crate) resume_at: Option<Instant>,
}

impl Throttle {
    pub(crate) fn new(limiter: &Option<Arc<RateLimiter>>) -> Option<Self> {
        Some(Self { limiter: limiter.clone()?, resume_at: None })
    }

    pub(crate) fn must_wait(&mut self) -> bool {
        self.resume_at.take_if(|time| *time <= Instant::now());
        self.resume_at.is_some()
    }

    pub(crate) fn charge(&mut self, bytes: usize) {
        let now = Instant::now();
        let wait = self.limiter.charge(bytes as u64, now - self.limiter.created);
        self.resume_at = now.checked_add(wait).filter(|_| !wait.is_zero());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// How many requests of 100 bytes each of two busy queues makes in ten seconds, if each wakes late.
    fn requests(bytes: Option<TokenBucket>, operations: Option<TokenBucket>) -> [u64; 2] {
        let limiter = RateLimiter::new(bytes, operations).unwrap();
        let mut queues = [(Duration::ZERO, 0), (Duration::ZERO, 0)];
        loop {
            let (now, count) = queues.iter_mut().min().unwrap();
            if *now >= 10 * SECOND {
                return queues.map(|(_, count)| count);
            }
            *count += 1;
            let wait = limiter.charge(100, *now);
            *now += if wait.is_zero() { wait } else { wait + Duration::from_millis(3) };
        }
    }

    fn bucket(size: u64, milliseconds: u64, one_time_burst: u64) -> Option<TokenBucket> {
        Some(TokenBucket { size, refill_time: Duration::from_millis(milliseconds), one_time_burst })
    }

    #[test]
    fn the_stricter_bucket_sets_the_rate_and_queues_share_it() {
        for (bytes, operations, expected) in [
            (bucket(1000, 100, 0), None, 1010),
            (None, bucket(1, 1, 0), 10_020),
            (bucket(1000, 100, 50_000), None, 1510),
            (bucket(1000, 100, 0), bucket(5, 100, 0), 505),
            (bucket(10, 100, 0), bucket(0, 100, 0), 11),
        ] {
            let [one, other] = requests(bytes, operations);
            assert!((one + other).abs_diff(expected) <= 4, "{one} + {other}, not {expected}");
            assert!(one.min(other) >= expected / 5, "one starves: {one} and {other}");
        }
    }

    #[test]
    fn a_pause_earns_no_more_than_a_full_bucket() {
        let limiter = RateLimiter::new(bucket(1000, 1000, 0), None).unwrap();
        assert_eq!(limiter.charge(1000, 100 * SECOND), Duration::ZERO);
        assert_eq!(limiter.charge(2000, 100 * SECOND), 2 * SECOND);
    }
}
