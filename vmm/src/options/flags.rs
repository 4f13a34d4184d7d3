//! The flags that configure a VM, for clap.
//!
//! A test generates the files in `help/` from the config's types, so a start builds no help text.

use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::deserializer::{Syntax, from_flag};
use super::mounts::{parse_mount, parse_tmpfs, parse_volume};
use super::parse;
use super::user_network::UserNetworkFlags;
use crate::config::{
    Balloon, Console, CpuConfig, Disk, GuestConfig, HugePages, Latency, MemoryConfig, Network,
    Passthrough, Platform, Pmem, RateLimitGroup, Ring, RngConfig, Root, Share, Tmpfs, Transport,
    Vsock, VsockForward,
};
use crate::error::Result;
use crate::vm::VmBuilder;

/// A summary, and below it the generated list of the flag's keys.
macro_rules! help {
    ($summary:literal, $file:literal) => {
        concat!($summary, "\n", include_str!(concat!("help/", $file)))
    };
}

/// The flags of `ringlet vm` that configure the VM. Their syntax is Cloud Hypervisor's.
// No flag has a default here, since a restored VM takes its defaults from the snapshot.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct VmFlags {
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Instead of a kernel, firmware that boots a disk, such as EDK2's CLOUDHV.fd
    #[arg(long, value_name = "PATH")]
    firmware: Option<PathBuf>,
    /// The initial RAM file system
    #[arg(long, value_name = "PATH")]
    initramfs: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, value_name = "TEXT")]
    cmdline: Option<String>,
    #[arg(long, value_name = "OPTIONS", value_parser = validated::<CpuConfig>)]
    #[arg(help = help!("The vCPUs", "cpus.txt"))]
    cpus: Option<String>,
    /// How soon an idle vCPU wakes [default: normal]
    #[arg(long, value_enum)]
    latency: Option<Latency>,
    #[arg(long, value_name = "OPTIONS", value_parser = validated::<MemoryConfig>)]
    #[arg(help = help!("Guest RAM", "memory.txt"))]
    memory: Option<String>,
    #[arg(long, value_name = "OPTIONS", num_args = 1.., help = help!("Disks", "disk.txt"))]
    disk: Vec<Disk>,
    #[arg(long, value_name = "OPTIONS", num_args = 1..)]
    #[arg(help = help!("Persistent memory", "pmem.txt"))]
    pmem: Vec<Pmem>,
    #[arg(long, value_name = "OPTIONS", value_parser = parse::<Balloon>)]
    #[arg(help = help!("A balloon, through which memory returns to the host", "balloon.txt"))]
    balloon: Option<Balloon>,
    #[arg(long, value_name = "OPTIONS", num_args = 1..)]
    #[arg(help = help!("Shared directories, over virtio-fs", "fs.txt"))]
    fs: Vec<Share>,
    #[arg(long, value_name = "OPTIONS", num_args = 1..)]
    #[arg(help = help!(
        "Network cards; with `user` as the first option, through passt, which needs no privilege",
        "net.txt"
    ))]
    net: Vec<Network>,
    #[command(flatten)]
    user_network: UserNetworkFlags,
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = parse::<RateLimitGroup>)]
    #[arg(help = help!("Rate limits that several disks or networks share", "rate-limit-group.txt"))]
    rate_limit_group: Vec<RateLimitGroup>,
    #[arg(long, value_name = "OPTIONS", value_parser = parse::<Platform>)]
    #[arg(help = help!("What the guest reads about its machine in SMBIOS", "platform.txt"))]
    platform: Option<Platform>,
    /// Give the guest a watchdog timer, which resets it unless it is fed
    #[arg(long)]
    watchdog: bool,
    /// Give the guest a pvpanic device, as every guest has anyway
    #[arg(long)]
    pvpanic: bool,
    #[arg(long, value_name = "OPTIONS", help = help!("The vsock device", "vsock.txt"))]
    vsock: Option<Vsock>,
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = parse_forward)]
    #[arg(help = help!("Unix sockets that each stand for one vsock port", "vsock-forward.txt"))]
    vsock_forward: Vec<VsockForward>,
    #[arg(long, value_name = "OPTIONS", num_args = 1..)]
    #[arg(help = help!("PCI devices of the host to pass through", "device.txt"))]
    device: Vec<Passthrough>,
    #[arg(long, value_name = "OPTIONS|off", num_args = 0..=1, default_missing_value = "")]
    #[arg(value_parser = parse_rng_or_off, help = help!("The entropy device", "rng.txt"))]
    rng: Option<RngConfig>,
    /// The serial port, ttyS0 or on Arm ttyAMA0 [default: null]
    #[arg(long, value_name = "off|null|tty|pty|file=PATH|socket=PATH")]
    serial: Option<Console>,
    /// The virtio console, hvc0 [default: tty]
    #[arg(long, value_name = "off|null|tty|pty|file=PATH|socket=PATH")]
    console: Option<Console>,
    /// The virtqueue layout [default: packed]
    #[arg(long, value_enum, value_name = "packed|split", hide_possible_values = true)]
    ring: Option<Ring>,
    /// How the guest reaches its devices; mmio has no hotplug or passthrough [default: pci]
    #[arg(long, value_enum, value_name = "pci|mmio", hide_possible_values = true)]
    transport: Option<Transport>,
}

