//! What a machine is made from, and the file that keeps that.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use ringlet_state::{decode, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::directory::{DISK, Directory, IMAGE, RECORD};
use crate::config::{Root, Source, VmConfig};
use crate::error::{Error, Result, invalid};
use crate::guest::Command;
use crate::vm::VmBuilder;

/// The format of a machine's directory that this release writes. It reads every earlier one.
const FORMAT: u32 = 1;

/// Describes a new machine.
#[derive(Clone, Debug)]
#[must_use]
pub struct Spec {
    vm: VmBuilder,
    command: Command,
    options: Options,
    pub(super) image_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Options {
    /// The name of the image that the machine has a link to.
    #[serde(rename = "image")]
    pub image: Option<String>,
    #[serde(rename = "hold_stdin")]
    pub holds_stdin: bool,
    #[serde(rename = "temporary")]
    pub is_temporary: bool,
    #[serde(rename = "stop_signal")]
    pub stop_signal: Option<i32>,
    #[serde(rename = "timeout")]
    pub timeout: Option<Duration>,
}

impl Spec {
    /// A machine that runs `command` in `vm` at each start, and stops when that exits. Of the command's
    /// streams, only whether it has a terminal counts.
    pub fn new(vm: VmBuilder, command: Command) -> Self {
        Self { vm, command, options: Options::default(), image_path: None }
    }

    /// Takes the root and the stop signal from an image. The machine keeps its root even if the image
    /// is removed, through a hard link, so the two stores must be on one file system.
    #[cfg(feature = "images")]
    pub fn image(mut self, image: &crate::image::Image) -> Self {
        self.vm = self.vm.image(image);
        self.image_path = Some(image.path().into());
        self.options.image = Some(image.names().first().map_or(image.id(), |name| name).into());
        self.options.stop_signal = image.defaults().stop_signal();
        self
    }

    /// Gives a command that runs in the background an input that stays open, so that a shell waits.
    pub fn hold_stdin(mut self, holds: bool) -> Self {
        self.options.holds_stdin = holds;
        self
    }

    /// Has the machine removed when it stops.
    pub fn temporary(mut self, is_temporary: bool) -> Self {
        self.options.is_temporary = is_temporary;
        self
    }

    /// The signal that asks the command to exit, by default the image's or SIGTERM.
    pub fn stop_signal(mut self, signal: i32) -> Self {
        self.options.stop_signal = Some(signal);
        self
    }

