//! The config of rate limits for disks and networks.

use std::sync::Arc;
use std::time::Duration;

use ringlet_devices::rate_limit::{self, RateLimiter};
use serde::{Deserialize, Serialize};

use super::VmConfig;
use super::formats::Size;
use crate::error::{Result, invalid};

/// Allows `size` tokens in each `refill_time`, and as many at once after a pause.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "TokenBucket")]
#[must_use]
pub struct TokenBucket {
    /// How many tokens the bucket holds. With 0, there is no limit.
    #[serde(rename = "size", with = "Size")]
    size: u64,
    /// How many milliseconds the empty bucket takes to fill.
    #[serde(rename = "refill_time", default = "one_second")]
    refill_milliseconds: u64,
    /// Further tokens, which are used first and never come back.
    #[serde(rename = "one_time_burst", with = "Size", default)]
    one_time_burst: u64,
}

fn one_second() -> u64 {
    1000
}

impl TokenBucket {
    /// A bucket of `size` tokens that fills in `refill_time`, which counts in whole milliseconds.
    pub fn new(size: u64, refill_time: Duration) -> Self {
        let refill_milliseconds = refill_time.as_millis().try_into().unwrap_or(u64::MAX);
        Self { size, refill_milliseconds, one_time_burst: 0 }
    }

    /// Further tokens, which are used first and never come back.
    pub fn one_time_burst(self, tokens: u64) -> Self {
        Self { one_time_burst: tokens, ..self }
    }

    fn for_device(self) -> rate_limit::TokenBucket {
        rate_limit::TokenBucket {
            size: self.size,
            refill_time: Duration::from_millis(self.refill_milliseconds),
            one_time_burst: self.one_time_burst,
        }
    }
}

/// Limits on bytes and on operations. A network has the whole of each in each direction.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "RateLimiter", default)]
#[must_use]
pub struct RateLimit {
    /// A token is a byte.
    #[serde(rename = "bandwidth")]
    bytes: Option<TokenBucket>,
    /// A token is a disk's request, or a network's frame.
    #[serde(rename = "ops")]
    operations: Option<TokenBucket>,
}

impl RateLimit {
    /// No limit yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a token from `bucket` for each byte.
    pub fn bytes(self, bucket: TokenBucket) -> Self {
        Self { bytes: Some(bucket), ..self }
    }

    /// Takes a token from `bucket` for each request of a disk, or each frame of a network.
    pub fn operations(self, bucket: TokenBucket) -> Self {
        Self { operations: Some(bucket), ..self }
    }

    pub(crate) fn new_limiter(&self) -> Option<Arc<RateLimiter>> {
        let [bytes, operations] =
            [self.bytes, self.operations].map(|bucket| bucket.map(TokenBucket::for_device));
        RateLimiter::new(bytes, operations)
    }

    fn check(&self) -> Result<()> {
        let mut buckets = self.bytes.iter().chain(&self.operations);
        if buckets.any(|bucket| bucket.size > 0 && bucket.refill_milliseconds == 0) {
            invalid!("a rate limit's refill time is at least 1 millisecond");
        }
        Ok(())
    }
}

/// A limit that several devices share: all of its disks one budget, and all of its networks another.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "RateLimitGroup", default)]
pub(crate) struct RateLimitGroup {
    /// The limit.
    #[serde(rename = "rate_limiter_config")]
    pub limit: RateLimit,
    /// The name by which devices join. By default group0, group1 and so on.
    #[serde(rename = "id")]
    pub id: String,
}

impl VmConfig {
    /// Each group's name and limit.
    pub(crate) fn named_rate_limits(&self) -> impl Iterator<Item = (String, &RateLimit)> {
        self.rate_limit_groups.iter().enumerate().map(|(index, RateLimitGroup { id, limit })| {
            (if id.is_empty() { format!("group{index}") } else { id.clone() }, limit)
        })
    }

    pub(super) fn check_rate_limits(&self) -> Result<()> {
        let mut names = std::collections::BTreeSet::new();
        for (name, limit) in self.named_rate_limits() {
            limit.check()?;
            if let Some(name) = names.replace(name) {
                invalid!("two rate limit groups have the id {name:?}; choose another");
            }
        }
        let disks = (self.disks.iter())
            .map(|disk| (&disk.rate_limit, &disk.rate_limit_group, disk.vhost_user));
        let networks = (self.networks.iter())
            .map(|net| (&net.rate_limit, &net.rate_limit_group, net.vhost_user || net.vhost));
        for device in disks.chain(networks) {
            match device {
                (None, None, _) => {}
                (_, _, true) => invalid!(
                    "a daemon's or vhost's traffic passes the VMM by, so that can't limit it; give the \
                     daemon --bw-size or --ops-size, or leave out vhost=on"
                ),
                (Some(_), Some(_), _) => {
                    invalid!("a device has a rate limit of its own or a group's; leave one out")
                }
                (Some(limit), None, _) => limit.check()?,
                (None, Some(name), _) if names.contains(name) => {}
                (None, Some(name), _) => {
                    invalid!("there is no rate limit group {name:?}; define it when the VM starts")
                }
            }
        }
        Ok(())
    }
}
