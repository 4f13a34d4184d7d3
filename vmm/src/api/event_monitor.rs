//! The event monitor: a file that gets a JSON object for each change in a VMM's life.

use std::fs::File;
use std::io::{self, Write};
use std::time::Instant;

use ringlet_sys::warn_limited;
use serde_json::{Value, json};

use crate::exit::Exit;
use crate::vm::Event;

/// Writes events in Cloud Hypervisor's format.
pub struct EventMonitor {
    file: File,
    started: Instant,
}

impl EventMonitor {
    /// Makes `file` non-blocking, so a reader that falls behind misses events, and delays no VM.
    pub fn new(file: File) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Self { file, started: Instant::now() })
    }

    pub(super) fn report(&self, source: &str, event: &str, properties: Value) {
        let time = self.started.elapsed();
        let timestamp = json!({ "secs": time.as_secs(), "nanos": time.subsec_nanos() });
        let object = json!({
            "timestamp": timestamp, "source": source, "event": event, "properties": properties,
        });
        if let Err(error) = (&self.file).write_all(format!("{object:#}\n\n").as_bytes()) {
            warn_limited!("the event monitor has missed an event: {error}");
        }
    }

    pub(super) fn report_vm(&self, event: &Event) {
        let report = |event| self.report("vm", event, Value::Null);
        match event {
            Event::Paused => report("paused"),
            Event::Resumed => report("resumed"),
            Event::Rebooted => report("rebooted"),
            Event::Resized => report("resized"),
            Event::WatchdogExpired => self.report("guest", "watchdog", Value::Null),
            Event::DeviceAdded(id) => self.report("vm", "device-added", json!({ "id": id })),
            Event::DeviceRemoved(id) => self.report("vm", "device-removed", json!({ "id": id })),
            Event::Ended(Exit::Panic) => {
                self.report("guest", "panic", Value::Null);
                report("shutdown");
            }
            Event::Ended(Exit::Migrated) => {
                report("migration-finished");
                report("shutdown");
            }
            Event::Ended(_) | Event::Failed => report("shutdown"),
            Event::Missed => {}
        }
    }
}