    /// Records a limit on each run, which is for the process with the [`Monitor`](super::Monitor) to
    /// enforce. `ringlet start` does.
    pub fn timeout(mut self, limit: Option<Duration>) -> Self {
        self.options.timeout = limit;
        self
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Record {
    #[serde(rename = "format")]
    format: u32,
    /// Since 1970.
    #[serde(rename = "created")]
    pub created: Duration,
    /// As in a snapshot.
    #[serde(rename = "config")]
    pub config: VmConfig,
    #[serde(rename = "command")]
    pub command: SavedCommand,
    #[serde(rename = "options")]
    pub options: Options,
}

#[derive(Deserialize)]
struct FormatTag {
    #[serde(rename = "format")]
    format: u32,
}

/// A record without its config, which is most of the time that decoding takes.
#[derive(Deserialize)]
struct CommandOnly {
    #[serde(rename = "format")]
    format: u32,
    #[serde(rename = "command")]
    command: SavedCommand,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct SavedCommand {
    /// The program and its arguments.
    #[serde(rename = "words")]
    pub words: Vec<ByteBuf>,
    #[serde(rename = "environment")]
    environment: Vec<(ByteBuf, ByteBuf)>,
    #[serde(rename = "directory")]
    directory: ByteBuf,
    #[serde(rename = "create_directory")]
    creates_directory: bool,
    #[serde(rename = "user")]
    user: Option<String>,
    #[serde(rename = "terminal")]
    pub has_terminal: bool,
}

fn to_bytes(text: impl Into<OsString>) -> ByteBuf {
    text.into().into_vec().into()
}

pub fn to_text(bytes: &ByteBuf) -> &OsStr {
    OsStr::from_bytes(bytes)
}

impl SavedCommand {
    fn of(command: &Command) -> Result<Self> {
        if command.is_confined() {
            invalid!("a machine's command can have a user's name, but no other restriction");
        }
        let pair = |(name, value)| (to_bytes(name), to_bytes(value));
        Ok(Self {
            words: command.words().map(to_bytes).collect(),
            environment: command.chosen_variables().map(pair).collect(),
            directory: to_bytes(&command.directory),
            creates_directory: command.directory_to_create().is_some(),
            user: command.user_name.clone(),
            has_terminal: command.terminal.is_some(),
        })
    }

    /// A command for another `program`, with the same variables, directory and user.
    pub fn for_program(&self, program: &OsStr) -> Command {
        let mut command = Command::new(program);
        command.envs(self.environment.iter().map(|(name, value)| (to_text(name), to_text(value))));
        command.current_dir(to_text(&self.directory));
        command.user_name = self.user.clone();
        command
    }

    /// The command itself, with no terminal yet.
    pub fn to_command(&self) -> Command {
        let mut words = self.words.iter().map(to_text);
        let mut command = self.for_program(words.next().unwrap_or_default());
        command.args(words).create_current_dir(self.creates_directory);
        command
    }

    pub fn read(directory: &Directory) -> Result<Self> {
        read(directory, |record: &CommandOnly| record.format).map(|record| record.command)
    }
}

fn read<T: DeserializeOwned>(directory: &Directory, format: fn(&T) -> u32) -> Result<T> {
    let read = || {
        let bytes = fs::read(directory.file(RECORD))?;
        let record = decode::<T>(&bytes);
        let format = match &record {
            Ok(record) => format(record),
            Err(_) => decode::<FormatTag>(&bytes)?.format,
        };
        if format > FORMAT {
            return Err(io::Error::other(format!(
                "it has format {format}, and this Ringlet knows up to {FORMAT}; use a newer one"
            )));
        }
        record
    };
    read().map_err(directory.error("read"))
}

/// The time that a file would get as its ctime now.
pub fn file_time_now() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    now.try_into().unwrap_or_else(|_| UNIX_EPOCH.elapsed().unwrap_or_default())
}

impl Record {
    pub fn new(spec: &Spec) -> Result<Self> {
        if !spec.vm.boots() {
            invalid!(
                "a machine boots from its own disk, and so can't be warm or come from a snapshot"
            );
        }
        let mut config = spec.vm.clone().checked()?.config.for_snapshot();
        if !config.has_agent() {
            invalid!("a machine runs Ringlet's init, and can't have its own");
        }
        let Some(disk) = &mut config.scratch else {
            invalid!("a machine keeps its files on its disk, whose size therefore can't be 0");
        };
        disk.has_journal = true;
        if config.has_fds() {
            invalid!("a machine outlives this process; give its files by path, not as descriptors");
        }
        config.make_paths_absolute();
        Ok(Self {
            format: FORMAT,
            created: file_time_now(),
            config,
            command: SavedCommand::of(&spec.command)?,
            options: spec.options.clone(),
        })
    }

    pub fn read(directory: &Directory) -> Result<Self> {
        read(directory, |record: &Self| record.format)
    }

    pub fn write(&self, directory: &Directory) -> io::Result<()> {
        directory.write(RECORD, &encode(self))
    }

    /// The record of a fork. Two machines can't have the same published ports.
    pub fn for_fork(mut self) -> Result<Self> {
        let config = &mut self.config;
        let has_writable_pmem =
            config.pmem.iter().any(|pmem| !pmem.read_only && !pmem.discard_writes);
        if has_writable_pmem || config.disks.iter().any(|disk| !disk.read_only) {
            return Err(Error::Config(
                "a fork can't share a writable disk or pmem; take a snapshot with disks".into(),
            ));
        }
        for network in &mut config.networks {
            network.published.clear();
            network.published_udp.clear();
        }
        self.options.is_temporary = false;
        self.created = file_time_now();
        Ok(self)
    }

    /// Points `config` at the machine's own files. They aren't recorded, so that a store can be moved.
    pub fn locate_files(&self, config: &mut VmConfig, directory: &Directory) {
        if self.options.image.is_some() {
            config.root = Some(Root::Image(directory.file(IMAGE)));
        }
        if let Some(disk) = config.scratch.as_mut().filter(|_| !self.options.is_temporary) {
            disk.path = Some(Source::from_path(directory.file(DISK)));
        }
    }
}
