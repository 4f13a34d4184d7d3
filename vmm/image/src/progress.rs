//! How far a pull has come.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A report from a [pull](crate::Store::pull). Sizes are in bytes, of the compressed layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum Progress {
    /// `done` of the `total` that the store lacked has arrived.
    Downloading { done: u64, total: u64 },
    /// `done` of the `total` is in the image's file system.
    Converting { done: u64, total: u64 },
    /// A request has failed, and will be made again after the `delay`.
    Retrying { delay: Duration },
}

pub(crate) type Report<'a> = &'a (dyn Fn(Progress) + Sync);

/// Bytes that several threads count together.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Returns the new sum.
    pub fn add(&self, bytes: usize) -> u64 {
        self.0.fetch_add(bytes as u64, Relaxed) + bytes as u64
    }
}
