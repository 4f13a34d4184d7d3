//! OCI hooks: programs that run on the host at points of a container's lifecycle.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::Timespec;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::pidfd::PidFd;
use super::state::State;

/// How much of a failed hook's output goes into the error message.
const MAX_OUTPUT_LEN: u64 = 4096;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hooks {
    pub prestart: Vec<Hook>,
    pub create_runtime: Vec<Hook>,
    pub create_container: Vec<Hook>,
    pub poststart: Vec<Hook>,
    pub poststop: Vec<Hook>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Hook {
    path: PathBuf,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
    /// In seconds.
    timeout: Option<u32>,
}

/// Runs the hooks in order, and stops at the first failure.
pub fn run(kind: &str, hooks: &[Hook], state: &State) -> Result<()> {
    for hook in hooks {
        hook.run(state).with_context(|| hook.failure_message(kind))?;
    }
    Ok(())
}

/// Runs all the hooks in order, and warns of each failure.
pub fn run_or_warn(kind: &str, hooks: &[Hook], state: &State) {
    for hook in hooks {
        if let Err(error) = hook.run(state) {
            tracing::warn!("{}: {error:#}", hook.failure_message(kind));
        }
    }
}

fn memfd_with(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}

impl Hook {
    fn failure_message(&self, kind: &str) -> String {
        format!("the {kind} hook {} failed", self.path.display())
    }

    fn run(&self, state: &State) -> Result<()> {
        let mut command = Command::new(&self.path);
        if let Some((name, arguments)) = self.args.split_first() {
            command.arg0(name).args(arguments);
        }
        if !self.env.is_empty() {
            let variables = self.env.iter().filter_map(|variable| variable.split_once('='));
            command.env_clear().envs(variables);
        }
        let mut output = memfd_with(b"")?;
        command.current_dir(&state.bundle).stdin(memfd_with(&serde_json::to_vec(state)?)?);
        let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;

        if let Some(seconds) = self.timeout {
            let timeout = Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
            if !PidFd::open(child.id() as i32)?.wait(Some(&timeout))? {
                child.kill()?;
                child.wait()?;
                bail!("it took more than its {seconds} s");
            }
        }
        let status = child.wait()?;
        let mut text = Vec::new();
        output.rewind()?;
        output.take(MAX_OUTPUT_LEN).read_to_end(&mut text)?;
        ensure!(status.success(), "{status}: {}", String::from_utf8_lossy(&text).trim());
        Ok(())
    }
}
