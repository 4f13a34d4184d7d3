//! The operations of a container's lifecycle.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::channel::Request;
use super::error::Error;
use super::fork::ChildProcess;
use super::monitor::Monitor;
use super::options::{ExecOptions, ProcessOptions, RuntimeOptions};
use super::plan::Plan;
use super::signals::SignalCatcher;
use super::spec::Spec;
use super::state::{GuestProcess, State, Status};
use super::store::{self, Container, Record, Store};
use super::{cgroup, console, exec, hooks, network};

/// The containers in one state directory. Several processes may use the directory at once.
#[derive(Debug)]
pub struct Runtime {
    store: Store,
    options: RuntimeOptions,
}

impl Runtime {
    /// Opens no file and starts no process yet.
    pub fn new(options: RuntimeOptions) -> Result<Self, Error> {
        let store = Store::new(options.root.clone()).map_err(Error::new)?;
        Ok(Self { store, options })
    }

    /// Prepares a container from the `config.json` in `bundle`, and forks its monitor and proxy.
    pub fn create(&self, id: &str, bundle: &Path, options: &ProcessOptions) -> Result<(), Error> {
        let options = ProcessOptions { detach: true, ..options.clone() };
        self.create_container(id, bundle, &options).map(drop).map_err(Error::new)
    }

    /// Boots a created container's VM, and starts the init process.
    pub fn start(&self, id: &str) -> Result<(), Error> {
        self.with_container(id, |mut container| start(&mut container))
    }

    /// Creates and starts a container. Unless detached, this then waits for the init process, deletes
    /// the container and returns the exit status.
    ///
    /// This installs handlers for the signals that it forwards to the container, such as SIGTERM.
    pub fn run(&self, id: &str, bundle: &Path, options: &ProcessOptions) -> Result<u8, Error> {
        self.run_container(id, bundle, options).map_err(Error::new)
    }

    /// Starts another process in a running container. Unless detached, this then waits for the process
    /// and returns its exit status.
    ///
    /// This installs signal handlers as [`run`](Self::run) does. It also moves the caller's future
    /// children into the container's PID namespace, after which the caller can't start threads.
    pub fn exec(
        &self,
        id: &str,
        exec: &ExecOptions,
        options: &ProcessOptions,
    ) -> Result<u8, Error> {
        let report_error = self.options.report_error;
        self.with_container(id, |container| exec::run(&container, exec, options, report_error))
    }

    /// The container's current state.
    pub fn state(&self, id: &str) -> Result<State, Error> {
        self.with_container(id, |container| Ok(container.state()))
    }

    /// Lists the processes in a running container's VM.
    pub fn processes(&self, id: &str) -> Result<Vec<GuestProcess>, Error> {
        self.with_container(id, |container| container.request(Status::Running, &Request::Processes))
    }

    /// Sends a signal to the init process, or to its whole process group.
    pub fn kill(&self, id: &str, signal: i32, to_group: bool) -> Result<(), Error> {
        self.with_container(id, |container| {
            let Record { status, pid, .. } = container.record;
            match (status, container.open_process(pid)) {
                (Status::Creating | Status::Created, Some(proxy)) => Ok(proxy.signal(signal)?),
                _ => container.request(status, &Request::Signal { number: signal, to_group }),
            }
        })
    }

    /// Pauses a running container's vCPUs.
    pub fn pause(&self, id: &str) -> Result<(), Error> {
        self.with_container(id, |mut container| {
            container.transition(Status::Running, &Request::Pause, Status::Paused)
        })
    }

    /// Resumes a paused container's vCPUs.
    pub fn resume(&self, id: &str) -> Result<(), Error> {
        self.with_container(id, |mut container| {
            container.transition(Status::Paused, &Request::Resume, Status::Running)
        })
    }

    /// Removes a created or stopped container. With `force`, any other is killed first, and a missing
    /// container is no error.
    pub fn delete(&self, id: &str, force: bool) -> Result<(), Error> {
        self.delete_container(id, force).map_err(Error::new)
    }

    fn with_container<T>(
        &self,
        id: &str,
        operation: impl FnOnce(Container) -> Result<T>,
    ) -> Result<T, Error> {
        self.store.open(id).and_then(operation).map_err(Error::new)
    }

