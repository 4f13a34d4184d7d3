//! The proxy of a container's init process. Engines take its PID for the container's.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::{fs, process};

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, setsid, waitpid};
use rustix::thread::UnshareFlags;

use super::identity::Identity;
use crate::containers::channel::Channel;
use crate::containers::error::ErrorReporter;
use crate::containers::exit_status::{KILLED, RUNTIME_FAILURE};
use crate::containers::fork::{self, ChildProcess};
use crate::containers::pidfd::PidFd;
use crate::containers::signals::SignalCatcher;
use crate::containers::spec::{IdMapping, Spec};
use crate::containers::{mounts, sys};

/// The monitor's handle to the proxy. The proxy exits once this is dropped and the monitor has exited.
pub struct InitProxy {
    pub pid: i32,
    /// Receives the number of each signal that the proxy catches, and closes if the proxy is killed.
    pub channel: Channel,
    /// The status that the proxy will exit with.
    pub exit_status: u8,
    has_user_namespace: bool,
}

impl InitProxy {
    /// Starts the proxy as PID 1 of new namespaces. Until [`Self::enter_container`] it shares the
    /// monitor's mount namespace, where hooks expect to find the host's files.
    pub fn spawn(spec: &Spec, identity: Identity, report_error: ErrorReporter) -> Result<Self> {
        let monitor = PidFd::open(process::id() as i32)?;
        let has_user_namespace = identity.engine_is_root && spec.has_id_mappings();
        // The intermediate process exits at once, so that the engine, a subreaper, inherits the proxy.
        let intermediate = ChildProcess::spawn(report_error, |channel| {
            let reply_channel = channel.try_clone()?;
            let spawned = unshare_namespaces(spec).and_then(|()| {
                fork::spawn(report_error, || run(identity, has_user_namespace, channel, &monitor))
            });
            reply_channel.reply(spawned.as_ref().map(|pid| pid.as_raw_pid()));
            Ok(0)
        })?;
        rustix::io::retry_on_intr(|| waitpid(Some(intermediate.pid), WaitOptions::empty()))?;
        let mut channel = intermediate.channel;
        let pid = channel.receive_reply()?;
        Ok(Self { pid, channel, exit_status: RUNTIME_FAILURE, has_user_namespace })
    }

    /// Has the proxy pivot into the view in `staging`, and drop its privileges.
    pub fn enter_container(&mut self, spec: &Spec, staging: &Path) -> Result<()> {
        self.channel.send(&staging)?;
        self.channel.receive_reply::<()>()?;
        if self.has_user_namespace {
            self.write_id_map("uid_map", &spec.linux.uid_mappings)?;
            self.write_id_map("gid_map", &spec.linux.gid_mappings)?;
        }
        self.channel.send(&())?;
        self.channel.receive_reply()
    }

    fn write_id_map(&self, file: &str, mappings: &[IdMapping]) -> Result<()> {
        let mut lines = String::new();
        for IdMapping { container_id, host_id, size } in mappings {
            lines += &format!("{container_id} {host_id} {size}\n");
        }
        fs::write(format!("/proc/{}/{file}", self.pid), lines)
            .with_context(|| format!("the host refuses the id mappings for {file}"))
    }
}

impl Drop for InitProxy {
    fn drop(&mut self) {
        self.channel.reply(Ok(self.exit_status));
    }
}

fn unshare_namespaces(spec: &Spec) -> Result<()> {
    let flags = UnshareFlags::NEWPID
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWCGROUP;
    sys::unshare(flags).context("can't make namespaces")?;
    if let Some(name) = spec.hostname() {
        rustix::system::sethostname(name.as_bytes()).context("can't set the hostname")?;
    }
    if let Some(name) = &spec.domainname {
        rustix::system::setdomainname(name.as_bytes()).context("can't set the domain name")?;
    }
    Ok(())
}

/// The proxy's main function. Errors during the setup go to the monitor.
fn run(
    identity: Identity,
    has_user_namespace: bool,
    mut channel: Channel,
    monitor: &PidFd,
) -> Result<u8> {
    // The monitor gets the terminal's signals itself, so the proxy must not forward them too.
    setsid()?;
    let Some(staging) = channel.receive::<PathBuf>() else { return Ok(RUNTIME_FAILURE) };
    let enter = || {
        identity.hide_host_state(&[channel.socket().as_raw_fd(), monitor.as_fd().as_raw_fd()])?;
        mounts::enter_view(&staging).context("can't enter the container's root")?;
        if has_user_namespace {
            sys::unshare(UnshareFlags::NEWUSER).context("can't make a user namespace")?;
        }
        anyhow::Ok(())
    };
    channel.reply(enter().as_ref());

    // Wait until the monitor has written the ID maps.
    let Some(()) = channel.receive() else { return Ok(RUNTIME_FAILURE) };
    let finish = || {
        identity.drop_privileges()?;
        let sender = channel.try_clone()?;
        SignalCatcher::new()?.forward(move |signal| {
            if signal != libc::SIGWINCH {
                let _ = sender.send(&signal);
            }
        })
    };
    let finished = finish().context("can't set up the container's process");
    channel.reply(finished.as_ref());
    if finished.is_err() {
        return Ok(RUNTIME_FAILURE);
    }

    // The monitor sends a status unless it is killed.
    let status = channel.receive_reply().unwrap_or(KILLED);
    // The engine cleans up when the proxy exits, so the VM must have released its mounts and taps first.
    monitor.wait(None)?;
    Ok(status)
}
