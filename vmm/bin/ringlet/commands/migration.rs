//! `ringlet ctl send-migration`, which shows its progress on a terminal.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use ringlet::api::{Client, MigrationProgress, Route};
use ringlet_sys::threads;
use serde_json::Value;

const INTERVAL: Duration = Duration::from_millis(250);
const CLEAR_LINE: &str = "\r\x1b[K";

fn describe(progress: MigrationProgress) -> String {
    let MigrationProgress { round, sent_bytes, remaining_bytes, throttle_percent, .. } = progress;
    let mut line =
        format!("round {round}: {} MiB sent, {} MiB left", sent_bytes >> 20, remaining_bytes >> 20);
    if throttle_percent > 0 {
        line += &format!(", guest slowed by {throttle_percent}%");
    }
    line
}

pub fn send(api_socket: &Path, body: Value) -> Result<Vec<u8>> {
    let sender = Client::new(api_socket)?;
    if !io::stderr().is_terminal() {
        return Ok(sender.request(Route::SendMigration, Some(body))?);
    }
    let watcher = Client::new(api_socket)?;
    let (reply, response) = mpsc::channel();
    threads::spawn("send-migration", move || {
        reply.send(sender.request(Route::SendMigration, Some(body)))
    })?;
    let response = loop {
        match response.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            response => break response,
        }
        // This fails just before the migration begins, and just after its end.
        if let Ok(json) = watcher.request(Route::MigrationProgress, None) {
            let _ =
                write!(io::stderr(), "{CLEAR_LINE}{}", describe(serde_json::from_slice(&json)?));
        }
    };
    let _ = write!(io::stderr(), "{CLEAR_LINE}");
    Ok(response??)
}
