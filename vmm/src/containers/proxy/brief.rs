//! Proxies that last a few seconds. `docker top` asks the runtime for PIDs, and gives them to the host's `ps`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::stdio;

use super::identity::Identity;
use crate::containers::error::ErrorReporter;
use crate::containers::fork::ChildProcess;
use crate::containers::namespaces::Namespaces;
use crate::containers::spec::Process;
use crate::containers::state::GuestProcess;
use crate::containers::store::Record;

const LIFETIME: Duration = Duration::from_secs(10);
/// Bounds the processes that a guest's list can cost the host.
const MAX_PROXIES: usize = 1000;

/// Gives each of a container's `processes` a proxy, and returns their PIDs.
pub fn spawn_brief(
    container: &Record,
    processes: &[GuestProcess],
    report_error: ErrorReporter,
) -> Result<Vec<i32>> {
    let engine = Identity::new(&container.process);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let mut namespaces = Namespaces::of(container.pid)?;
    namespaces.join_pid_namespace()?;

    let mut spawn = |GuestProcess { uid, command, .. }: &GuestProcess| {
        let args = command.split(' ').map(String::from).collect();
        let mut process = Process { args, ..Process::default() };
        process.user.uid = *uid;
        process.user.gid = container.process.user.gid;
        let identity = engine.of(&process);
        let mut proxy = ChildProcess::spawn(report_error, |parent| {
            let mut kept_fds = namespaces.fds();
            kept_fds.push(parent.socket().as_raw_fd());
            let mut enter = || {
                // The engine reads the caller's output to its end.
                stdio::dup2_stdin(&null)?;
                stdio::dup2_stdout(&null)?;
                stdio::dup2_stderr(&null)?;
                container.cgroup.add_process(0)?;
                identity.hide_host_state(&kept_fds)?;
                namespaces.join_remaining()?;
                identity.drop_privileges().context("can't set up a proxy")
            };
            let entered = enter();
            parent.reply(entered.as_ref());
            if entered.is_ok() {
                thread::sleep(LIFETIME);
            }
            Ok(0)
        })?;
        proxy.channel.receive_reply::<()>()?;
        Ok(proxy.pid.as_raw_pid())
    };
    processes.iter().take(MAX_PROXIES).map(&mut spawn).collect()
}
