//! The monitor: the process that looks after one container, from `create` until the container exits.

use std::fs::File;
use std::io::{self, PipeReader};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;
use std::process;
use std::sync::mpsc;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};

use super::channel::Channel;
use super::error::Error;
use super::exit_status::{self, KILLED, RUNTIME_FAILURE};
use super::namespaces::NetworkMode;
use super::options::{ProcessOptions, RuntimeOptions};
use super::plan::Plan;
use super::pod::{self, CannotExecute, Launch, Pod, Request, SharedDisk, Size};
use super::proxy::{Identity, InitProxy};
use super::signals::{ProcessEvent, SignalCatcher};
use super::spec::Spec;
use super::stats::Stats;
use super::store::Store;
use super::{console, devices, hooks, mounts, namespaces, threads};
use crate::Container;

const MANAGER_ANNOTATION: &str = "io.container.manager";

pub struct Monitor<'a> {
    pub store: &'a Store,
    pub id: &'a str,
    /// The container's name in its pod.
    pub name: &'a str,
    pub spec: &'a Spec,
    pub runtime: &'a RuntimeOptions,
    pub options: &'a ProcessOptions,
    pub listener: UnixListener,
    pub pod: &'a Pod,
    /// The request that joins the pod.
    pub join: &'a Request,
    /// The connection that keeps the container in its pod. `None` until a new pod has started.
    pub membership: Option<Channel>,
    /// The standard error of a pod that this monitor has started.
    pub pod_errors: Option<PipeReader>,
}

/// What the init process starts with.
struct Prepared {
    container: Container,
    disks: Vec<(SharedDisk, File)>,
}

