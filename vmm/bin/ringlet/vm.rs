//! `ringlet vm`, with the flags of Cloud Hypervisor.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use ringlet::Exit;
use ringlet_program::log::Log;
use ringlet_sys::threads;
use signal_hook::iterator::Signals;

use crate::api::{self, Api, Restore, Server};
use crate::description::Description;
use crate::foreground::{ENDING_SIGNALS, status_for};
use crate::json;
use crate::sandbox::Sandbox;
use crate::slot::{Recipe, Running, Slot, is_on_stdio};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    description: Description,
    /// The JSON of vm.create, or - for standard input; other flags add to it or replace its values
    #[arg(long, value_name = "FILE", conflicts_with = "restore")]
    config: Option<PathBuf>,
    /// source_url=file://DIR,resume=on|off to go on from a snapshot; other flags replace its own
    #[arg(long, value_name = "OPTIONS", value_parser = |text: &str| Restore::parse(text, true))]
    restore: Option<Restore>,
    /// A Unix socket to make, for the REST API and `ringlet ctl`; with nothing to boot, wait for a VM
    #[arg(long, value_name = "PATH", value_parser = api::socket)]
    api_socket: Option<PathBuf>,
    #[command(flatten)]
    sandbox: Sandbox,
    #[command(flatten)]
    pub log: Log,
}

fn read_config(path: PathBuf) -> Result<Description> {
    (json::read_file(&path).and_then(|text| json::description(&text).map_err(|it| anyhow!(it))))
        .with_context(|| format!("can't use {} as the configuration", path.display()))
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Arguments { description: flags, config, restore, api_socket, sandbox, .. } = arguments;
    ringlet_program::raise_fd_limit();
    let (config, has_api) = (config.map(read_config).transpose()?, api_socket.is_some());
    let waits = has_api && config.is_none() && flags.has_nothing_to_boot();
    let recipe = Recipe { flags, hotplug: has_api, sandbox: sandbox.is_on() };
    let builder = match &restore {
        Some(wish) => Some(recipe.restoring(&wish.source_url.0)?),
        None => (!waits).then(|| recipe.booting(config.unwrap_or_default())),
    };
    // The flags may hold descriptors, which must close with their device.
    let recipe =
        if builder.is_some() { Recipe { flags: Default::default(), ..recipe } } else { recipe };
    let prepared = builder.map(|it| it.prepare()).transpose()?;
    prepared.iter().for_each(crate::cgroup::warn_if_tight);
    let server = api_socket.as_ref().map(|path| {
        let server = Server::bind(path);
        server.with_context(|| format!("can't use {} as the API's socket", path.display()))
    });
    let server = server.transpose()?;
    if let Err(reason) = ringlet::host::check_kvm() {
        bail!(
            "KVM is not usable: {reason}. To do without, use `ringlet emulate -- ringlet vm ...`"
        );
    }
    let mut signals = Signals::new(ENDING_SIGNALS).context("can't catch signals")?;
    sandbox.enter(prepared.as_ref(), api_socket.as_deref())?;
    let slot = Arc::new(Slot::new(recipe));
    if let Some(prepared) = prepared {
        slot.fill(prepared, restore.is_some_and(|it| !it.resume))?;
    }

    let stopped_by = Arc::new(OnceLock::new());
    let (target, first_signal) = (slot.clone(), stopped_by.clone());
    threads::spawn("signals", move || {
        for signal in &mut signals {
            if signal == libc::SIGPWR {
                drop(target.running().inspect(|it| it.vm.press_power_button()));
            } else {
                let _ = first_signal.set(signal);
                target.close();
            }
        }
    })
    .context("can't start a thread")?;
    if let Some(server) = server {
        let watched = slot.clone();
        server.serve_during(Api(slot.clone()), move || drop(watched.wait()))?;
    }
    let running = slot.wait();
    let stopped = stopped_by.get().copied().map_or(0, status_for);
    let Some(Running { vm, at_start }) = running.as_deref() else { return Ok(stopped) };
    match (vm.wait()?, vm.kernel_log()) {
        (Exit::PowerOff, _) => Ok(0),
        (Exit::Stopped, _) => Ok(stopped),
        (exit, log) if is_on_stdio(at_start, "serial") || log.is_empty() => bail!("{exit}"),
        (exit, log) => bail!("{exit}; its kernel log ends:\n{log}"),
    }
}
