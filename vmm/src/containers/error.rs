//! Errors, and warnings about configuration that has no effect.

use std::fmt::Display;

/// Why an operation on a container failed. The causes are its [`source`](std::error::Error::source)s.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(anyhow::Error);

impl Error {
    pub(super) fn new(error: anyhow::Error) -> Self {
        Self(error)
    }
}

/// Receives the error that ends a forked process, which has no caller to return it to.
pub type ErrorReporter = fn(Error);

/// Warns that a `setting` has no effect.
pub fn warn_ignored(setting: impl Display, reason: &str) {
    tracing::warn!("ignoring {setting}, since {reason}");
}
