//! The programs that an engine wants run at points of a container's life.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_SHOWN_OUTPUT: u64 = 4096;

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
    timeout: Option<u32>,
}

fn scratch_file(text: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes()).and_then(|()| file.rewind()).map(|()| file)
}

impl Hook {
    fn run(&self, state: &Value) -> Result<()> {
        let (mut command, mut output) = (Command::new(&self.path), scratch_file("")?);
        if let Some((name, arguments)) = self.args.split_first() {
            command.arg0(name).args(arguments);
        }
        if !self.env.is_empty() {
            command.env_clear().envs(self.env.iter().filter_map(|it| it.split_once('=')));
        }
        command
            .current_dir(state["bundle"].as_str().unwrap_or("/"))
            .stdin(scratch_file(&state.to_string())?);
        let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
        if let Some(seconds) = self.timeout {
            let end = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
            let limit = Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
            if rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&limit))
            })? == 0
            {
                child.kill().and_then(|()| child.wait())?;
                bail!("it took more than its {seconds} s");
            }
        }
        let (status, mut text) = (child.wait()?, Vec::new());
        output.rewind().and_then(|()| output.take(MAX_SHOWN_OUTPUT).read_to_end(&mut text))?;
        ensure!(status.success(), "{status}: {}", String::from_utf8_lossy(&text).trim());
        Ok(())
    }

    fn run_as(&self, kind: &str, state: &Value) -> Result<()> {
        self.run(state).with_context(|| format!("the {kind} hook {} failed", self.path.display()))
    }
}

/// Stops at the first failure.
pub fn require(kind: &str, hooks: &[Hook], state: &Value) -> Result<()> {
    hooks.iter().try_for_each(|hook| hook.run_as(kind, state))
}

/// Only warns of failures.
pub fn attempt(kind: &str, hooks: &[Hook], state: &Value) {
    for error in hooks.iter().filter_map(|hook| hook.run_as(kind, state).err()) {
        tracing::warn!("{error:#}");
    }
}
