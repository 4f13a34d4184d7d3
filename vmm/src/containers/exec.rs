//! Starts an additional process in a running container, with a proxy on the host.

use std::io::{stderr, stdin, stdout};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};

use super::channel::Channel;
use super::console;
use super::error::ErrorReporter;
use super::exit_status::{KILLED, RUNTIME_FAILURE};
use super::fork::ChildProcess;
use super::namespaces::Namespaces;
use super::options::{ExecOptions, ProcessOptions};
use super::pod::{CannotExecute, Launch, Request};
use super::proxy::Identity;
use super::signals::{ProcessEvent, SignalCatcher};
use super::spec::Process;
use super::state::Status;
use super::store::{self, Container};

pub fn run(
    container: &Container,
    exec: &ExecOptions,
    options: &ProcessOptions,
    report_error: ErrorReporter,
) -> Result<u8> {
    let process = resolve_process(exec, &container.record.process)?;
    console::check_options(&process, options)?;
    container.expect(&[Status::Running])?;
    let mut pod = container.record.pod.connect()?;
    let identity = Identity::new(&process);
    let mut namespaces = Namespaces::of(container.record.pid)?;
    namespaces.join_pid_namespace()?;

    let mut proxy = ChildProcess::spawn(report_error, |parent| {
        let mut kept_fds = namespaces.fds();
        kept_fds.extend([parent.socket().as_raw_fd(), pod.socket().as_raw_fd()]);
        let mut start = || {
            container.record.cgroup.add_process(0)?;
            console::set_oom_score(&process);
            console::start_session(&process, options)?;
            identity.hide_host_state(&kept_fds)?;
            namespaces.join_remaining()?;
            identity.drop_privileges().context("can't set up the command's process")?;
            request_exec(&mut pod, &container.record.name, &process)
        };
        let started = start();
        parent.reply(started.as_ref());
        if started.is_err() {
            return Ok(RUNTIME_FAILURE);
        }
        // No status comes if the container exits first, which kills its other processes.
        Ok(pod.receive_reply().unwrap_or(KILLED))
    })?;
    // The pod kills the process when this socket closes, so only the proxy may keep it open.
    drop(pod);
    let signals = SignalCatcher::new()?;
    proxy.channel.receive_reply::<()>()?;
    store::write_pid_file(options, proxy.pid.as_raw_pid())?;
    if options.detach { Ok(0) } else { proxy.wait(signals, process.terminal) }
}

fn resolve_process(exec: &ExecOptions, init: &Process) -> Result<Process> {
    let mut process = match &exec.process_file {
        Some(path) => Process::read(path)?,
        None => Process { args: exec.args.clone(), terminal: false, ..init.clone() },
    };
    process.inherit_restrictions(init);
    process.terminal |= exec.terminal;
    process.cwd = exec.cwd.clone().unwrap_or(process.cwd);
    process.env.extend(exec.env.iter().cloned());
    process.user.uid = exec.uid.unwrap_or(process.user.uid);
    process.user.gid = exec.gid.unwrap_or(process.user.gid);
    Ok(process)
}

/// The proxy's side of [`Request::Launch`], up to the start of the process.
fn request_exec(pod: &mut Channel, name: &str, process: &Process) -> Result<()> {
    let signals = SignalCatcher::new()?;
    let launch = Launch { process: process.clone(), container: None, disks: Vec::new() };
    let request = Request::Launch(name.into(), launch.into());
    pod.send_with_fds(&request, &[stdin().as_fd(), stdout().as_fd(), stderr().as_fd()])?;
    if let Some((_, message)) = pod.receive_reply::<Option<CannotExecute>>()? {
        bail!(message);
    }
    let events = pod.try_clone()?;
    signals.forward(move |signal| _ = events.send(&ProcessEvent::from_signal(signal)))
}
