//! The operations of a container's lifecycle.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CpuSet;

use super::error::Error;
use super::fork::ChildProcess;
use super::monitor::Monitor;
use super::options::{ExecOptions, ProcessOptions, RuntimeOptions};
use super::plan::Plan;
use super::pod::{self, Request, Search};
use super::signals::SignalCatcher;
use super::spec::{Resources, Spec};
use super::state::{GuestProcess, State, Status, unique_name};
use super::stats::Stats;
use super::store::{self, Container, Record, Store};
use super::{console, exec, hooks, mounts, network, proxy};

/// The statuses of a container that is in its pod.
const LIVE: [Status; 3] = [Status::Running, Status::Paused, Status::Created];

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

    /// Starts a created container's init process. The first start in a pod boots the VM.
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

    /// Lists a running container's processes. The init process comes first.
    pub fn processes(&self, id: &str) -> Result<Vec<GuestProcess>, Error> {
        self.with_container(id, |container| container.request(&LIVE[..2], Request::Processes))
    }

    /// The host PID of a proxy for each of a container's processes, up to 1,000 after the init process.
    /// Those others are forked for this call, and exit after ten seconds.
    ///
    /// Like [`exec`](Self::exec), this needs a process with one thread, which can't start another afterwards.
    pub fn proxies(&self, id: &str) -> Result<Vec<i32>, Error> {
        self.with_container(id, |container| {
            let mut pids = Vec::from_iter(Some(container.state().pid).filter(|&pid| pid != 0));
            if LIVE[..2].contains(&container.status()) {
                let processes: Vec<_> = container.request(&LIVE, Request::Processes)?;
                let others = processes.get(1..).unwrap_or_default();
                pids.extend(proxy::spawn_brief(
                    &container.record,
                    others,
                    self.options.report_error,
                )?);
            }
            Ok(pids)
        })
    }

    /// What a container uses. A container that has yet to start uses nothing.
    pub fn stats(&self, id: &str) -> Result<Stats, Error> {
        self.with_container(id, |container| container.request(&LIVE, Request::Stats))
    }

    /// Yields the number of the container's processes that the OOM killer has killed, whenever it has
    /// grown, and ends with the container. Called before the start, this misses none.
    pub fn oom_kills(&self, id: &str) -> Result<impl Iterator<Item = u64> + Send + use<>, Error> {
        self.with_container(id, |container| {
            container.expect(&LIVE)?;
            let Record { pod, name, .. } = container.record;
            let mut channel = pod.send(&Request::WatchOomKills(name))?;
            channel.receive_reply::<()>()?;
            Ok(std::iter::from_fn(move || channel.receive()))
        })
    }

    /// Changes a container's limits. `resources` is JSON in the form of `config.json`'s
    /// `linux.resources`. A limit that is missing or 0 stays as it is, and -1 lifts one.
    pub fn update(&self, id: &str, resources: &[u8]) -> Result<(), Error> {
        self.with_container(id, |container| {
            let resources = Resources::parse(resources).context("can't use the new limits")?;
            let Record { pod, name, cgroup, is_first, .. } = &container.record;
            let cpus = Some(&*resources.cpu.cpus).filter(|list| !list.is_empty());
            cpus.map(|list| pod::parse_cpu_list(list, &mut CpuSet::new())).transpose()?;
            check_host_limits(&resources, *is_first)?;
            let limits = resources.guest_limits()?;
            let demand = pod::Demand::new(&resources);
            container.request::<()>(&LIVE, |name| Request::Update { name, limits, demand })?;
            if cpus.is_some() {
                pod.set_cpus(name, cpus)?;
            }
            if *is_first { cgroup.update_limits(&resources) } else { Ok(()) }
        })
    }

    /// Sends a signal to the init process, or to its whole process group.
    pub fn kill(&self, id: &str, signal: i32, to_group: bool) -> Result<(), Error> {
        self.with_container(id, |container| {
            let Record { status, pid, .. } = container.record;
            match (status, container.open_process(pid)) {
                (Status::Creating | Status::Created, Some(proxy)) => Ok(proxy.signal(signal)?),
                _ => container.request(&[status], |name| Request::Signal {
                    name,
                    number: signal,
                    to_group,
                }),
            }
        })
    }

    /// Freezes a running container's processes.
    pub fn pause(&self, id: &str) -> Result<(), Error> {
        self.with_container(id, |mut container| container.set_paused(true))
    }

    /// Thaws a paused container's processes.
    pub fn resume(&self, id: &str) -> Result<(), Error> {
        self.with_container(id, |mut container| container.set_paused(false))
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
        let name = unique_name()?;
        let plan = Plan::new(&spec, &name)?;
        let network_namespace = spec.namespace("network").and_then(|namespace| namespace.path());
        let record = Record {
            bundle: bundle.to_str().context("a bundle's path must be in UTF-8")?.into(),
            annotations: spec.annotations.clone(),
            process: spec.process.clone(),
            hooks: spec.hooks.clone(),
            network_namespace: network_namespace.map(Into::into),
            name: name.clone(),
            ..Default::default()
        };
        let (mut container, listener) = self.store.add(id, record)?;

        let create = || {
            let demand = pod::Demand::new(&spec.linux.resources);
            let join = &Request::Join { name: name.clone(), id: id.into(), demand };
            let mut search = Search::new(&self.store.root, &spec, &plan.network, join)?;
            let membership = search.membership.take();
            container.record.pod = search.pod.clone();
            container.record.is_first = membership.is_none();
            container.save()?;
            check_host_limits(&spec.linux.resources, container.record.is_first)?;

            let monitor = Monitor {
                store: &self.store,
                id,
                name: &name,
                spec: &spec,
                runtime: &self.options,
                options,
                listener,
                pod: &search.pod,
                join,
                membership,
                pod_errors: None,
            };
            let mut monitor = ChildProcess::spawn(self.options.report_error, |creator| {
                (self.options.monitor_setup)();
                monitor.run(plan, creator)
            })?;
            let finished = self.finish_creation(&mut container, &spec, &mut monitor);
            search.unlock();
            finished?;
            store::write_pid_file(options, container.record.pid)?;
            Ok(monitor)
        };
        match create() {
            Ok(monitor) => Ok((container, monitor)),
            Err(error) => {
                self.destroy(container)?;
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
        let Record { monitor_pid, cgroup, pod, is_first, .. } = &mut container.record;
        *monitor_pid = monitor.pid.as_raw_pid();
        if *is_first {
            cgroup.create(spec, self.options.systemd_cgroup, *monitor_pid)?;
            cgroup.set_limits(&spec.linux.resources)?;
        } else if self.options.one_cgroup_per_vm {
            cgroup.borrow_from(pod.pid()?, *monitor_pid)?;
        } else {
            cgroup.create(spec, self.options.systemd_cgroup, *monitor_pid)?;
        }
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
            Status::Stopped | Status::Created => self.destroy(container),
            _ if force => self.destroy(container),
            status => bail!("container {id} is {status}; kill it first, or use --force"),
        }
    }

    fn destroy(&self, container: Container) -> Result<()> {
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
        match record.pod.leave(&record.name, true)? {
            Some(remaining) => self.hand_pod_over(record, &remaining),
            None => remove_pod(record)?,
        }
        record.cgroup.remove();
        let state = container.state();
        let poststop = record.hooks.poststop.clone();
        container.remove().context("can't remove the container's state")?;
        hooks::run_or_warn("poststop", &poststop, &state);
        Ok(())
    }

    /// Takes what a container has given its pod back, and leaves the VM to the container `remaining`.
    fn hand_pod_over(&self, record: &Record, remaining: &str) {
        let Record { pod, name, cgroup, .. } = record;
        mounts::remove_mount_points(&pod.path, name);
        let hand_over = || {
            pod.set_cpus(name, None)?;
            let heir = self.store.open(remaining)?.record;
            ensure!(heir.pod.path == pod.path, "it is in another pod");
            cgroup.move_processes(&heir.cgroup)
        };
        // If that container has just gone too, so has the pod.
        if let Err(error) = hand_over()
            && pod.open_process().is_some()
        {
            tracing::warn!("can't leave the VM to the container {remaining}: {error:#}");
        }
    }
}

/// Only a pod's first container can limit the VM's block I/O. The others' limits would have no effect.
fn check_host_limits(resources: &Resources, is_first: bool) -> Result<()> {
    ensure!(
        is_first || !resources.host_limits().iter().any(|(file, _)| file.starts_with("io.")),
        "a container that joins another's VM can't have limits on block I/O; put them on the pod"
    );
    Ok(())
}

fn start(container: &mut Container) -> Result<()> {
    container.expect(&[Status::Created])?;
    let mut monitor = container.connect_to_monitor()?;
    // If the monitor has just exited or refuses, `receive_reply` gives the better message.
    let _ = monitor.send(&());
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

/// Cleans up after a pod that has ended.
fn remove_pod(Record { pod, network_namespace, .. }: &Record) -> Result<()> {
    if let Some(namespace) = network_namespace
        && let Err(error) = network::remove_redirects(namespace, &pod.redirected())
    {
        tracing::warn!("can't restore the interfaces in {}: {error:#}", namespace.display());
    }
    pod.remove().context("can't remove the pod's state")
}
