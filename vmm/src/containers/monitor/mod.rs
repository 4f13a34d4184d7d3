//! The monitor: the process that owns a container's VM, from `create` until the container exits.

mod server;

use std::io::{self, ErrorKind};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};

use super::channel::{Channel, Request};
use super::error::{Error, ErrorReporter};
use super::exit_status::{self, CANNOT_EXECUTE, KILLED, NOT_FOUND, RUNTIME_FAILURE};
use super::options::ProcessOptions;
use super::plan::Plan;
use super::proxy::{Identity, InitProxy};
use super::signals::SignalCatcher;
use super::spec::Spec;
use super::store::Store;
use super::{console, hooks, namespaces, threads};
use crate::{Child, Vm};

pub struct Monitor<'a> {
    pub store: &'a Store,
    pub id: &'a str,
    pub spec: &'a Spec,
    pub options: &'a ProcessOptions,
    pub listener: UnixListener,
    pub report_error: ErrorReporter,
}

impl Monitor<'_> {
    /// Returns the monitor's exit status. Until the container has started, an error goes to the
    /// waiting `create` or `start`, which reports it.
    pub fn run(self, mut plan: Plan, mut creator: Channel) -> Result<u8> {
        // Wait until the creator has moved this process into the cgroup, which the proxy inherits.
        let Some(()) = creator.receive() else { return Ok(RUNTIME_FAILURE) };
        let proxy = self.spawn_proxy();
        creator.reply(proxy.as_ref().map(|proxy| proxy.pid));
        let Ok(mut proxy) = proxy else { return Ok(RUNTIME_FAILURE) };

        // Wait until the creator has run the prestart and createRuntime hooks.
        let Some(()) = creator.receive() else { return Ok(RUNTIME_FAILURE) };
        let staging = self.set_up_mounts(&mut plan, &mut proxy);
        creator.reply(staging.as_ref().map(drop));
        let Ok(staging) = staging else { return Ok(RUNTIME_FAILURE) };
        drop(creator);

        proxy.exit_status = self.run_container(plan, &staging, &mut proxy.channel)?;
        Ok(proxy.exit_status)
    }

    fn spawn_proxy(&self) -> Result<InitProxy> {
        let identity = Identity::new(&self.spec.process);
        console::start_session(&self.spec.process, self.options)?;
        namespaces::enter(self.spec)?;
        InitProxy::spawn(self.spec, identity, self.report_error)
    }

    /// Returns the staging directory.
    fn set_up_mounts(&self, plan: &mut Plan, proxy: &mut InitProxy) -> Result<PathBuf> {
        let container = self.store.open(self.id)?;
        hooks::run("createContainer", &self.spec.hooks.create_container, &container.state())?;
        let staging = container.staging_dir();
        plan.stage_mounts(self.spec, &staging)?;
        proxy.enter_container(self.spec, &staging)?;
        Ok(staging)
    }

    fn run_container(self, mut plan: Plan, staging: &Path, proxy: &mut Channel) -> Result<u8> {
        let is_start = |request: &Request| matches!(request, Request::Start);
        let starter = match self.wait_for_request(proxy, is_start)? {
            Continue(starter) => starter,
            Break(signal) => return Ok(exit_status::from_signal(signal)),
        };
        if self.spec.is_pod_sandbox() {
            return self.run_pod_sandbox(starter, proxy);
        }

        let signals = SignalCatcher::new()?;
        let booted = self.boot(&mut plan, staging, &starter, proxy);
        starter.reply(booted.as_ref().map(drop));
        drop(starter);
        match booted {
            Ok((vm, Ok(init))) => server::serve(self.listener, vm, init, signals),
            Ok((_vm, Err(error))) => Ok(self.report_spawn_error(error)),
            Err(_) => Ok(RUNTIME_FAILURE),
        }
    }

    /// The inner error says that the init process can't be executed. That doesn't fail `start`, since
    /// engines tell "not found" from "not executable" by the container's exit status.
    fn boot(
        &self,
        plan: &mut Plan,
        staging: &Path,
        starter: &Channel,
        proxy: &Channel,
    ) -> Result<(Vm, crate::Result<Child>)> {
        let record_interfaces = |interfaces: &[String]| starter.reply(Ok(interfaces));
        let prepared = plan.prepare_vm(self.spec, staging, record_interfaces)?;
        // The sandbox is on now. An earlier thread would have escaped it.
        raise_proxy_signals(proxy.try_clone()?)?;
        let vm = prepared.start()?;
        if self.spec.process.terminal {
            let (rows, columns) = console::window_size(io::stdout());
            plan.command.terminal(rows, columns);
        }
        match plan.command.spawn(&vm) {
            result @ (Ok(_) | Err(crate::Error::Spawn { .. })) => Ok((vm, result)),
            Err(error) => Err(error.into()),
        }
    }

    fn report_spawn_error(&self, error: crate::Error) -> u8 {
        let status = match &error {
            crate::Error::Spawn { source, .. } if source.kind() == ErrorKind::NotFound => NOT_FOUND,
            _ => CANNOT_EXECUTE,
        };
        (self.report_error)(Error::new(error.into()));
        status
    }

    /// A pod's pause container gets no VM. It only keeps the namespaces, until the first signal.
    fn run_pod_sandbox(&self, starter: Channel, proxy: &mut Channel) -> Result<u8> {
        let redirected_interfaces: [String; 0] = [];
        starter.reply(Ok(redirected_interfaces));
        starter.reply(Ok(()));
        let is_signal = |request: &Request| matches!(request, Request::Signal { number: 1.., .. });
        if let Continue(client) = self.wait_for_request(proxy, is_signal)? {
            client.reply(Ok(()));
        }
        Ok(0)
    }

    /// Returns the client that sends the expected request, and refuses all other requests. Breaks with
    /// the signal's number if the proxy gets a signal first.
    fn wait_for_request(
        &self,
        proxy: &mut Channel,
        is_expected: fn(&Request) -> bool,
    ) -> Result<ControlFlow<i32, Channel>> {
        loop {
            let mut fds = [
                PollFd::new(proxy.socket(), PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                return Ok(Break(proxy.receive().unwrap_or(libc::SIGKILL)));
            }
            let mut client = Channel::new(self.listener.accept()?.0);
            match client.receive() {
                Some(request) if is_expected(&request) => return Ok(Continue(client)),
                _ => client.reply::<()>(Err(&anyhow!("container {} has no VM", self.id))),
            }
        }
    }
}

/// Raises each signal that the proxy gets in the monitor too, and exits if the proxy is killed.
fn raise_proxy_signals(mut proxy: Channel) -> Result<()> {
    threads::spawn("proxy", move || {
        while let Some(signal) = proxy.receive() {
            let _ = signal_hook::low_level::raise(signal);
        }
        process::exit(KILLED.into())
    })
}
