//! The builder for a command.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use ringlet_agent::confinement::Confinement;
use ringlet_agent::protocol::{Exec, Request, Stream, Wiring};

use super::Stdio;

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
    /// Indexed by [`Stream`].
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
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.environment.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets environment variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        for (name, value) in variables {
            self.env(name, value);
        }
        self
    }

    /// Unsets an environment variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.environment.remove(name.as_ref());
        self
    }

    /// Unsets all environment variables, the default ones too.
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

    pub(super) fn to_request(&self, wiring: [Wiring; 3]) -> Request {
        let exec = Exec {
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            environment: self.environment.clone().into_iter().collect(),
            directory: self.directory.clone().into(),
            wiring,
            terminal: self.terminal,
        };
        if self.confinement == Confinement::default() {
            Request::Exec(exec)
        } else {
            Request::Launch(exec, self.confinement.clone().into())
        }
    }
}
