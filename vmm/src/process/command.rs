//! The description of a command.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output};

use ringlet_agent::confinement::Confinement;
use ringlet_agent::protocol::{Exec, Request, Stream, Wiring};

use super::{Child, Stdio};
use crate::{Result, Vm};

const DEFAULT_ENVIRONMENT: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("HOME", "/root")];

/// A command for a guest, like [`std::process::Command`].
///
/// By default it runs as root in `/`, with only `PATH` and `HOME` set. Its output ends when it exits, even if
/// it leaves other processes behind.
#[derive(Clone, Debug)]
pub struct Command {
    pub(super) program: OsString,
    arguments: Vec<OsString>,
    environment: BTreeMap<OsString, OsString>,
    pub(super) directory: PathBuf,
    /// By [`Stream`].
    pub(super) streams: [Option<Stdio>; 3],
    pub(super) terminal: Option<(u16, u16)>,
    pub(super) confinement: Confinement,
}

impl Command {
    /// A `program` without a slash is looked for in the command's `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            program: program.as_ref().into(),
            arguments: Vec::new(),
            environment: DEFAULT_ENVIRONMENT
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            directory: "/".into(),
            streams: Default::default(),
            terminal: None,
            confinement: Confinement::default(),
        }
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.arguments.extend(arguments.into_iter().map(|it| it.as_ref().into()));
        self
    }

    /// Sets a variable.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.environment.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        variables.into_iter().fold(self, |command, (name, value)| command.env(name, value))
    }

    /// Unsets a variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.environment.remove(name.as_ref());
        self
    }

    /// Unsets all variables, the default ones too.
    pub fn env_clear(&mut self) -> &mut Self {
        self.environment.clear();
        self
    }

    /// The working directory, which must exist in the guest.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.directory = directory.as_ref().into();
        self
    }

    /// Where standard input comes from. It is read ahead of the command, by up to 320 KiB.
    pub fn stdin(&mut self, stdin: impl Into<Stdio>) -> &mut Self {
        self.streams[Stream::Stdin as usize] = Some(stdin.into());
        self
    }

    /// Where standard output goes.
    pub fn stdout(&mut self, stdout: impl Into<Stdio>) -> &mut Self {
        self.streams[Stream::Stdout as usize] = Some(stdout.into());
        self
    }

    /// Where standard error goes. If that is the same file as standard output, the two keep their
    /// order.
    pub fn stderr(&mut self, stderr: impl Into<Stdio>) -> &mut Self {
        self.streams[Stream::Stderr as usize] = Some(stderr.into());
        self
    }

    /// Gives the command a pseudo-terminal of this size, whose output goes to standard output.
    /// Standard input and error join it if they are piped or are terminals.
    pub fn terminal(&mut self, rows: u16, columns: u16) -> &mut Self {
        self.terminal = Some((rows, columns));
        self
    }

    /// Starts the command. Streams that were not set are inherited.
    pub fn spawn(&self, vm: &Vm) -> Result<Child> {
        vm.spawn(self, false)
    }

    /// Runs the command to its end. Streams that were not set are inherited.
    pub fn status(&self, vm: &Vm) -> Result<ExitStatus> {
        self.spawn(vm)?.wait()
    }

    /// Runs the command to its end. Output that was not redirected is captured, and there is no
    /// input unless it was set.
    pub fn output(&self, vm: &Vm) -> Result<Output> {
        vm.spawn(self, true)?.wait_with_output()
    }

    pub(super) fn to_request(&self, wiring: [Wiring; 3]) -> Request {
        let exec = Exec {
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            environment: self.environment.clone().into_iter().collect(),
            directory: self.directory.clone().into(),
            wiring,
            terminal: self.terminal,
        };
        match self.confinement == Confinement::default() {
            true => Request::Exec(exec),
            false => Request::Launch(exec, self.confinement.clone().into()),
        }
    }
}
