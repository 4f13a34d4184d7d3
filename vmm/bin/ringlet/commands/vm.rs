//! `ringlet vm`, with the flags of Cloud Hypervisor.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use clap::error::{ContextKind, ContextValue};
use ringlet::api::{EventMonitor, Hooks, Restore, Server, Vmm};
use ringlet::options::{self, VmFlags};
use ringlet::{Exit, PreparedVm, VmBuilder};
use ringlet_program::log::Log;
use ringlet_sys::threads;
use serde::Deserialize;
use serde_json::json;
use signal_hook::iterator::Signals;

use super::read_config;
use crate::foreground::TERMINATION_SIGNALS;
use crate::log::PlainLine;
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
    /// Let API requests use only the paths of --landlock-rules, even if there are none
    #[arg(long, conflicts_with = "no_sandbox")]
    landlock: bool,
    /// What a forbidden system call does: it fails, it is only logged, or none is forbidden
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "true",
        conflicts_with = "no_sandbox"
    )]
    #[arg(value_name = "true|log|false", hide_possible_values = true)]
    seccomp: Seccomp,
    /// Let requests migrate over TCP without a tls_dir, on a network that only trusted hosts can reach
    #[arg(long, requires = "api_socket")]
    no_migration_tls: bool,
    /// path=PATH or fd=N, which gets a JSON object for each event, such as a boot or a pause
    #[arg(long, value_name = "OPTIONS", value_parser = options::parse::<MonitorFile>)]
    event_monitor: Option<MonitorFile>,
    /// Short for --log-level debug
    #[arg(short, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Log to this file, and not to standard error
    #[arg(long, value_name = "PATH")]
    log_file: Option<PathBuf>,
    #[command(flatten)]
    log: Log,
}

impl Arguments {
    pub fn start_log(&self) -> Result<()> {
        let log = if self.verbose > 0 { self.log.verbose() } else { self.log };
        match &self.log_file {
            Some(path) => {
                let file = File::create(path);
                let file = file.with_context(|| format!("can't create {}", path.display()))?;
                log.start_in(file, PlainLine { is_on_stderr: false });
            }
            None => log.start(PlainLine { is_on_stderr: true }),
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Seccomp {
    #[value(alias = "errno")]
    True,
    Log,
    False,
}

#[derive(Clone, Deserialize)]
struct MonitorFile {
    path: Option<PathBuf>,
    fd: Option<RawFd>,
}

impl MonitorFile {
    fn open(&self) -> Result<Arc<EventMonitor>> {
        let file = match (&self.path, self.fd) {
            (Some(path), None) => {
                File::create(path).with_context(|| format!("can't create {}", path.display()))?
            }
            (None, Some(fd)) => ringlet_sys::inherited_fd(fd).map_err(anyhow::Error::msg)?.into(),
            _ => bail!("--event-monitor takes either path= or fd="),
        };
        Ok(Arc::new(EventMonitor::new(file)?))
    }
}

/// Says why a flag or a verb of Cloud Hypervisor's is missing.
pub fn add_advice(error: &mut clap::Error) {
    let word = error.get(ContextKind::InvalidArg).or(error.get(ContextKind::InvalidSubcommand));
    let Some(ContextValue::String(word)) = word else { return };
    let name = word.trim_start_matches('-').split('=').next().unwrap_or_default();
    if let Some(reason) = options::missing_feature(name) {
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![reason.into()]));
    }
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
    Ok(rule)
}

/// What the command line says of every VM of this process.
struct CommandLine {
    flags: VmFlags,
    sandbox: bool,
    monitor: Option<Arc<EventMonitor>>,
    needs_migration_tls: bool,
}

impl Hooks for CommandLine {
    fn configure(&self, builder: VmBuilder) -> ringlet::Result<VmBuilder> {
        Ok(self.flags.clone().apply(builder)?.sandbox(self.sandbox))
    }

    fn claim_stdio(&self) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(RawMode::enter()?))
    }

    fn event_monitor(&self) -> Option<Arc<EventMonitor>> {
        self.monitor.clone()
    }

    fn needs_migration_tls(&self) -> bool {
        self.needs_migration_tls
    }
}

pub fn run(mut arguments: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    let monitor = arguments.event_monitor.as_ref().map(MonitorFile::open).transpose()?;
    let limits_paths = arguments.landlock || !arguments.landlock_rules.is_empty();
    if limits_paths && !ringlet_sandbox::has_landlock() {
        bail!("this host has no Landlock; see `ringlet doctor`");
    }
    let sandbox = !arguments.no_sandbox && (arguments.seccomp != Seccomp::False || limits_paths);
    if arguments.seccomp != Seccomp::True {
        ringlet_sandbox::only_log_system_calls();
    }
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
    let signals = Signals::new(TERMINATION_SIGNALS.iter().chain(&[libc::SIGWINCH]))
        .context("can't catch signals")?;
    if sandbox {
        confine(prepared.as_ref(), server.as_ref(), &arguments.landlock_rules, limits_paths)?;
    }

    let needs_migration_tls = !arguments.no_migration_tls;
    let hooks = CommandLine { flags: arguments.vm, sandbox, monitor, needs_migration_tls };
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
    limits_paths: bool,
) -> ringlet::Result<()> {
    let paths_with = |access| -> Vec<&Path> {
        rules.iter().filter(|rule| rule.access == access).map(|rule| &*rule.path).collect()
    };
    let readable = paths_with(Access::Read);
    let writable = paths_with(Access::Write);
    match (server, vm) {
        (Some(server), _) if !limits_paths => server.confine_system_calls(),
        (Some(server), _) => server.confine_process(vm, &readable, &writable),
        (None, Some(vm)) => vm.confine_process(&readable, &writable),
        (None, None) => unreachable!("a process without the API starts with a VM"),
    }
}

/// SIGPWR presses the power button, SIGWINCH resizes the console, and any other signal closes the VMM.
/// The returned cell gets the
/// first signal that did so.
fn handle_signals(mut signals: Signals, vmm: Arc<Vmm>) -> Result<Arc<OnceLock<i32>>> {
    let stopped_by = Arc::new(OnceLock::new());
    let first_signal = stopped_by.clone();
    threads::spawn("signals", move || {
        for signal in &mut signals {
            if signal == libc::SIGPWR {
                vmm.press_power_button();
            } else if signal == libc::SIGWINCH {
                vmm.refresh_console_size();
            } else {
                let _ = first_signal.set(signal);
                vmm.close();
            }
        }
    })
    .context("can't start a thread")?;
    Ok(stopped_by)
}
