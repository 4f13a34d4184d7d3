//! Sizes and times, as people read them.

use std::time::SystemTime;

pub fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib @ ..1024.0 => format!("{mib:.1} MiB"),
        mib => format!("{:.1} GiB", mib / 1024.0),
    }
}

pub fn age(time: SystemTime) -> String {
    match time.elapsed().unwrap_or_default().as_secs() / 60 {
        minutes @ ..120 => format!("{minutes} min ago"),
        minutes @ ..2880 => format!("{} hours ago", minutes / 60),
        minutes => format!("{} days ago", minutes / 1440),
    }
}
