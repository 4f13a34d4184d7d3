//! `ringlet vm`, with the flags of Cloud Hypervisor.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use ringlet::api::{Hooks, Restore, Server, Vmm};
use ringlet::options::{self, VmFlags};
use ringlet::{Exit, PreparedVm, VmBuilder};
use ringlet_program::log::Log;
use ringlet_sys::threads;
use serde::Deserialize;
use serde_json::json;
use signal_hook::iterator::Signals;

use super::read_config;
use crate::foreground::TERMINATION_SIGNALS;
use crate::terminal::RawMode;
use crate::{cgroup, status};

pub const SUMMARY: &str =
    "Boot a guest with its own init, or restore one, taking Cloud Hypervisor's flags";

// Without `about`, clap would take the summary from the flattened `VmFlags`.
#[derive(clap::Args)]
#[command(about = SUMMARY)]
pub struct Arguments {
    #[command(flatten)]
    vm: VmFlags,
    /// The JSON of vm.create, or - for standard input; other flags add to it or replace its values
    #[arg(long, value_name = "FILE", conflicts_with = "restore")]
    config: Option<PathBuf>,
    /// source_url=file://DIR,resume=on|off to restore a snapshot; other flags replace its values
    #[arg(long, value_name = "OPTIONS", value_parser = options::parse::<Restore>)]
    restore: Option<Restore>,
    /// A Unix socket to create, for the REST API and `ringlet ctl`; with nothing to boot, wait for a VM
    #[arg(long, value_name = "PATH", value_parser = parse_api_socket)]
    api_socket: Option<PathBuf>,
    /// path=PATH,access=r|rw for what API requests may use; without any rule, they may use all paths
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = parse_landlock_rule)]
    landlock_rules: Vec<LandlockRule>,
    /// Leave this process's system calls and paths unrestricted
    #[arg(long, conflicts_with = "landlock_rules")]
    no_sandbox: bool,
    #[command(flatten)]
    pub log: Log,
}

/// Takes `PATH`, or Cloud Hypervisor's `path=PATH`.
fn parse_api_socket(text: &str) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct ApiSocket {
        path: PathBuf,
    }
    match text.split_once('=') {
        Some(("path" | "fd", _)) => Ok(options::parse::<ApiSocket>(text)?.path),
        _ if text.is_empty() => bail!("give the path of a socket to make"),
        _ => Ok(text.into()),
    }
}

#[derive(Clone, Deserialize)]
struct LandlockRule {
    path: PathBuf,
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Access {
    #[serde(rename = "r")]
    Read,
    #[serde(rename = "rw")]
    Write,
}

fn parse_landlock_rule(text: &str) -> Result<LandlockRule> {
    let rule: LandlockRule = options::parse(text)?;
    if let Err(error) = rule.path.metadata() {
        bail!("can't find {}: {error}", rule.path.display());
    }
    if !ringlet_sandbox::has_landlock() {
        bail!("this host has no Landlock; see `ringlet doctor`");
    }
    Ok(rule)
}

/// What the command line says of every VM of this process.
struct CommandLine {
    flags: VmFlags,
    sandbox: bool,
}

impl Hooks for CommandLine {
    fn configure(&self, builder: VmBuilder) -> ringlet::Result<VmBuilder> {
        Ok(self.flags.clone().apply(builder)?.sandbox(self.sandbox))
    }

    fn claim_stdio(&self) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(RawMode::enter()?))
    }
}

pub fn run(mut arguments: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    let sandbox = !arguments.no_sandbox;
    let mut prepared = None;
    if let Some(builder) = initial_vm(&arguments)? {
        // This VM takes the flags along, since they may hold fds that must close with their device.
        let flags = std::mem::take(&mut arguments.vm);
        let vm = flags.apply(builder)?.sandbox(sandbox).prepare()?;
        cgroup::warn_if_memory_is_short(&vm);
        prepared = Some(vm);
    }
    let server = arguments.api_socket.map(Server::bind).transpose()?;
    if let Err(reason) = ringlet::host::check_kvm() {
        bail!(
            "KVM is not usable: {reason}. To do without, use `ringlet emulate -- ringlet vm ...`"
        );
    }
    let signals = Signals::new(TERMINATION_SIGNALS).context("can't catch signals")?;
    if sandbox {
        confine(prepared.as_ref(), server.as_ref(), &arguments.landlock_rules)?;
    }

    let hooks = CommandLine { flags: arguments.vm, sandbox };
    let paused = arguments.restore.is_some_and(|restore| restore.resume == Some(false));
    let vmm = Arc::new(match prepared {
        Some(vm) => Vmm::with_vm(hooks, vm, paused)?,
        None => Vmm::new(hooks),
    });
    let stopped_by = handle_signals(signals, vmm.clone())?;
    if let Some(server) = server {
        server.serve(vmm.clone())?;
    }
    Ok(match (vmm.wait()?, stopped_by.get()) {
        (Exit::Stopped, Some(&signal)) => status::for_signal(signal),
        _ => 0,
    })
}

/// The VM to start with, before the flags are applied. With `None`, the API will bring one.
fn initial_vm(arguments: &Arguments) -> Result<Option<VmBuilder>> {
    let has_api = arguments.api_socket.is_some();
    if let Some(restore) = &arguments.restore {
        return Ok(Some(VmBuilder::from_snapshot(restore.source.path())?));
    }
    let builder = match &arguments.config {
        Some(path) => read_config(path, VmBuilder::from_json)?,
        None if has_api && !arguments.vm.has_payload() => return Ok(None),
        None => VmBuilder::from_json(json!({}))?,
    };
    Ok(Some(builder.hotplug(has_api)))
}

fn confine(
    vm: Option<&PreparedVm>,
    server: Option<&Server>,
    rules: &[LandlockRule],
) -> ringlet::Result<()> {
    let paths_with = |access| -> Vec<&Path> {
        rules.iter().filter(|rule| rule.access == access).map(|rule| &*rule.path).collect()
    };
    let readable = paths_with(Access::Read);
    let writable = paths_with(Access::Write);
    match (server, vm) {
        (Some(server), _) if rules.is_empty() => server.confine_system_calls(),
        (Some(server), _) => server.confine_process(vm, &readable, &writable),
        (None, Some(vm)) => vm.confine_process(&readable, &writable),
        (None, None) => unreachable!("a process without the API starts with a VM"),
    }
}

/// SIGPWR presses the power button, and any other signal closes the VMM. The returned cell gets the
/// first signal that did so.
fn handle_signals(mut signals: Signals, vmm: Arc<Vmm>) -> Result<Arc<OnceLock<i32>>> {
    let stopped_by = Arc::new(OnceLock::new());
    let first_signal = stopped_by.clone();
    threads::spawn("signals", move || {
        for signal in &mut signals {
            if signal == libc::SIGPWR {
                vmm.press_power_button();
            } else {
                let _ = first_signal.set(signal);
                vmm.close();
            }
        }
    })
    .context("can't start a thread")?;
    Ok(stopped_by)
}
