//! `events`: a container's statistics and OOM kills, in runc's JSON.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use ringlet::containers::{Runtime, Stats, Status};
use serde_json::{Map, Value, json};

use crate::print;

fn describe(stats: &Stats) -> Value {
    let cpu = |key| stats.field("cpu.stat", key);
    let nanoseconds = |key| cpu(key).saturating_mul(1000);
    let raw =
        Map::from_iter(stats.fields("memory.stat").map(|(key, value)| (key.into(), value.into())));
    let mut pids = json!({ "current": stats.number("pids.current") });
    if stats.number("pids.max") != u64::MAX {
        pids["limit"] = stats.number("pids.max").into();
    }
    json!({
        "cpu": {
            "usage": {
                "total": nanoseconds("usage_usec"),
                "kernel": nanoseconds("system_usec"),
                "user": nanoseconds("user_usec"),
            },
            "throttling": {
                "periods": cpu("nr_periods"),
                "throttledPeriods": cpu("nr_throttled"),
                "throttledTime": nanoseconds("throttled_usec"),
            },
        },
        "memory": {
            "cache": stats.field("memory.stat", "file"),
            "usage": {
                "limit": stats.number("memory.max"),
                "usage": stats.number("memory.current"),
                "max": stats.number("memory.peak"),
                "failcnt": stats.field("memory.events", "max"),
            },
            "raw": raw,
        },
        "pids": pids,
    })
}

pub fn print_stats(runtime: &Runtime, id: &str) -> Result<()> {
    let data = describe(&runtime.stats(id)?);
    Ok(print(&json!({ "type": "stats", "id": id, "data": data }).to_string())?)
}

/// Prints each OOM kill, and the statistics at each `interval`, until the container ends.
pub fn follow(runtime: &Runtime, id: &str, interval: Duration) -> Result<()> {
    let mut kills = runtime.oom_kills(id)?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || kills.try_for_each(|count| sender.send(count)))?;
    loop {
        match receiver.recv_timeout(interval) {
            Ok(_) => print(&json!({ "type": "oom", "id": id }).to_string())?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                // If the container has just ended, so will the OOM kills.
                if let Err(error) = print_stats(runtime, id)
                    && !error.to_string().starts_with("container not running")
                    && runtime.state(id).is_ok_and(|state| state.status != Status::Stopped)
                {
                    return Err(error);
                }
            }
        }
    }
}
