//! Runs the programs that unpack and compile kernels.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{At, Error, Result};

/// How many of a failed tool's last lines its error shows.
const TAIL_LINES: usize = 25;

/// A program, and the Debian package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Tool(pub(crate) &'static str, pub(crate) &'static str);

impl Tool {
    /// Looks in `sbin` too, which an ordinary user's PATH lacks.
    pub(crate) fn find(self) -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        (std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]))
            .map(|directory| directory.join(self.0))
            .find(|program| program.is_file())
            .ok_or(Error::MissingTool { tool: self.0, package: self.1 })
    }

    pub(crate) fn command(self) -> Result<Command> {
        let mut command = Command::new(self.find()?);
        command.env("LC_ALL", "C").stdin(Stdio::null());
        Ok(command)
    }
}

/// Runs `command`, and passes on each line of its output and of its errors.
pub(crate) fn follow(
    task: &str,
    command: &mut Command,
    mut on_line: impl FnMut(&str),
) -> Result<()> {
    let program = Path::new(command.get_program()).to_owned();
    let mut tail = VecDeque::new();
    let mut run = || {
        let (reader, writer) = io::pipe()?;
        let child = command.stdout(writer.try_clone()?).stderr(writer).spawn();
        // The command holds our copies of the writing end, which would keep EOF away.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = child?;
        for line in BufReader::new(reader).split(b'\n').map_while(io::Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            on_line(&line);
            tail.truncate(TAIL_LINES - 1);
            tail.push_front(line);
        }
        child.wait()
    };
    if run().at(&program)?.success() {
        return Ok(());
    }
    let output = tail.into_iter().rev().collect::<Vec<_>>().join("\n");
    Err(Error::Tool { task: task.into(), output })
}

/// Runs `command`, whose output matters only if it fails.
pub(crate) fn run(task: &str, command: &mut Command) -> Result<()> {
    follow(task, command, |_| {})
}
