//! What every benchmark shares, with or without a guest.

mod ratios;

use std::time::Duration;

use criterion::Criterion;
pub use ratios::{Goal, Ratio, report_directory, save, take_table};

/// Criterion with short runs, which keep a plain `cargo bench` within ten minutes. Its own arguments,
/// such as `--measurement-time`, still apply.
pub fn criterion() -> Criterion {
    Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .nresamples(10_000)
        .configure_from_args()
}