    /// Returns the container and its monitor.
    fn create_container(
        &self,
        id: &str,
        bundle: &Path,
        options: &ProcessOptions,
    ) -> Result<(Container, ChildProcess)> {
        let bundle = bundle
            .canonicalize()
            .with_context(|| format!("can't find the bundle {}", bundle.display()))?;
        let spec = Spec::read(&bundle)?;
        console::check_options(&spec.process, options)?;
        let plan = Plan::new(&spec, &self.options)?;
        let network_namespace = spec.namespace("network").and_then(|namespace| namespace.path());
        let record = Record {
            bundle: bundle.to_str().context("a bundle's path must be in UTF-8")?.into(),
            annotations: spec.annotations.clone(),
            process: spec.process.clone(),
            hooks: spec.hooks.clone(),
            network_namespace: network_namespace.map(Into::into),
            ..Default::default()
        };
        let (mut container, listener) = self.store.add(id, record)?;

        let report_error = self.options.report_error;
        let spawned = ChildProcess::spawn(report_error, |creator| {
            (self.options.monitor_setup)();
            let store = &self.store;
            Monitor { store, id, spec: &spec, options, listener, report_error }.run(plan, creator)
        });
        let created = spawned.and_then(|mut monitor| {
            self.finish_creation(&mut container, &spec, &mut monitor)?;
            store::write_pid_file(options, container.record.pid)?;
            Ok(monitor)
        });
        match created {
            Ok(monitor) => Ok((container, monitor)),
            Err(error) => {
                destroy(container)?;
                Err(error)
            }
        }
    }

    /// The creator's side of the handshake in [`Monitor::run`].
    fn finish_creation(
        &self,
        container: &mut Container,
        spec: &Spec,
        monitor: &mut ChildProcess,
    ) -> Result<()> {
        let Record { monitor_pid, cgroups, .. } = &mut container.record;
        *monitor_pid = monitor.pid.as_raw_pid();
        cgroup::apply(spec, self.options.systemd_cgroup, *monitor_pid, cgroups)?;
        container.save()?;

        monitor.channel.send(&())?;
        container.record.pid = monitor.channel.receive_reply()?;
        container.save()?;
        hooks::run("prestart", &spec.hooks.prestart, &container.state())?;
        hooks::run("createRuntime", &spec.hooks.create_runtime, &container.state())?;

        monitor.channel.send(&())?;
        monitor.channel.receive_reply::<()>()?;
        container.record.status = Status::Created;
        container.save()
    }

    fn run_container(&self, id: &str, bundle: &Path, options: &ProcessOptions) -> Result<u8> {
        let (mut container, monitor) = self.create_container(id, bundle, options)?;
        let mut start_and_wait = || {
            let signals = SignalCatcher::new()?;
            start(&mut container)?;
            if options.detach {
                return Ok(0);
            }
            monitor.wait(signals, container.record.process.terminal)
        };
        let result = start_and_wait();
        if !options.detach || result.is_err() {
            self.delete_container(id, true)?;
        }
        result
    }

    fn delete_container(&self, id: &str, force: bool) -> Result<()> {
        if force && !self.store.contains(id)? {
            return Ok(());
        }
        let container = self.store.open(id)?;
        match container.status() {
            Status::Stopped | Status::Created => destroy(container),
            _ if force => destroy(container),
            status => bail!("container {id} is {status}; kill it first, or use --force"),
        }
    }
}

fn start(container: &mut Container) -> Result<()> {
    let mut monitor = container.connect(Status::Created)?;
    monitor.send(&Request::Start)?;
    container.record.redirected_interfaces = monitor.receive_reply()?;
    container.save()?;
    monitor.receive_reply::<()>()?;
    container.record.status = Status::Running;
    // A short-lived container may have exited, and the engine may have deleted its state already.
    if let Err(error) = container.save()
        && container.status() != Status::Stopped
    {
        return Err(error);
    }
    hooks::run_or_warn("poststart", &container.record.hooks.poststart, &container.state());
    Ok(())
}

fn destroy(container: Container) -> Result<()> {
    let record = &container.record;
    let proxy = container.open_process(record.pid);
    let monitor = container.open_process(record.monitor_pid);
    for process in proxy.iter().chain(&monitor) {
        // This fails if the process has just exited.
        let _ = process.signal(libc::SIGKILL);
    }
    if let Some(monitor) = monitor {
        monitor.wait(None)?;
    }
    for cgroup in &record.cgroups {
        cgroup::remove(cgroup);
    }
    if let Some(namespace) = &record.network_namespace
        && let Err(error) = network::remove_redirects(namespace, &record.redirected_interfaces)
    {
        tracing::warn!("can't restore the interfaces in {}: {error:#}", namespace.display());
    }
    let state = container.state();
    let poststop = record.hooks.poststop.clone();
    container.remove().context("can't remove the container's state")?;
    hooks::run_or_warn("poststop", &poststop, &state);
    Ok(())
}
