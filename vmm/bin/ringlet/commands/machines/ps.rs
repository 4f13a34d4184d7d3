//! `ringlet ps`.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use ringlet::machines::{Info, State, Store};
use serde_json::{Value, json};

use crate::commands::{for_each, text};
use crate::status;

/// How much of a command the table shows.
const COMMAND_WIDTH: usize = 40;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print only the names
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// List stopped machines too, as is done anyway
    #[arg(long, short)]
    all: bool,
}

pub fn run(store: &Store, arguments: Arguments) -> Result<u8> {
    let machines = store.list()?;
    let mut found = Vec::new();
    // A damaged machine must not hide the others.
    let status = for_each(&machines, |machine| {
        match machine.info() {
            Err(_) if !machine.path().exists() => {}
            info => found.push((machine.name().to_owned(), info?)),
        }
        Ok(())
    })?;
    let text = if arguments.json {
        format!("{:#}\n", Value::from_iter(found.iter().map(|(name, info)| to_json(name, info))))
    } else if arguments.quiet {
        machines.iter().map(|machine| format!("{}\n", machine.name())).collect()
    } else {
        table(&found)
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(status)
}

fn to_json(name: &str, info: &Info) -> Value {
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (state, status, error) = match &info.state {
        State::Running => ("running", None, None),
        State::Exited(exit) => ("stopped", Some(status::for_exit(*exit)), None),
        State::Failed(error) => ("stopped", None, Some(error)),
        _ => ("stopped", None, None),
    };
    json!({
        "name": name, "state": state, "status": status, "error": error, "image": info.image,
        "command": Vec::from_iter(info.command.iter().map(|word| word.to_string_lossy())),
        "created": seconds(info.created), "started": info.started.map(seconds),
        "cpus": info.cpus, "memory": info.memory,
        "disk_size": info.disk_size, "disk_usage": info.disk_usage,
    })
}

fn table(machines: &[(String, Info)]) -> String {
    let mut rows = vec![["NAME", "STATE", "STARTED", "DISK", "IMAGE", "COMMAND"].map(String::from)];
    let mut failures = String::new();
    for (name, info) in machines {
        let state = match &info.state {
            State::Running => "running".into(),
            State::Exited(exit) => format!("exited ({})", status::for_exit(*exit)),
            State::Failed(error) => {
                failures += &format!("\n{name}: {}\n", error.lines().next().unwrap_or_default());
                "failed".into()
            }
            _ => "stopped".into(),
        };
        let command = info.command.join(" ".as_ref());
        let command = command.to_string_lossy().replace(char::is_control, " ");
        rows.push([
            name.clone(),
            state,
            info.started.map_or("never".into(), text::age),
            text::size(info.disk_usage),
            info.image.as_deref().unwrap_or("-").into(),
            command.chars().take(COMMAND_WIDTH).collect(),
        ]);
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 6] = std::array::from_fn(|column| width(column).unwrap_or(0) + 2);
    let line = |row: &[String; 6]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).chain([failures]).collect()
}