impl VmFlags {
    /// Whether there is firmware, a kernel, an initramfs or a command line. With none of them, the default
    /// kernel would find no root, and could only panic.
    pub fn has_payload(&self) -> bool {
        [&self.firmware, &self.kernel, &self.initramfs].into_iter().any(Option::is_some)
            || self.cmdline.is_some()
    }

    /// Adds the devices to `builder`, and replaces those of its other values that are given.
    pub fn apply(self, mut builder: VmBuilder) -> Result<VmBuilder> {
        if let Some(kernel) = self.kernel {
            builder = builder.kernel(kernel);
        }
        if let Some(initramfs) = self.initramfs {
            builder = builder.own_init(Some(initramfs));
        }
        if let Some(firmware) = self.firmware {
            builder = builder.firmware(firmware);
        }
        let config = &mut builder.config;
        if let Some(text) = self.cpus {
            let mut affinity = std::mem::take(&mut config.cpus.affinity);
            config.cpus = update(&config.cpus, &text)?;
            // A vCPU that the flag doesn't pin keeps the CPUs that it had.
            affinity.append(&mut config.cpus.affinity);
            config.cpus.affinity = affinity;
        }
        if let Some(text) = self.memory {
            // The two keys make one choice, so either replaces both earlier values.
            if text.contains("hugepages=") || text.contains("thp=") {
                config.memory.set_huge_pages(HugePages::default());
            }
            config.memory = update(&config.memory, &text)?;
        }
        replace(&mut config.payload.command_line, self.cmdline);
        replace(&mut config.cpus.latency, self.latency);
        replace(&mut config.rng, self.rng);
        replace(&mut config.serial, self.serial);
        replace(&mut config.console, self.console);
        replace(&mut config.ring, self.ring);
        config.transport = self.transport.or(config.transport);
        config.disks.extend(self.disk);
        config.pmem.extend(self.pmem);
        config.shares.extend(self.fs);
        let mut networks = self.net;
        match networks.iter_mut().find(|network| network.is_user()) {
            Some(user) => {
                *user = self.user_network.apply(Some(user.clone())).expect("it was given")
            }
            None => networks.extend(self.user_network.apply(None)),
        }
        config.networks.extend(networks);
        config.rate_limit_groups.extend(self.rate_limit_group);
        config.platform = self.platform.or(config.platform.take());
        config.watchdog |= self.watchdog;
        config.passthrough.extend(self.device);
        config.balloon = self.balloon.or(config.balloon);
        if self.vsock.is_some() || !self.vsock_forward.is_empty() {
            let mut vsock = self.vsock.unwrap_or_default();
            vsock.forwards = self.vsock_forward;
            config.vsock = Some(vsock);
        }
        Ok(builder)
    }
}

