//! The verbs that make, start and end a container.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::fork::Forked;
use crate::guest::{Host, Plan};
use crate::handles::Handles;
use crate::link::Request;
use crate::monitor::Monitor;
use crate::signals::Catcher;
use crate::spec::Spec;
use crate::store::{Container, Record, Status, Store};
use crate::{Id, cgroup, hooks, network};

#[derive(clap::Args)]
pub struct Creation {
    /// The directory with config.json
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    #[command(flatten)]
    handles: Handles,
    /// For engines; a root that can't be pivoted from is covered anyway
    #[arg(long)]
    no_pivot: bool,
    /// For engines; the guest has its own keyrings anyway
    #[arg(long)]
    no_new_keyring: bool,
    #[command(flatten)]
    id: Id,
}

pub fn create(
    store: &Store,
    host: &Host,
    creation: &Creation,
    is_attended: bool,
) -> Result<(Container, Forked)> {
    let Creation { bundle, handles, id: Id { id }, .. } = creation;
    let bundle = bundle
        .canonicalize()
        .with_context(|| format!("can't find the bundle {}", bundle.display()))?;
    let spec = Spec::read(&bundle)?;
    handles.check(&spec.process, is_attended)?;
    let plan = Plan::new(&spec, host)?;
    let record = Record {
        bundle: bundle.to_str().context("a bundle's path must be in UTF-8")?.into(),
        annotations: spec.annotations.clone(),
        process: spec.process.clone(),
        hooks: spec.hooks.clone(),
        network_namespace: spec.namespace("network").and_then(|it| it.path()).map(Into::into),
        ..Default::default()
    };
    let (mut container, listener) = store.add(id, record)?;
    let run_monitor = |link| Monitor { store, id, spec: &spec, handles, listener }.run(plan, link);
    let created = Forked::spawn(run_monitor).and_then(|mut monitor| {
        let Record { monitor_pid, cgroups, .. } = &mut container.record;
        *monitor_pid = monitor.pid.as_raw_pid();
        cgroup::place(&spec, host.systemd_cgroup, *monitor_pid, cgroups)?;
        container.save()?;
        monitor.link.send(&())?;
        container.record.pid = monitor.link.await_reply()?;
        container.save()?;
        hooks::require("prestart", &spec.hooks.prestart, &container.state())?;
        hooks::require("createRuntime", &spec.hooks.create_runtime, &container.state())?;
        monitor.link.send(&())?;
        monitor.link.await_reply::<()>()?;
        container.record.status = Status::Created;
        container.save().and_then(|()| handles.announce(container.record.pid)).map(|()| monitor)
    });
    match created {
        Ok(monitor) => Ok((container, monitor)),
        Err(error) => destroy(container).and(Err(error)),
    }
}

pub fn start(container: &mut Container) -> Result<()> {
    let mut link = container.connect(Status::Created)?;
    link.send(&Request::Start)?;
    container.record.diverted = link.await_reply()?;
    container.save()?;
    link.await_reply::<()>()?;
    container.record.status = Status::Running;
    // A short command may have ended, and its engine has deleted it.
    container.save().or_else(|error| container.pid().map_or(Ok(()), |_| Err(error)))?;
    hooks::attempt("poststart", &container.record.hooks.poststart, &container.state());
    Ok(())
}

pub fn run(store: &Store, host: &Host, creation: &Creation, detach: bool) -> Result<u8> {
    let (mut container, monitor) = create(store, host, creation, !detach)?;
    let has_terminal = container.record.process.terminal;
    let outcome = Catcher::new().map_err(Into::into).and_then(|catcher| {
        start(&mut container)?;
        if detach { Ok(0) } else { monitor.attend(catcher, has_terminal) }
    });
    if !detach || outcome.is_err() {
        delete(store, &container.id, true)?;
    }
    outcome
}

pub fn kill(container: &Container, number: i32, to_group: bool) -> Result<()> {
    match (container.record.status, container.find(container.record.pid)) {
        (Status::Creating | Status::Created, Some(proxy)) => Ok(proxy.signal(number)?),
        (status, _) => container.ask(status, &Request::Signal { number, to_group }),
    }
}

pub fn delete(store: &Store, id: &str, force: bool) -> Result<()> {
    if force && !store.has(id) {
        return Ok(());
    }
    let container = store.open(id)?;
    match container.status() {
        Status::Stopped | Status::Created => destroy(container),
        _ if force => destroy(container),
        status => bail!("container {id} is {status}; kill it first, or use --force"),
    }
}

fn destroy(container: Container) -> Result<()> {
    let Record { pid, monitor_pid, cgroups, network_namespace, diverted, hooks, .. } =
        &container.record;
    let (proxy, monitor) = (container.find(*pid), container.find(*monitor_pid));
    for process in proxy.iter().chain(&monitor) {
        drop(process.signal(libc::SIGKILL));
    }
    if let Some(monitor) = monitor {
        monitor.await_exit()?;
    }
    cgroups.iter().for_each(|group| cgroup::remove(group));
    network_namespace.iter().for_each(|it| network::release(it, diverted));
    let (state, poststop) = (container.state(), hooks.poststop.clone());
    container.remove().context("can't remove the container's state")?;
    hooks::attempt("poststop", &poststop, &state);
    Ok(())
}
