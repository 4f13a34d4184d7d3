//! `ringlet ctl top`.

use std::cmp::Reverse;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringlet::Counters;
use ringlet::api::{Client, Route};
use ringlet_sys::units;

use crate::terminal;

const COLUMNS: [&str; 5] = ["requests", "bytes", "kicks", "interrupts", "errors"];
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// The time between two tables
    #[arg(long, short = 'd', value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = units::seconds)]
    interval: Duration,
    /// Exit after this many tables
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
}

/// One virtqueue. The order of the fields sorts the busiest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row<'a> {
    rates: Reverse<[u64; 5]>,
    device: &'a str,
    queue: u16,
}

fn abbreviate(rate: u64) -> String {
    for (unit, prefix) in [(1e9, 'G'), (1e6, 'M'), (1e3, 'k')] {
        if rate as f64 >= unit {
            return format!("{:.1}{prefix}", rate as f64 / unit);
        }
    }
    rate.to_string()
}

fn rows<'a>(before: &Counters, now: &'a Counters, elapsed: Duration) -> Vec<Row<'a>> {
    let mut rows = Vec::new();
    for (source, counts) in now {
        let Some((device, queue)) = source.split_once("/queue") else { continue };
        let Ok(queue) = queue.parse() else { continue };
        let rates = COLUMNS.map(|name| {
            let old = before.get(source).and_then(|counts| counts.get(name)).copied().unwrap_or(0);
            let new = counts.get(name).copied().unwrap_or(0);
            // The counters reset at a reboot.
            let gained = new.checked_sub(old).unwrap_or(new);
            (gained as f64 / elapsed.as_secs_f64()).ceil() as u64
        });
        rows.push(Row { rates: Reverse(rates), device, queue });
    }
    rows.sort();
    rows
}

/// The rates of the `max_rows` busiest virtqueues.
fn table(before: &Counters, now: &Counters, elapsed: Duration, max_rows: usize) -> String {
    let rows = rows(before, now, elapsed);
    let width = rows.iter().map(|row| row.device.chars().count()).fold("DEVICE".len(), usize::max);
    let mut text = String::new();
    let mut add_line = |device: &str, queue: &str, cells: [String; 5]| {
        let cells = cells.map(|cell| format!(" {cell:>12}")).concat();
        let _ = writeln!(text, "{device:width$} {queue:>5}{cells}");
    };
    add_line("DEVICE", "QUEUE", COLUMNS.map(|name| name.to_uppercase() + "/s"));
    for Row { rates: Reverse(rates), device, queue } in rows.into_iter().take(max_rows) {
        add_line(device, &queue.to_string(), rates.map(abbreviate));
    }
    text
}

struct Sample {
    counters: Counters,
    time: Instant,
}

impl Sample {
    fn take(client: &Client) -> Result<Self> {
        let counters = serde_json::from_slice(&client.request(Route::Counters, None)?)?;
        Ok(Self { counters, time: Instant::now() })
    }
}

pub fn run(client: &Client, Arguments { interval, count }: Arguments) -> Result<u8> {
    let mut before = Sample::take(client)?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval);
        let now = Sample::take(client)?;
        let table = |rows| table(&before.counters, &now.counters, now.time - before.time, rows);
        let frame = match terminal::size() {
            // The heading and the cursor take a row each.
            Some((rows @ 3.., _)) => format!("{CLEAR_SCREEN}{}", table(usize::from(rows) - 2)),
            _ => table(usize::MAX) + "\n",
        };
        match io::stdout().write_all(frame.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result.context("can't print the table")?,
        }
        before = now;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_per_second_and_the_busiest_queue_leads() {
        let counts =
            |requests, bytes| [("requests".into(), requests), ("bytes".into(), bytes)].into();
        let before = Counters::from([
            ("a/queue0".into(), counts(10, 0)),
            ("b/queue1".into(), counts(9000, 0)),
        ]);
        let now = Counters::from([
            ("a/queue0".into(), counts(30, 5_000_000)),
            ("b/queue1".into(), counts(4000, 0)),
            ("b".into(), counts(1, 1)),
        ]);
        let table = table(&before, &now, Duration::from_secs(2), 9);
        let words: Vec<_> = table.lines().skip(1).flat_map(str::split_whitespace).collect();
        assert_eq!(words.join(" "), "b 1 2.0k 0 0 0 0 a 0 10 2.5M 0 0 0");
    }
}
