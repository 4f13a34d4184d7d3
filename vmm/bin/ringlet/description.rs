//! The flags that describe a VM, in the syntax of Cloud Hypervisor.

use std::path::PathBuf;

use ringlet::{
    Balloon, Console, Disk, HugePages, Network, Passthrough, Pmem, Share, VmBuilder, Vsock,
};

use crate::cpus::{Cpus, Latency};
use crate::devices::{self, Forward};
use crate::options::{self, List, Options, parsed, size, switch};

// Defaults are filled in later, since those of a restored VM are its snapshot's.
#[derive(Clone, Default, clap::Args)]
pub struct Description {
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    pub kernel: Option<PathBuf>,
    /// The initial RAM file system
    #[arg(long, value_name = "PATH")]
    pub initramfs: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,
    /// boot=N,affinity=[VCPU@[CPU,...],...],halt_poll_ns=N [default: boot=1]
    #[arg(long, value_name = "OPTIONS", value_parser = Cpus::parse::<str>)]
    pub cpus: Option<Cpus>,
    /// How soon an idle vCPU wakes [default: normal]
    #[arg(long, value_enum)]
    pub latency: Option<Latency>,
    /// size=SIZE,shared=on|off,hugepages=on|off,thp=on|off [default: size=512M]
    #[arg(long, value_name = "OPTIONS", value_parser = Memory::parse::<str>)]
    pub memory: Option<Memory>,
    /// path=PATH,readonly=on|off,direct=on|off,image_type=raw,serial=TEXT,num_queues=N,id=ID, or
    /// vhost_user=on,socket=PATH,num_queues=N,id=ID
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::disk::<str>)]
    pub disk: Vec<Disk>,
    /// file=PATH,size=SIZE,discard_writes=on|off,readonly=on|off,image_type=raw,id=ID
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::pmem::<str>)]
    pub pmem: Vec<Pmem>,
    /// size=SIZE,deflate_on_oom=on|off,free_page_reporting=on|off,reclaim=eager|lazy
    #[arg(long, value_name = "OPTIONS", value_parser = |text: &str| devices::balloon(text, Balloon::new()))]
    pub balloon: Option<Balloon>,
    /// tag=TAG,num_queues=N,id=ID with a daemon's socket=PATH, or with path=DIR,readonly=on|off,
    /// dax=on|off|SIZE,cache=shared|none|auto|always,timeout=SECONDS,writeback=on|off,
    /// owners=virtual|real and uidmap or
    /// gidmap=GUEST:HOST:COUNT
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::fs::<str>)]
    pub fs: Vec<Share>,
    /// tap=NAME, fd=N or vhost_user=on,socket=PATH, with mac=ADDRESS,mtu=N,num_queues=N,id=ID and
    /// vhost, offload_csum, offload_tso, offload_ufo=on|off
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::net)]
    pub net: Vec<Network>,
    /// cid=N,id=ID with socket=PATH or vhost=on, or vhost_user=on,socket=PATH,id=ID
    #[arg(long, value_name = "OPTIONS", value_parser = devices::vsock::<str>)]
    pub vsock: Option<Vsock>,
    /// to_guest=PORT,socket=PATH,seqpacket=on|off to listen at PATH for one port of the guest, or
    /// to_host=PORT,socket=PATH to join the guest to a listener there
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = Forward::parse)]
    pub vsock_forward: Vec<Forward>,
    /// path=/sys/bus/pci/devices/ADDRESS,id=ID to pass a device of the host through
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = devices::passthrough::<str>)]
    pub device: Vec<Passthrough>,
    /// The source of entropy
    #[arg(long, value_name = "src=PATH", num_args = 0..=1, default_missing_value = "", value_parser = rng::<str>)]
    pub rng: Option<PathBuf>,
    /// The serial port, ttyS0 [default: null]
    #[arg(long, value_name = "off|null|tty|file=PATH", value_parser = console)]
    pub serial: Option<Console>,
    /// The virtio console, hvc0 [default: tty]
    #[arg(long, value_name = "off|null|tty|file=PATH", value_parser = console)]
    pub console: Option<Console>,
    /// The layout of virtqueues [default: packed]
    #[arg(long, value_enum)]
    pub ring: Option<options::Ring>,
}

#[derive(Clone)]
pub struct Memory {
    size: Option<u64>,
    shared: Option<bool>,
    pages: Option<HugePages>,
}

impl Memory {
    pub fn parse<O: Options + ?Sized>(options: &O) -> Result<Self, String> {
        let list = options.list(&["size", "shared", "hugepages", "thp"])?;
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

pub fn rng<O: Options + ?Sized>(options: &O) -> Result<PathBuf, String> {
    Ok(options.list(&["src"])?.get("src", parsed)?.unwrap_or("/dev/urandom".into()))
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

impl Description {
    /// A kernel alone, with no initramfs and no root on its command line, could only panic.
    pub fn has_nothing_to_boot(&self) -> bool {
        self.kernel.is_none() && self.initramfs.is_none() && self.cmdline.is_none()
    }

    pub fn add_to(self, mut builder: VmBuilder) -> VmBuilder {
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
        builder = self.device.into_iter().fold(builder, VmBuilder::passthrough);
        let forward = |vsock: Option<_>, it: Forward| Some(it.add_to(vsock.unwrap_or_default()));
        let vsock = self.vsock_forward.into_iter().fold(self.vsock, forward);
        vsock.into_iter().fold(builder, VmBuilder::vsock)
    }
}