impl Monitor<'_> {
    /// Returns the monitor's exit status. Until the container has started, an error goes to the
    /// waiting `create` or `start`, which reports it.
    pub fn run(mut self, plan: Plan, mut creator: Channel) -> Result<u8> {
        // Wait until the creator has moved this process into the cgroup, which its children inherit.
        let Some(()) = creator.receive() else { return Ok(RUNTIME_FAILURE) };
        let proxy = self.spawn_processes(&plan, &creator);
        creator.reply(proxy.as_ref().map(|proxy| proxy.pid));
        let Ok(mut proxy) = proxy else { return Ok(RUNTIME_FAILURE) };

        // Wait until the creator has run the prestart and createRuntime hooks.
        let Some(()) = creator.receive() else { return Ok(RUNTIME_FAILURE) };
        let prepared = self.prepare(plan, &mut proxy);
        creator.reply(prepared.as_ref().map(drop));
        let Ok(prepared) = prepared else { return Ok(RUNTIME_FAILURE) };
        drop(creator);

        let status = match self.wait_for_start(&mut proxy.channel)? {
            Continue(starter) => self.run_container(prepared, starter, &proxy),
            Break(signal) => {
                self.pod.leave(self.name, false).map(|_| exit_status::from_signal(signal))
            }
        };
        mounts::withdraw(&self.pod.path, self.name);
        proxy.exit_status = status?;
        Ok(proxy.exit_status)
    }

    fn spawn_processes(&mut self, plan: &Plan, creator: &Channel) -> Result<InitProxy> {
        let identity = Identity::new(&self.spec.process);
        console::set_oom_score(&self.spec.process);
        if self.membership.is_some() {
            namespaces::enter(&plan.network, Some(self.pod.pid()?))?;
        } else {
            self.start_pod(plan, creator)?;
        }
        let cpus = &self.spec.linux.resources.cpu.cpus;
        if !cpus.is_empty() {
            self.pod.set_cpus(self.name, Some(cpus))?;
        }
        console::start_session(&self.spec.process, self.options)?;
        let proxy = InitProxy::spawn(self.spec, identity, self.runtime.report_error)?;
        namespaces::offer(self.pod, self.name, proxy.pid)?;
        Ok(proxy)
    }

    fn start_pod(&mut self, plan: &Plan, creator: &Channel) -> Result<()> {
        let record = self.store.open(self.id)?.record;
        let pod_cgroup = record.cgroup.parent().filter(|_| self.spec.is_pod_sandbox());
        let settings = pod::Settings {
            spec: self.spec,
            size: Size::new(self.spec, pod_cgroup)?,
            kernel: self.runtime.kernel.clone(),
            sandbox: self.runtime.sandbox,
            map_ids: plan.map_ids,
            has_own_network: !matches!(plan.network, NetworkMode::Host),
            report_error: self.runtime.report_error,
        };
        namespaces::enter(&plan.network, None)?;
        let own_fds = [self.listener.as_raw_fd(), creator.socket().as_raw_fd()];
        let (errors, membership) = pod::spawn(self.pod, settings, &own_fds)?;
        self.pod_errors = Some(errors);
        let membership = self.membership.insert(membership);
        membership.send(self.join)?;
        membership.receive_reply()
    }

    /// Leaves the monitor in the pod's mount namespace.
    fn prepare(&self, plan: Plan, proxy: &mut InitProxy) -> Result<Prepared> {
        let stored = self.store.open(self.id)?;
        hooks::run("createContainer", &self.spec.hooks.create_container, &stored.state())?;
        let container = namespaces::share(self.spec, self.pod, plan.container)?;
        let (container, disks) = devices::add(self.spec, container)?;
        let staging = stored.staging_dir();
        let staged = mounts::stage(&staging, self.spec, plan.mounts, plan.map_ids)?;
        proxy.enter_container(self.spec, &staging)?;
        let container = mounts::publish(&staging, staged, self.pod, self.name, container)?;
        Ok(Prepared { container, disks })
    }

    /// Returns the client that asks for the start. Breaks with the signal's number if the proxy gets a
    /// signal first.
    fn wait_for_start(&self, proxy: &mut Channel) -> Result<ControlFlow<i32, Channel>> {
        loop {
            let mut fds = [
                PollFd::new(proxy.socket(), PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                return Ok(Break(proxy.receive().unwrap_or(libc::SIGKILL)));
            }
            // Other clients only check that the monitor lives.
            let mut client = Channel::new(self.listener.accept()?.0);
            if let Some(()) = client.receive() {
                return Ok(Continue(client));
            }
        }
    }

    fn run_container(
        &mut self,
        prepared: Prepared,
        starter: Channel,
        proxy: &InitProxy,
    ) -> Result<u8> {
        let (copying, copied) = mpsc::channel();
        let started = self.start(prepared, proxy, copying);
        match &started {
            Ok(Err((_, message))) if self.runtime.start_checks_program => {
                starter.reply::<()>(Err(&anyhow!(message.clone())))
            }
            other => starter.reply(other.as_ref().map(drop)),
        }
        drop(starter);
        let status = match started {
            Ok(Ok(mut init)) => {
                init.receive().unwrap_or(Ok(KILLED)).map_err(|text: String| anyhow!(text))
            }
            // Docker and podman tell "not found" from "not executable" by the status.
            Ok(Err((status, message))) => {
                (self.runtime.report_error)(Error::new(anyhow!(message)));
                Ok(status)
            }
            Err(_) => Ok(RUNTIME_FAILURE),
        };
        let was_oom_killed = matches!(status, Ok(KILLED)) && self.has_had_oom_kill();
        let remaining = self.pod.leave(self.name, false);
        if !matches!(remaining, Ok(Some(_))) {
            // The pod has ended, and its last words may explain why.
            let _ = copied.recv();
        }
        if was_oom_killed {
            self.store.open(self.id)?.record.cgroup.show_oom_kill(self.pod);
        }
        let status = status?;
        remaining.map(|_| status)
    }

    /// Returns the connection on which the init process's status comes. `copying` is dropped at the end of
    /// the pod's standard error.
    fn start(
        &mut self,
        Prepared { container, disks }: Prepared,
        proxy: &InitProxy,
        copying: mpsc::Sender<()>,
    ) -> Result<Result<Channel, CannotExecute>> {
        let signals = SignalCatcher::new()?;
        raise_proxy_signals(proxy.channel.try_clone()?)?;
        refuse_second_starts(self.listener.try_clone()?)?;
        if let Some(mut errors) = self.pod_errors.take() {
            threads::spawn("pod-errors", move || {
                let _ = io::copy(&mut errors, &mut io::stderr());
                drop(copying);
            })?;
        }

        if self.spec.annotations.get(MANAGER_ANNOTATION).is_some_and(|name| name == "libpod") {
            self.show_processes(proxy.pid);
        }

        let (disks, files): (Vec<_>, Vec<_>) = disks.into_iter().unzip();
        let launch =
            Launch { process: self.spec.process.clone(), container: Some(container), disks };
        let mut fds =
            vec![rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        fds.extend(files.iter().map(File::as_fd));
        let mut init = self.pod.connect()?;
        init.send_with_fds(&Request::Launch(self.name.into(), launch.into()), &fds)?;
        if let Some(failure) = init.receive_reply()? {
            return Ok(Err(failure));
        }
        let events = init.try_clone()?;
        let send = move |signal| _ = events.send(&ProcessEvent::from_signal(signal));
        // The terminal may have been resized during the boot.
        send(libc::SIGWINCH);
        signals.forward(send)?;
        Ok(Ok(init))
    }

    /// podman reads the proxy's /proc, where other engines ask the runtime for a list.
    fn show_processes(&self, proxy_pid: i32) {
        let pod = self.pod.clone();
        let request = Request::ProcFiles(self.name.into());
        if let Err(error) = mounts::serve_proc(proxy_pid, move || pod.request(&request)) {
            tracing::warn!("`podman top` will list only the init process: {error:#}");
        }
    }

    fn has_had_oom_kill(&self) -> bool {
        let stats = self.pod.request::<Stats>(&Request::Stats(self.name.into()));
        stats.is_ok_and(|stats| stats.field("memory.events", "oom_kill") > 0)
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

/// This also empties the listener's backlog of the clients that check whether the monitor lives.
fn refuse_second_starts(listener: UnixListener) -> Result<()> {
    threads::spawn("listener", move || {
        for socket in listener.incoming().flatten() {
            Channel::new(socket).reply::<()>(Err(&anyhow!("the container has started already")));
        }
    })
}
