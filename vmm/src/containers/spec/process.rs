//! The description of a container's command.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use anyhow::{Context, Result, ensure};
use ringlet::{Capabilities, Command};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

/// In the order of their numbers.
const LIMITS: [&str; 16] = [
    "CPU",
    "FSIZE",
    "DATA",
    "STACK",
    "CORE",
    "RSS",
    "NPROC",
    "NOFILE",
    "MEMLOCK",
    "AS",
    "LOCKS",
    "SIGPENDING",
    "MSGQUEUE",
    "NICE",
    "RTPRIO",
    "RTTIME",
];

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub console_size: Option<Size>,
    pub user: User,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub capabilities: Option<Sets>,
    rlimits: Vec<Limit>,
    no_new_privileges: bool,
    /// This goes to the process that stands for it on the host.
    pub oom_score_adj: Option<i32>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Size {
    pub height: u16,
    pub width: u16,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    umask: Option<u32>,
    additional_gids: Vec<u32>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Sets {
    bounding: Vec<String>,
    effective: Vec<String>,
    permitted: Vec<String>,
    inheritable: Vec<String>,
    ambient: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Limit {
    r#type: String,
    soft: u64,
    hard: u64,
}

fn bits(names: &[String]) -> Result<u64> {
    names.iter().try_fold(0, |bits, name| {
        let known = name.strip_prefix("CAP_").and_then(CapabilitySet::from_name);
        Ok(bits
            | known
                .with_context(|| {
                    format!("{name:?} is no capability; `ringlet-oci features` lists them")
                })?
                .bits())
    })
}

impl Process {
    /// Takes the restrictions that this doesn't mention from the container's `first` command.
    pub fn inherit(&mut self, first: &Self) {
        if self.capabilities.is_none() {
            self.capabilities.clone_from(&first.capabilities);
        }
        if self.rlimits.is_empty() {
            self.rlimits.clone_from(&first.rlimits);
        }
        self.user.umask = self.user.umask.or(first.user.umask);
    }

    /// It has no container and no terminal yet.
    pub fn to_command(&self) -> Result<Command> {
        let (program, arguments) =
            self.args.split_first().context("process.args is empty; name a command")?;
        ensure!(
            self.cwd.is_absolute(),
            "process.cwd must be an absolute path, unlike {:?}",
            self.cwd
        );
        let User { uid, gid, umask, additional_gids } = &self.user;
        // To Linux, this id means "leave it as it is", which would be root's.
        ensure!(*uid != u32::MAX && *gid != u32::MAX, "process.user has ids below {}", u32::MAX);
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.cwd).env_clear().umask(umask.unwrap_or(0o022));
        command.user(*uid, *gid).groups(additional_gids.iter().copied());
        for text in &self.env {
            let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) =
                pair.with_context(|| format!("a variable is NAME=VALUE, unlike {text:?}"))?;
            command.env(name, value);
        }
        for Limit { r#type, soft, hard } in &self.rlimits {
            let number = LIMITS.iter().position(|&it| r#type.strip_prefix("RLIMIT_") == Some(it));
            let number = number.with_context(|| format!("{type:?} is no limit of getrlimit(2)"))?;
            command.rlimit(number as u32, *soft, *hard);
        }
        let (names, mut sets) =
            (self.capabilities.clone().unwrap_or_default(), Capabilities::default());
        sets.bounding = bits(&names.bounding)?;
        sets.effective = bits(&names.effective)?;
        sets.permitted = bits(&names.permitted)?;
        sets.inheritable = bits(&names.inheritable)?;
        sets.ambient = bits(&names.ambient)?;
        command.capabilities(sets).no_new_privileges(self.no_new_privileges);
        Ok(command)
    }
}

pub const fn status_for(signal: i32) -> u8 {
    128 + signal as u8
}

/// The status as a shell gives it.
pub fn code(status: ExitStatus) -> u8 {
    status.signal().map_or(status.code().unwrap_or_default() as u8, status_for)
}
