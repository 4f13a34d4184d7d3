//! `ringlet-oci exec`.

use std::io::{stderr, stdin, stdout};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::fork::{Forked, OWN_FAILURE};
use crate::handles::Handles;
use crate::link::{self, Link, Request};
use crate::namespaces::Namespaces;
use crate::process::{Process, status_for};
use crate::proxy::Disguise;
use crate::signals::{Catcher, Notice};
use crate::store::{Status, Store};
use crate::{Id, cgroup, spec};

#[derive(clap::Args)]
pub struct Arguments {
    /// The command, as the JSON of config.json's `process` [default: like the container's first]
    #[arg(long, short, value_name = "FILE")]
    process: Option<PathBuf>,
    /// Return once the command has started
    #[arg(long, short)]
    detach: bool,
    /// Give the command a terminal
    #[arg(long, short)]
    tty: bool,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(long, short, value_name = "K=V")]
    env: Vec<String>,
    /// The ids to run as
    #[arg(long, short, value_name = "UID[:GID]", value_parser = user)]
    user: Option<(u32, Option<u32>)>,
    #[command(flatten)]
    handles: Handles,
    #[command(flatten)]
    id: Id,
    /// The command and its arguments
    #[arg(
        trailing_var_arg = true,
        value_name = "CMD",
        required_unless_present = "process",
        conflicts_with = "process"
    )]
    command: Vec<String>,
}

fn user(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    match text.split_once(':') {
        Some((uid, gid)) => Ok((uid.parse()?, Some(gid.parse()?))),
        None => Ok((text.parse()?, None)),
    }
}

impl Arguments {
    fn describe(&self, first: &Process) -> Result<Process> {
        let read = |path| spec::read(path, "process");
        let mut process = self.process.as_deref().map_or_else(|| Ok(first.clone()), read)?;
        if self.process.is_none() {
            (process.args, process.terminal) = (self.command.clone(), false);
        }
        process.terminal |= self.tty;
        process.inherit(first);
        process.cwd = self.cwd.clone().unwrap_or(process.cwd);
        process.env.extend(self.env.iter().cloned());
        if let Some((uid, gid)) = self.user {
            (process.user.uid, process.user.gid) = (uid, gid.unwrap_or(process.user.gid));
        }
        Ok(process)
    }
}

fn launch(monitor: &mut Link, process: &Process) -> Result<()> {
    let catcher = Catcher::new()?;
    monitor.send(&Request::Exec(process.clone().into()))?;
    monitor.await_reply::<()>()?;
    link::pass(monitor.socket(), b"\n", &[stdin().as_fd(), stdout().as_fd(), stderr().as_fd()])?;
    let sender = monitor.try_clone()?;
    catcher.forward(move |signal| drop(sender.send(&Notice::of(signal))))?;
    monitor.await_reply()
}

pub fn run(store: &Store, arguments: Arguments) -> Result<u8> {
    let (container, handles) = (store.open(&arguments.id.id)?, &arguments.handles);
    let process = arguments.describe(&container.record.process)?;
    handles.check(&process, !arguments.detach)?;
    let (mut monitor, disguise) = (container.connect(Status::Running)?, Disguise::new(&process));
    let mut namespaces = Namespaces::of(container.record.pid)?;
    namespaces.choose_for_children()?;
    let mut proxy = Forked::spawn(|parent| {
        let mut kept_files = namespaces.files();
        kept_files.extend([parent.socket().as_raw_fd(), monitor.socket().as_raw_fd()]);
        let launched = (cgroup::join(&container.record.cgroups))
            .and_then(|()| handles.take_over(&process))
            .and_then(|()| disguise.leave_host(&kept_files))
            .and_then(|()| namespaces.join())
            .and_then(|()| disguise.settle().context("can't set up the command's process"))
            .and_then(|()| launch(&mut monitor, &process));
        parent.reply(launched.as_ref());
        let Ok(()) = launched else { return Ok(OWN_FAILURE) };
        // The end of a container kills its other commands.
        Ok(monitor.await_reply().unwrap_or(status_for(libc::SIGKILL)))
    })?;
    // The monitor kills the command once the proxy's end has closed.
    drop(monitor);
    let catcher = Catcher::new()?;
    proxy.link.await_reply::<()>()?;
    handles.announce(proxy.pid.as_raw_pid())?;
    if arguments.detach { Ok(0) } else { proxy.attend(catcher, process.terminal) }
}
