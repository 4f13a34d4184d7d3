//! The device side of both ring layouts, against the test driver.

mod dirty_log;
mod journal;
mod malformed;
mod model;
mod reference;
mod threads;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
