//! The builder for a command.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use ringlet_agent::confinement::{Additions, Confinement};
use ringlet_agent::protocol::{Account, Exec, Request, Stream, Wiring};

use super::{Observer, Stdio};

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
    pub(crate) directory: PathBuf,
    /// Indexed by [`Stream`].
    pub(super) streams: [Option<Stdio>; 3],
    pub(crate) terminal: Option<(u16, u16)>,
    pub(crate) observer: Option<Observer>,
    pub(super) confinement: Confinement,
    pub(crate) additions: Additions,
    /// `USER[:GROUP]`, which the agent must look up first.
    pub(crate) user_name: Option<String>,
    /// Whether `HOME` is still the default, which a [`user_name`](Self::user_name) replaces.
    has_default_home: bool,
    creates_directory: bool,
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
            observer: None,
            confinement: Confinement::default(),
            additions: Additions::default(),
            user_name: None,
            has_default_home: true,
            creates_directory: false,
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
        self.has_default_home &= name.as_ref() != "HOME";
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

    /// The value that a variable will have.
    pub fn get_env(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.environment.get(name.as_ref()).map(OsString::as_os_str)
    }

    /// Unsets an environment variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.has_default_home &= name.as_ref() != "HOME";
        self.environment.remove(name.as_ref());
        self
    }

    /// Unsets all environment variables, the default ones too.
    pub fn env_clear(&mut self) -> &mut Self {
        self.has_default_home = false;
        self.environment.clear();
        self
    }

    /// The working directory, which must exist in the guest.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.directory = directory.as_ref().into();
        self
    }

    /// Whether to make the working directory if it is missing, as container engines do.
    pub fn create_current_dir(&mut self, create: bool) -> &mut Self {
        self.creates_directory = create;
        self
    }

    /// Runs as `USER[:GROUP]`, each a number or a name from the root's `/etc/passwd` and `/etc/group`.
    /// The command gets that user's `HOME`, unless you set one, and without a `GROUP` all its groups.
    pub fn user_name(&mut self, user: impl Into<String>) -> &mut Self {
        self.user_name = Some(user.into());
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

    /// The program and its arguments.
    pub(crate) fn words(&self) -> impl Iterator<Item = &OsString> {
        [&self.program].into_iter().chain(&self.arguments)
    }

    /// All variables but a `HOME` that is to follow the user.
    pub(crate) fn chosen_variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.environment.iter().filter(|(name, _)| *name != "HOME" || !self.has_default_home)
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.confinement != Confinement::default() || self.additions != Additions::default()
    }

    /// This command, for the `account` that its [`user_name`](Self::user_name) stands for.
    pub(crate) fn with_account(&self, account: Account) -> Self {
        let mut command = self.clone();
        if self.has_default_home {
            command.env("HOME", account.home);
        }
        command.user(account.uid, account.gid).groups(account.groups);
        command
    }

    /// The directory to make before the command starts. A container makes its own.
    pub(crate) fn directory_to_create(&self) -> Option<&Path> {
        let is_needed = self.creates_directory && self.confinement.container.is_none();
        Some(&*self.directory).filter(|directory| is_needed && directory.parent().is_some())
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
        if self.is_confined() {
            Request::Launch(exec, self.confinement.clone().into())
        } else {
            Request::Exec(exec)
        }
    }
}
