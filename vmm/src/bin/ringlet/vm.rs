//! `ringlet vm`, with the flags and syntax of Cloud Hypervisor.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result, bail};
use ringlet::{
    Balloon, Console, Disk, Exit, HugePages, Network, Pmem, PreparedVm, Share, Vm, VmBuilder, Vsock,
};
use signal_hook::iterator::Signals;

use crate::api::{self, Api, Restore, Server};
use crate::cpus::{Cpus, Latency};
use crate::devices::{self, Forward};
use crate::foreground::{ENDING_SIGNALS, status_for};
use crate::options::{self, List, parsed, size, switch};
use crate::slot::{Running, Slot, is_on_stdio};

// Defaults are filled in later, since those of a restored VM are its snapshot's.
#[derive(Clone, clap::Args)]
pub struct Arguments {
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// The initial RAM file system
    #[arg(long, value_name = "PATH")]
    initramfs: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, value_name = "TEXT")]
    cmdline: Option<String>,
    /// boot=N,affinity=[VCPU@[CPU,...],...],halt_poll_ns=N [default: boot=1]
    #[arg(long, value_name = "OPTIONS", value_parser = Cpus::parse)]
    cpus: Option<Cpus>,
    /// How soon an idle vCPU wakes [default: normal]
    #[arg(long, value_enum)]
    latency: Option<Latency>,
    /// size=SIZE,shared=on|off,hugepages=on|off,thp=on|off [default: size=512M]
    #[arg(long, value_name = "OPTIONS", value_parser = Memory::parse)]
    memory: Option<Memory>,
    /// path=PATH,readonly=on|off,direct=on|off,image_type=raw,serial=TEXT,num_queues=N, or
    /// vhost_user=on,socket=PATH,num_queues=N
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::disk)]
    disk: Vec<Disk>,
    /// file=PATH,size=SIZE,discard_writes=on|off,readonly=on|off,image_type=raw
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::pmem)]
    pmem: Vec<Pmem>,
    /// size=SIZE,deflate_on_oom=on|off,free_page_reporting=on|off,reclaim=eager|lazy
    #[arg(long, value_name = "OPTIONS", value_parser = |text: &str| devices::balloon(text, Balloon::new()))]
    balloon: Option<Balloon>,
    /// tag=TAG,num_queues=N with a daemon's socket=PATH, or with path=DIR,readonly=on|off,
    /// dax=on|off|SIZE,cache=none|auto|always|shared,timeout=SECONDS,writeback=on|off and uidmap or
    /// gidmap=GUEST:HOST:COUNT
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::fs)]
    fs: Vec<Share>,
    /// tap=NAME, fd=N or vhost_user=on,socket=PATH, with mac=ADDRESS,mtu=N,num_queues=N and
    /// offload_csum, offload_tso, offload_ufo=on|off
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::net)]
    net: Vec<Network>,
    /// cid=N,socket=PATH, or vhost_user=on,socket=PATH
    #[arg(long, value_name = "OPTIONS", value_parser = devices::vsock)]
    vsock: Option<Vsock>,
    /// to_guest=PORT,socket=PATH,seqpacket=on|off to listen at PATH for one port of the guest, or
    /// to_host=PORT,socket=PATH to join the guest to a listener there
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = Forward::parse)]
    vsock_forward: Vec<Forward>,
    /// The source of entropy
    #[arg(long, value_name = "src=PATH", num_args = 0..=1, default_missing_value = "", value_parser = rng)]
    rng: Option<PathBuf>,
    /// The serial port, ttyS0 [default: null]
    #[arg(long, value_name = "off|null|tty|file=PATH", value_parser = console)]
    serial: Option<Console>,
    /// The virtio console, hvc0 [default: tty]
    #[arg(long, value_name = "off|null|tty|file=PATH", value_parser = console)]
    console: Option<Console>,
    /// The layout of virtqueues [default: packed]
    #[arg(long, value_enum)]
    ring: Option<options::Ring>,
    /// source_url=file://DIR,resume=on|off to go on from a snapshot; other flags replace its own
    #[arg(long, value_name = "OPTIONS", value_parser = |text: &str| Restore::parse(text, true))]
    restore: Option<Restore>,
    /// A Unix socket to make, for the REST API and `ringlet ctl`; with nothing to boot, wait for a restore
    #[arg(long, value_name = "PATH", value_parser = api::socket)]
    api_socket: Option<PathBuf>,
}

#[derive(Clone)]
struct Memory {
    size: Option<u64>,
    shared: Option<bool>,
    pages: Option<HugePages>,
}

impl Memory {
    fn parse(text: &str) -> Result<Self, String> {
        let list = List::parse(text, &["size", "shared", "hugepages", "thp"])?;
        let pages = match (list.get("hugepages", switch)?, list.get("thp", switch)?) {
            (None, None) => None,
            (Some(true), _) => Some(HugePages::Reserved),
            (_, Some(false)) => Some(HugePages::Off),
            _ => Some(HugePages::Transparent),
        };
        Ok(Self { size: list.get("size", size)?, shared: list.get("shared", switch)?, pages })
    }

    fn add_to(self, mut builder: VmBuilder) -> VmBuilder {
        builder = self.size.into_iter().fold(builder, VmBuilder::memory);
        builder = self.shared.into_iter().fold(builder, VmBuilder::shared_memory);
        self.pages.into_iter().fold(builder, VmBuilder::huge_pages)
    }
}

