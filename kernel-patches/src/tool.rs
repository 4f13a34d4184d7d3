//! Runs the programs that unpack and compile kernels.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Error, Result, WithPath};

/// How many of a failed tool's last lines its error shows.
const TAIL_LINES: usize = 25;

/// A program, and the Debian package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Tool {
    pub(crate) program: &'static str,
    package: &'static str,
}

impl Tool {
    pub(crate) const fn new(program: &'static str, package: &'static str) -> Self {
        Self { program, package }
    }

    /// Looks in `sbin` too, which an ordinary user's PATH lacks.
    pub(crate) fn find(self) -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path)
            .chain(["/usr/sbin".into(), "/sbin".into()])
            .map(|directory| directory.join(self.program))
            .find(|program| program.is_file())
            .ok_or(Error::MissingTool { tool: self.program, package: self.package })
    }

    pub(crate) fn command(self) -> Result<Command> {
        let mut command = Command::new(self.find()?);
        command.env("LC_ALL", "C").stdin(Stdio::null());
        Ok(command)
    }
}

/// Runs `command`, and calls `on_line` for each line of its stdout and stderr.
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
        // `command` still owns fds of the pipe's write end. Close them, or EOF would never come.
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
    if run().with_path(&program)?.success() {
        return Ok(());
    }
    let output = tail.into_iter().rev().collect::<Vec<_>>().join("\n");
    Err(Error::Tool { task: task.into(), output })
}

/// Runs `command`, whose output matters only if it fails.
pub(crate) fn run(task: &str, command: &mut Command) -> Result<()> {
    follow(task, command, |_| {})
}
