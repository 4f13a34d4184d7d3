//! The budgets of rate limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringlet_devices::rate_limit::RateLimiter;

use crate::config::{Disk, Network, RateLimit, VmConfig};

type Limiter = Option<Arc<RateLimiter>>;

#[derive(Clone, Default)]
struct Budgets {
    disks: Limiter,
    /// For receiving, and for transmitting.
    networks: [Limiter; 2],
}

impl Budgets {
    fn new(limit: &RateLimit) -> Self {
        Self { disks: limit.new_limiter(), networks: [limit.new_limiter(), limit.new_limiter()] }
    }
}

/// The budgets of a VM's groups, by id. Clones share them.
#[derive(Clone, Default)]
pub struct RateLimiters(BTreeMap<String, Budgets>);

impl RateLimiters {
    pub fn new(config: &VmConfig) -> Self {
        Self(config.named_rate_limits().map(|(id, limit)| (id, Budgets::new(limit))).collect())
    }

    fn budgets(&self, own: &Option<RateLimit>, group: &Option<String>) -> Budgets {
        let shared = group.as_ref().and_then(|id| self.0.get(id)).cloned();
        shared.or(own.as_ref().map(Budgets::new)).unwrap_or_default()
    }

    pub fn for_disk(&self, disk: &Disk) -> Limiter {
        self.budgets(&disk.rate_limit, &disk.rate_limit_group).disks
    }

    pub fn for_network(&self, network: &Network) -> [Limiter; 2] {
        self.budgets(&network.rate_limit, &network.rate_limit_group).networks
    }
}
