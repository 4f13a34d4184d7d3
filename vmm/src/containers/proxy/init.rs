//! The proxy of a container's first command. Its id is the container's.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::{fs, process};

use anyhow::{Context, Result};
use libc::{SIGKILL, SIGWINCH};
use rustix::process::{WaitOptions, setsid, waitpid};
use rustix::thread::UnshareFlags;

use super::Disguise;
use crate::fork::{self, Forked, OWN_FAILURE};
use crate::link::Link;
use crate::process::status_for;
use crate::signals::{Catcher, Target};
use crate::spec::{IdRange, Spec};
use crate::{mounts, sys};

/// The monitor's hold on the proxy, which exits once this is dropped and the monitor has ended.
pub struct FirstProxy {
    pub pid: i32,
    /// Brings the number of each signal that the proxy gets, and closes if the proxy is killed.
    pub link: Link,
    /// What the proxy will exit with.
    pub status: u8,
    has_user_namespace: bool,
}

impl FirstProxy {
    /// Starts process 1 of new namespaces. For the hooks' sake, it shares this process's mounts until
    /// it [enters](Self::enter) the container.
    pub fn spawn(spec: &Spec, disguise: Disguise) -> Result<Self> {
        let monitor = Target::open(process::id() as i32)?;
        let has_user_namespace = disguise.is_for_root && spec.has_id_mappings();
        // This parent exits at once, so that the engine inherits the proxy and can await it.
        let Forked { pid: parent, mut link } = Forked::spawn(|link| {
            let reporter = link.try_clone()?;
            let started = make_namespaces(spec).and_then(|()| {
                fork::spawn(|| stand_in(disguise, has_user_namespace, link, &monitor))
            });
            reporter.reply(started.as_ref().map(|pid| pid.as_raw_pid()));
            Ok(0)
        })?;
        rustix::io::retry_on_intr(|| waitpid(Some(parent), WaitOptions::empty()))?;
        Ok(Self { pid: link.await_reply()?, link, status: OWN_FAILURE, has_user_namespace })
    }

    /// Has the proxy make the engine's view in the `stage` its root.
    pub fn enter(&mut self, spec: &Spec, stage: &Path) -> Result<()> {
        self.link.send(&stage)?;
        self.link.await_reply::<()>()?;
        if self.has_user_namespace {
            self.write_map("uid_map", &spec.linux.uid_mappings)?;
            self.write_map("gid_map", &spec.linux.gid_mappings)?;
        }
        self.link.send(&())?;
        self.link.await_reply()
    }

    fn write_map(&self, name: &str, ranges: &[IdRange]) -> Result<()> {
        let line = |range: &IdRange| format!("{} {} {}\n", range.container, range.host, range.size);
        fs::write(format!("/proc/{}/{name}", self.pid), String::from_iter(ranges.iter().map(line)))
            .with_context(|| format!("the host refuses the id mappings for {name}"))
    }
}

impl Drop for FirstProxy {
    fn drop(&mut self) {
        self.link.reply(Ok(self.status));
    }
}

fn make_namespaces(spec: &Spec) -> Result<()> {
    let kinds = UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    sys::unshare(kinds | UnshareFlags::NEWCGROUP).context("can't make namespaces")?;
    if let Some(name) = spec.hostname.as_ref().filter(|name| !name.is_empty()) {
        rustix::system::sethostname(name.as_bytes()).context("can't set the hostname")?;
    }
    if let Some(name) = &spec.domainname {
        rustix::system::setdomainname(name.as_bytes()).context("can't set the domain name")?;
    }
    Ok(())
}

/// The proxy's life. It reports its failures to the monitor.
fn stand_in(
    disguise: Disguise,
    has_user_namespace: bool,
    mut link: Link,
    monitor: &Target,
) -> Result<u8> {
    // The monitor gets the terminal's signals by itself.
    setsid()?;
    let Some(stage) = link.receive::<PathBuf>() else { return Ok(OWN_FAILURE) };
    let kept = [link.socket().as_raw_fd(), monitor.as_fd().as_raw_fd()];
    let entered = disguise.leave_host(&kept).and_then(|()| {
        mounts::enter_view(&stage).context("can't enter the container's root")?;
        if has_user_namespace {
            sys::unshare(UnshareFlags::NEWUSER).context("can't make a user namespace")?;
        }
        Ok(())
    });
    link.reply(entered.as_ref());
    let Some(()) = link.receive() else { return Ok(OWN_FAILURE) };

    let settle = || {
        disguise.settle()?;
        let sender = link.try_clone()?;
        Catcher::new()?.forward(move |signal| {
            if signal != SIGWINCH {
                drop(sender.send(&signal));
            }
        })
    };
    let settled = settle().context("can't set up the container's process");
    link.reply(settled.as_ref());
    let Ok(()) = settled else { return Ok(OWN_FAILURE) };
    // Only a monitor that is killed leaves no status.
    let status = link.await_reply().unwrap_or(status_for(SIGKILL));
    // The engine cleans up after this process, and by then the VM must have let go of everything.
    monitor.await_exit()?;
    Ok(status)
}
