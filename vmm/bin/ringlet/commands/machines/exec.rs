//! `ringlet exec`.

use std::ffi::OsString;

use anyhow::Result;
use ringlet::machines::Store;

use crate::commands::command_flags::CommandFlags;
use crate::foreground;
use crate::timeout::Timeout;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: CommandFlags,
    name: String,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(store: &Store, Arguments { mut flags, name, command: words }: Arguments) -> Result<u8> {
    flags.read_files()?;
    let machine = store.open(&name)?;
    let mut command = machine.command(&words[0])?;
    command.args(&words[1..]);
    foreground::attach(&mut command, flags.tty);
    flags.apply(&mut command);
    let timeout = Timeout::default();
    let spawn = |_: &mut ()| {
        let child = machine.spawn(&command)?;
        timeout.start(child.remote(), flags.timeout())?;
        Ok(child)
    };
    let ((), status) = foreground::run(|| Ok(()), spawn)?;
    Ok(timeout.status_or(status))
}