/// The flags of `ringlet run` that configure the VM.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct RunFlags {
    /// The number of vCPUs, from 1 to 254
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: u32,
    /// The size of guest RAM
    #[arg(long, short, value_name = "SIZE", default_value = "512M", value_parser = ringlet_sys::units::size)]
    memory: u64,
    #[arg(long, value_name = "OPTIONS", default_value = "free_page_reporting=on")]
    #[arg(value_parser = parse_balloon_or_off, hide_default_value = true)]
    #[arg(help = help!(
        "How memory returns to the host: off, or any of these [default: free_page_reporting=on]",
        "balloon.txt"
    ))]
    balloon: BalloonOrOff,
    /// A directory or file system image to run in; it is never changed [default: the host's programs]
    #[arg(long, value_name = "DIR|IMAGE")]
    root: Option<PathBuf>,
    /// How much the guest may write to its root, on a sparse disk; with 0 that stays in guest RAM [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = ringlet_sys::units::size)]
    disk_size: Option<u64>,
    #[arg(long, value_name = "HOST[:GUEST][:OPTIONS]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_mount))]
    #[arg(help = help!(
        "Mount a directory, file or socket in the guest, by default at its own path; ro, dax and writeback need no =on, and with overlay the host's files stay as they are",
        "share.txt"
    ))]
    share: Vec<Share>,
    /// Like --share, as Docker spells it
    #[arg(long, short, value_name = "HOST:GUEST[:OPTIONS]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_volume))]
    volume: Vec<Share>,
    /// Mount a tmpfs in the guest, with options such as size=64m; as in Docker, it is noexec unless they say exec
    #[arg(long, value_name = "GUEST[:OPTIONS]", value_parser = parse_tmpfs)]
    tmpfs: Vec<Tmpfs>,
    /// The guest's host name [default: ringlet]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// Give the guest a network, through passt; it needs no privilege
    #[arg(long)]
    net: bool,
    #[command(flatten)]
    user_network: UserNetworkFlags,
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// More parameters for the kernel, such as mitigations=off
    #[arg(long, value_name = "TEXT")]
    cmdline: Option<String>,
    /// The virtqueue layout
    #[arg(long, value_enum, value_name = "packed|split", hide_possible_values = true)]
    #[arg(default_value_t)]
    ring: Ring,
    /// How the guest reaches its devices [default: mmio for Ringlet's kernel with no share or network]
    #[arg(long, value_enum, value_name = "pci|mmio", hide_possible_values = true)]
    transport: Option<Transport>,
    /// Skip the boot, by restoring a cached snapshot that the first such run makes
    #[arg(long)]
    warm: bool,
}

/// Under its own name, clap would take this type for a flag that may be left out.
type BalloonOrOff = Option<Balloon>;

impl RunFlags {
    /// Whether the guest has a share or a network, on which data may be in flight when it ends.
    pub fn has_share_or_network(&self) -> bool {
        !self.share.is_empty() || !self.volume.is_empty() || self.network().is_some()
    }

    /// Has every share [keep its ids](Share::keep_ids).
    pub fn keep_ids(&mut self) {
        for share in self.share.iter_mut().chain(&mut self.volume) {
            share.keeps_ids = true;
        }
    }

    /// The guest's host name.
    pub fn hostname(&self) -> &str {
        self.hostname.as_deref().unwrap_or(GuestConfig::DEFAULT_HOSTNAME)
    }

    fn network(&self) -> Option<Network> {
        self.user_network.apply(self.net.then(Network::user))
    }

    /// A builder for the VM that the flags ask for.
    pub fn into_builder(self) -> VmBuilder {
        let mut builder = VmBuilder::default()
            .cpus(self.cpus)
            .memory(self.memory)
            .ring(self.ring)
            // Each command comes with a seed for the guest's generator.
            .rng(false)
            .warm(self.warm);
        if let Some(bytes) = self.disk_size {
            builder = builder.disk_size(bytes);
        }
        if let Some(network) = self.network() {
            builder = builder.network(network);
        }
        if let Some(kernel) = self.kernel {
            builder = builder.kernel(kernel);
        }
        builder = builder.command_line(self.cmdline.unwrap_or_default());
        builder.config.transport = self.transport;
        builder.config.shares = [self.share, self.volume].concat();
        builder.config.guest = GuestConfig { hostname: self.hostname, tmpfs: self.tmpfs };
        builder.config.balloon = self.balloon;
        builder.root(match self.root {
            None => Root::Host,
            Some(path) if path.is_dir() => Root::Directory(path),
            Some(path) => Root::Image(path),
        })
    }
}

fn replace<T>(value: &mut T, given: Option<T>) {
    if let Some(given) = given {
        *value = given;
    }
}

/// Checks a list that [`update`] will apply later, once the values that it replaces are known.
fn validated<T: DeserializeOwned>(text: &str) -> Result<String> {
    parse::<T>(text)?;
    Ok(text.into())
}

/// Returns `base` with the fields that `text` gives replaced.
fn update<T: DeserializeOwned + Serialize>(base: &T, text: &str) -> Result<T> {
    let Ok(Value::Object(fields)) = serde_json::to_value(base) else {
        unreachable!("a config is a struct of plain data");
    };
    from_flag(text, Syntax::Flag, fields)
}

fn parse_forward(text: &str) -> Result<VsockForward> {
    let forward: VsockForward = parse(text)?;
    forward.check()?;
    Ok(forward)
}

fn parse_rng_or_off(text: &str) -> Result<RngConfig> {
    parse(if text.eq_ignore_ascii_case("off") { "enabled=off" } else { text })
}

fn parse_balloon_or_off(text: &str) -> Result<BalloonOrOff> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    update(&Balloon::new().free_page_reporting(true), text).map(Some)
}
