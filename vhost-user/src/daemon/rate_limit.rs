//! The flags of a rate limit.

use std::sync::Arc;
use std::time::Duration;

use clap::value_parser;
use ringlet_devices::rate_limit::{RateLimiter, TokenBucket};
use ringlet_sys::units;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct RateLimitFlags {
    /// Allow this many bytes in each --bw-refill-time
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "bw_refill_time")]
    bw_size: Option<u64>,
    /// The period of --bw-size
    #[arg(long, value_name = "MILLISECONDS", value_parser = value_parser!(u64).range(1..), requires = "bw_size")]
    bw_refill_time: Option<u64>,
    /// Allow this many more bytes, once
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "bw_size")]
    bw_one_time_burst: Option<u64>,
    /// Allow this many requests or frames in each --ops-refill-time
    #[arg(long, value_name = "N", requires = "ops_refill_time")]
    ops_size: Option<u64>,
    /// The period of --ops-size
    #[arg(long, value_name = "MILLISECONDS", value_parser = value_parser!(u64).range(1..), requires = "ops_size")]
    ops_refill_time: Option<u64>,
    /// Allow this many more requests or frames, once
    #[arg(long, value_name = "N", requires = "ops_size")]
    ops_one_time_burst: Option<u64>,
}

fn bucket(size: Option<u64>, milliseconds: Option<u64>, burst: Option<u64>) -> Option<TokenBucket> {
    let refill_time = Duration::from_millis(milliseconds?);
    Some(TokenBucket { size: size?, refill_time, one_time_burst: burst.unwrap_or(0) })
}

impl RateLimitFlags {
    /// A new limiter, unless the flags set no limit.
    pub fn limiter(&self) -> Option<Arc<RateLimiter>> {
        RateLimiter::new(
            bucket(self.bw_size, self.bw_refill_time, self.bw_one_time_burst),
            bucket(self.ops_size, self.ops_refill_time, self.ops_one_time_burst),
        )
    }
}
