//! `process`: what to run, and with which privileges.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::reader;
use crate::{Capabilities, Command};

/// The names after `RLIMIT_`, in the order of their numbers.
const RLIMIT_NAMES: &str = "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING \
    MSGQUEUE NICE RTPRIO RTTIME";
const DEFAULT_UMASK: u32 = 0o022;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub console_size: Option<ConsoleSize>,
    pub user: User,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub capabilities: Option<CapabilityNames>,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    /// Applies on the host and in the guest.
    pub oom_score_adj: Option<i32>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct ConsoleSize {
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
pub struct CapabilityNames {
    bounding: Vec<String>,
    effective: Vec<String>,
    permitted: Vec<String>,
    inheritable: Vec<String>,
    ambient: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Rlimit {
    r#type: String,
    soft: u64,
    hard: u64,
}

fn capability_mask(names: &[String]) -> Result<u64> {
    let mut mask = 0;
    for name in names {
        let capability = name.strip_prefix("CAP_").and_then(CapabilitySet::from_name);
        let capability = capability.with_context(|| {
            format!("{name:?} is no capability; `ringlet-oci features` lists them")
        })?;
        mask |= capability.bits();
    }
    Ok(mask)
}

impl CapabilityNames {
    fn to_sets(&self) -> Result<Capabilities> {
        let mut sets = Capabilities::default();
        for (set, names) in [
            (&mut sets.bounding, &self.bounding),
            (&mut sets.effective, &self.effective),
            (&mut sets.permitted, &self.permitted),
            (&mut sets.inheritable, &self.inheritable),
            (&mut sets.ambient, &self.ambient),
        ] {
            *set = capability_mask(names)?;
        }
        Ok(sets)
    }
}

impl Rlimit {
    fn resource(&self) -> Result<u32> {
        let name = self.r#type.strip_prefix("RLIMIT_");
        let number = RLIMIT_NAMES.split(' ').position(|known| Some(known) == name);
        Ok(number.with_context(|| format!("{:?} is no limit of getrlimit(2)", self.r#type))? as u32)
    }
}

impl Process {
    /// Reads the file of `exec --process`.
    pub fn read(path: &Path) -> Result<Self> {
        reader::read(path, "process")
    }

    /// Copies the capabilities, rlimits and umask of the container's `init` process, where unset.
    pub fn inherit_restrictions(&mut self, init: &Self) {
        if self.capabilities.is_none() {
            self.capabilities.clone_from(&init.capabilities);
        }
        if self.rlimits.is_empty() {
            self.rlimits.clone_from(&init.rlimits);
        }
        self.user.umask = self.user.umask.or(init.user.umask);
    }

    /// The caller adds the container and the terminal.
    pub fn to_command(&self) -> Result<Command> {
        let (program, arguments) =
            self.args.split_first().context("process.args is empty; name a command")?;
        let cwd = &self.cwd;
        ensure!(cwd.is_absolute(), "process.cwd must be an absolute path, unlike {cwd:?}");
        let User { uid, gid, umask, additional_gids } = &self.user;
        // To setresuid(2), -1 means "unchanged", so the process would stay root.
        ensure!(*uid != u32::MAX && *gid != u32::MAX, "process.user has ids below {}", u32::MAX);

        let mut command = Command::new(program);
        command.args(arguments).current_dir(cwd).env_clear().umask(umask.unwrap_or(DEFAULT_UMASK));
        command.user(*uid, *gid).groups(additional_gids.iter().copied());
        for variable in &self.env {
            let pair = variable.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) =
                pair.with_context(|| format!("a variable is NAME=VALUE, unlike {variable:?}"))?;
            command.env(name, value);
        }
        for rlimit in &self.rlimits {
            command.rlimit(rlimit.resource()?, rlimit.soft, rlimit.hard);
        }
        if let Some(score) = self.oom_score_adj.filter(|&score| score != 0) {
            command.oom_score_adj(score);
        }
        let capabilities = self.capabilities.clone().unwrap_or_default().to_sets()?;
        command.capabilities(capabilities).no_new_privileges(self.no_new_privileges);
        Ok(command)
    }
}