fn rng(text: &str) -> Result<PathBuf, String> {
    Ok(List::parse(text, &["src"])?.get("src", parsed)?.unwrap_or("/dev/urandom".into()))
}

fn console(text: &str) -> Result<Console, String> {
    match text {
        "off" => Ok(Console::Off),
        "null" => Ok(Console::Null),
        "tty" => Ok(Console::Stdio),
        _ => List::parse(text, &["off", "null", "tty", "file"])?
            .require("file", parsed)
            .map(Console::File),
    }
}

impl Arguments {
    /// A kernel alone, with no initramfs and no root on its command line, could only panic.
    fn has_nothing_to_boot(&self) -> bool {
        self.kernel.is_none() && self.initramfs.is_none() && self.cmdline.is_none()
    }

    fn prepare(self, snapshot: Option<&Path>) -> Result<PreparedVm> {
        let builder = match snapshot {
            Some(directory) => VmBuilder::from_snapshot(directory)?,
            None => Vm::builder().own_init(None).serial(Console::Null).console(Console::Stdio),
        };
        Ok(self.add_to(builder).prepare()?)
    }

    fn add_to(self, mut builder: VmBuilder) -> VmBuilder {
        builder = self.initramfs.map(Some).into_iter().fold(builder, VmBuilder::own_init);
        builder = self.cmdline.into_iter().fold(builder, VmBuilder::command_line);
        builder = self.cpus.into_iter().fold(builder, |builder, cpus| cpus.add_to(builder));
        builder = self.memory.into_iter().fold(builder, |builder, memory| memory.add_to(builder));
        builder = self.latency.map(Into::into).into_iter().fold(builder, VmBuilder::latency);
        builder = self.ring.map(Into::into).into_iter().fold(builder, VmBuilder::ring);
        builder = self.serial.into_iter().fold(builder, VmBuilder::serial);
        builder = self.console.into_iter().fold(builder, VmBuilder::console);
        builder = self.kernel.into_iter().fold(builder, VmBuilder::kernel);
        builder = self.rng.into_iter().fold(builder, VmBuilder::entropy_source);
        builder = self.disk.into_iter().fold(builder, VmBuilder::disk);
        builder = self.pmem.into_iter().fold(builder, VmBuilder::pmem);
        builder = self.balloon.into_iter().fold(builder, VmBuilder::balloon);
        builder = self.fs.into_iter().fold(builder, VmBuilder::share);
        builder = self.net.into_iter().fold(builder, VmBuilder::network);
        let forward = |vsock: Option<_>, it: Forward| Some(it.add_to(vsock.unwrap_or_default()));
        let vsock = self.vsock_forward.into_iter().fold(self.vsock, forward);
        vsock.into_iter().fold(builder, VmBuilder::vsock)
    }
}

pub fn run(mut arguments: Arguments) -> Result<u8> {
    crate::raise_descriptor_limit();
    let (api_socket, restore) = (arguments.api_socket.take(), arguments.restore.take());
    let waits = api_socket.is_some() && restore.is_none() && arguments.has_nothing_to_boot();
    let flags = waits.then(|| arguments.clone());
    let prepared =
        (!waits).then(|| arguments.prepare(restore.as_ref().map(|it| &*it.source_url.0)));
    let prepared = prepared.transpose()?;
    let server = api_socket.map(|path| {
        let server = Server::bind(&path);
        server.with_context(|| format!("can't use {} as the API's socket", path.display()))
    });
    let server = server.transpose()?;
    if let Err(reason) = ringlet::host::check_kvm() {
        bail!(
            "KVM is not usable: {reason}. To do without, use `ringlet emulate -- ringlet vm ...`"
        );
    }
    let mut signals = Signals::new(ENDING_SIGNALS).context("can't catch signals")?;
    let slot = Arc::<Slot>::default();
    if let Some(prepared) = prepared {
        slot.fill(|| Ok(prepared), restore.is_some_and(|it| !it.resume))?;
    }

    let stopped_by = Arc::new(OnceLock::new());
    let (target, first_signal) = (slot.clone(), stopped_by.clone());
    thread::spawn(move || {
        for signal in &mut signals {
            if signal == libc::SIGPWR {
                target.get().inspect(|it| it.vm.press_power_button());
            } else {
                let _ = first_signal.set(signal);
                target.stop();
            }
        }
    });
    if let Some(server) = server {
        let prepare =
            flags.map(|flags| Box::new(move |path: &Path| flags.clone().prepare(Some(path))) as _);
        let watched = slot.clone();
        server.serve_during(Api::new(slot.clone(), prepare), move || drop(watched.wait()));
    }
    let running = slot.wait();
    let stopped = stopped_by.get().copied().map_or(0, status_for);
    let Some(Running { vm, config }) = running.as_deref() else { return Ok(stopped) };
    match (vm.wait()?, vm.kernel_log()) {
        (Exit::PowerOff, _) => Ok(0),
        (Exit::Stopped, _) => Ok(stopped),
        (exit, log) if is_on_stdio(&config.lock(), "serial") || log.is_empty() => bail!("{exit}"),
        (exit, log) => bail!("{exit}; its kernel log ends:\n{log}"),
    }
}
