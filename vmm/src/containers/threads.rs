//! Starts threads without `thread::spawn`, which panics at a thread limit.

use std::thread;

use anyhow::{Context, Result};

/// Starts a detached thread.
pub fn spawn(name: &str, task: impl FnOnce() + Send + 'static) -> Result<()> {
    let builder = thread::Builder::new().name(name.into());
    builder.spawn(task).with_context(|| format!("can't start the thread {name}"))?;
    Ok(())
}
