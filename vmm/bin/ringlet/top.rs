//! `ringlet ctl top`.

use std::cmp::Reverse;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringlet::Counters;
use ringlet_sys::units::seconds;

use crate::api::{Client, Route, queue_of};
use crate::terminal;

const COLUMNS: [&str; 5] = ["requests", "bytes", "kicks", "interrupts", "errors"];
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// The time between two tables
    #[arg(long, short = 'd', value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// End after so many tables
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
}

fn short(rate: u64) -> String {
    match [(1e9, 'G'), (1e6, 'M'), (1e3, 'k')].into_iter().find(|it| rate as f64 >= it.0) {
        Some((unit, prefix)) => format!("{:.1}{prefix}", rate as f64 / unit),
        None => rate.to_string(),
    }
}

/// Up to so many `rows`, the busiest queue first.
fn table(before: &Counters, now: &Counters, elapsed: Duration, rows: usize) -> String {
    let count = |counters: &Counters, source: &str, name| counters.get(source)?.get(name).copied();
    let row = |source: &'_ String| {
        let rate = |name| {
            let [before, now] = [before, now].map(|it| count(it, source, name).unwrap_or(0));
            // A reboot starts the counts again.
            (now.checked_sub(before).unwrap_or(now) as f64 / elapsed.as_secs_f64()).ceil() as u64
        };
        queue_of(source).map(|(id, queue)| (Reverse(COLUMNS.map(rate)), id.to_owned(), queue))
    };
    let mut queues: Vec<_> = now.keys().filter_map(row).collect();
    queues.sort();
    let width = queues.iter().map(|it| it.1.chars().count()).fold("DEVICE".len(), usize::max);
    let mut text = String::new();
    let mut add = |id: &str, queue: &str, cells: [String; 5]| {
        let _ = writeln!(
            text,
            "{id:width$} {queue:>5}{}",
            cells.map(|it| format!(" {it:>12}")).concat()
        );
    };
    add("DEVICE", "QUEUE", COLUMNS.map(|it| it.to_uppercase() + "/s"));
    for (Reverse(rates), id, queue) in queues.into_iter().take(rows) {
        add(&id, &queue.to_string(), rates.map(short));
    }
    text
}

pub fn run(client: &Client, Arguments { interval, count }: Arguments) -> Result<u8> {
    let sample = || -> Result<(Counters, Instant)> {
        Ok((serde_json::from_slice(&client.ask(Route::Counters, None, &[])?)?, Instant::now()))
    };
    let mut before = sample()?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval);
        let (now, screen) = (sample()?, terminal::size().filter(|&(rows, _)| rows > 2));
        let rows = screen.map_or(usize::MAX, |(rows, _)| usize::from(rows) - 2);
        let table = table(&before.0, &now.0, now.1 - before.1, rows);
        let frame = if screen.is_some() { [CLEAR_SCREEN, &table] } else { [&table, "\n"] };
        match io::stdout().write_all(frame.concat().as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.context("can't print the table")?,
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
