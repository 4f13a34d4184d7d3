//! `ringlet run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use ringlet::{Balloon, Emulator, Network, Root, Share, Vm, VmBuilder};
use ringlet_program::log::Log;

use crate::{devices, emulate, foreground, options, share};

/// What an emulated host needs beyond its guest's memory.
const EMULATED_HOST_MEMORY: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of vCPUs, from 1 to 254
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: u32,
    /// The size of memory
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = options::size)]
    memory: u64,
    /// How memory returns to the host: off, or any of size=SIZE,deflate_on_oom=on|off,
    /// free_page_reporting=on|off,reclaim=eager|lazy
    #[arg(long, value_name = "OPTIONS", default_value = "free_page_reporting=on", value_parser = balloon)]
    balloon: OptionalBalloon,
    /// A directory or file system image to run in; it is never changed [default: the host's programs]
    #[arg(long, value_name = "DIR|IMAGE")]
    root: Option<PathBuf>,
    /// Mount a host directory in the guest. The options, with commas between them, are ro, dax[=SIZE],
    /// cache=shared|none|auto|always, timeout=SECONDS, writeback, owners=virtual|real, and
    /// uidmap or gidmap=GUEST:HOST:COUNT
    #[arg(long, value_name = "HOST:GUEST[:OPTIONS]", value_parser = OsStringValueParser::new().try_map(share::mounted))]
    share: Vec<Share>,
    /// Give the guest a network, through passt; it needs no privilege
    #[arg(long)]
    net: bool,
    /// Forward a TCP port of the host, on 127.0.0.1 by default, to the guest; implies --net
    #[arg(long, short, value_name = "[ADDRESS:]HOST:GUEST", value_parser = ports)]
    publish: Vec<(SocketAddrV4, u16)>,
    /// Set a variable; a name alone passes on the host's value
    #[arg(long, short, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// The working directory in the guest
    #[arg(long, short, value_name = "DIR", default_value = "/")]
    workdir: PathBuf,
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// The layout of virtqueues
    #[arg(long, value_enum, default_value_t)]
    ring: options::Ring,
    /// Skip the boot, by going on from a cached snapshot that the first such run makes
    #[arg(long)]
    warm: bool,
    /// Leave this process's system calls and paths unrestricted
    #[arg(long)]
    no_sandbox: bool,
    #[command(flatten)]
    pub log: Log,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Under its own name, clap would take this for a flag that may be left out.
type OptionalBalloon = Option<Balloon>;

fn balloon(text: &str) -> Result<OptionalBalloon, String> {
    let defaults = Balloon::new().free_page_reporting(true);
    (!text.eq_ignore_ascii_case("off")).then(|| devices::balloon(text, defaults)).transpose()
}

fn ports(text: &str) -> Result<(SocketAddrV4, u16), &'static str> {
    let parse = || {
        let (host, guest) = text.strip_suffix("/tcp").unwrap_or(text).rsplit_once(':')?;
        let on_loopback = host.parse().map(|port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
        Some((on_loopback.or(host.parse()).ok()?, guest.parse().ok()?))
    };
    parse().ok_or("write two TCP ports, as in 8080:80, or 0.0.0.0:8080:80 with an IPv4 address")
}

fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("write NAME=VALUE, or NAME")?;
    Ok((name.into(), parts.next().map(Into::into).or_else(|| env::var_os(name))))
}

/// Linux logs an OOM kill before its victim can exit, and panics if there is none to kill.
fn warn_of_oom(kernel_log: &str, memory: u64) {
    if ["Out of memory", "deadlocked on memory"].iter().any(|words| kernel_log.contains(words)) {
        let mib = memory >> 20;
        tracing::warn!("the guest ran out of memory; give it more than {mib} MiB with --memory");
    }
}

pub fn run(arguments: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    ringlet::defer_teardown();
    let has_network = arguments.net || !arguments.publish.is_empty();
    let reaches_out = has_network || !arguments.share.is_empty();
    let root = match arguments.root {
        None => Root::Host,
        Some(path) if path.is_dir() => Root::Directory(path),
        Some(path) => Root::Image(path),
    };
    let mut builder = Vm::builder().cpus(arguments.cpus).memory(arguments.memory).root(root);
    builder = arguments.share.into_iter().fold(builder, |builder, share| builder.share(share));
    builder = arguments.balloon.into_iter().fold(builder, VmBuilder::balloon);
    if let Some(kernel) = arguments.kernel {
        builder = builder.kernel(kernel);
    }
    if has_network {
        let publish = |network: Network, (host, guest)| network.publish(host, guest);
        builder = builder.network(arguments.publish.into_iter().fold(Network::user(), publish));
    }
    // Bad input is refused here, before any emulation. Locks too must be taken here, since those
    // in an emulated host exclude nobody outside it.
    builder = builder.ring(arguments.ring.into()).warm(arguments.warm);
    let prepared = builder.sandbox(!arguments.no_sandbox).prepare()?;
    crate::cgroup::warn_if_tight(&prepared);
    if let Err(reason) = ringlet::host::check_kvm() {
        tracing::info!("using an emulated host, which is slow, because {reason}");
        let program = env::current_exe().context("can't find this program")?;
        let words: Vec<_> = [program.into()].into_iter().chain(env::args_os().skip(1)).collect();
        let emulator = Emulator::new().memory(arguments.memory + EMULATED_HOST_MEMORY);
        return emulate::on_emulated_host(|| emulator.start_for(&prepared), &words);
    }

    if !arguments.no_sandbox {
        prepared.confine_process(&[], &[])?;
    }
    let mut command = foreground::command(&arguments.command);
    command.current_dir(arguments.workdir);
    command.envs(arguments.env.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let outcome = foreground::run(|| prepared.start(), |vm| command.spawn(vm));
    match &outcome {
        Ok((vm, _)) => warn_of_oom(&vm.kernel_log(), arguments.memory),
        // The error has the kernel log of a guest that has ended.
        Err(error) => warn_of_oom(&error.to_string(), arguments.memory),
    }
    let (vm, status) = outcome?;
    // Otherwise nothing that is left in the guest could get out.
    if reaches_out {
        vm.shutdown()?;
    }
    Ok(status)
}
