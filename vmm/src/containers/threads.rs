//! Starts threads without `thread::spawn`, which panics at a thread limit.

use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Starts a detached thread.
pub fn spawn(name: &str, task: impl FnOnce() + Send + 'static) -> Result<()> {
    let builder = thread::Builder::new().name(name.into());
    builder.spawn(task).with_context(|| format!("can't start the thread {name}"))?;
    Ok(())
}

/// Starts a thread that takes clients from `accept` for good, and has `handle` serve each on another.
pub fn serve<Client: Send + 'static>(
    name: &'static str,
    accept: impl Fn() -> io::Result<Client> + Send + 'static,
    handle: impl Fn(Client) + Copy + Send + 'static,
) -> Result<()> {
    spawn(name, move || {
        loop {
            // Either fails only when memory, threads or file descriptors run out.
            if accept().ok().and_then(|client| spawn(name, move || handle(client)).ok()).is_none() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    })
}
