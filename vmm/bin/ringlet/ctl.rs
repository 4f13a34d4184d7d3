//! `ringlet ctl`, with the verbs of Cloud Hypervisor's `ch-remote`.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use ringlet::{Device, Disk, Passthrough, Pmem, Share, Vsock};
use serde_json::{Value, json};

use crate::api::{
    Client, OnWrite, ProtectPage, RemoveDevice, Resize, Restore, Route, Snapshot, Url,
};
use crate::json::{self, Kind};
use crate::options::size;
use crate::{devices, top};

#[derive(clap::Args)]
pub struct Arguments {
    /// The socket that was given to `ringlet vm`
    #[arg(long, value_name = "PATH")]
    api_socket: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Print the VMM's version and process id
    Ping,
    /// Print the VM's configuration and state
    Info,
    /// Print KVM's statistics, and the traffic of devices and their queues
    Counters,
    /// Print the counters for Prometheus
    Metrics,
    /// Show each queue's traffic as it happens
    Top(top::Arguments),
    /// Describe a VM to a process without one
    Create {
        /// The JSON of vm.create
        #[arg(value_name = "FILE", default_value = "-")]
        config: PathBuf,
    },
    /// Start a VM that was created or shut down
    Boot,
    /// Stop the VM at once, and keep its description
    Shutdown,
    /// Press the reset button
    Reboot,
    /// Stop the VM if it runs, and forget it
    Delete,
    /// Add a disk
    AddDisk {
        /// As for `ringlet vm --disk`
        #[arg(value_parser = devices::disk::<str>)]
        options: Disk,
    },
    /// Add a shared directory
    AddFs {
        /// As for `ringlet vm --fs`
        #[arg(value_parser = devices::fs::<str>)]
        options: Share,
    },
    /// Add persistent memory
    AddPmem {
        /// As for `ringlet vm --pmem`
        #[arg(value_parser = devices::pmem::<str>)]
        options: Pmem,
    },
    /// Add a network card
    AddNet {
        /// As for `ringlet vm --net`; the descriptors are those of this command
        options: String,
    },
    /// Add the socket device
    AddVsock {
        /// As for `ringlet vm --vsock`
        #[arg(value_parser = devices::vsock::<str>)]
        options: Vsock,
    },
    /// Pass a PCI device of the host through
    AddDevice {
        /// As for `ringlet vm --device`
        #[arg(value_parser = devices::passthrough::<str>)]
        options: Passthrough,
    },
    /// Take a device away, once the guest has let go of it
    RemoveDevice {
        /// As `info` or an `add-` verb has printed it
        id: String,
    },
    /// Stop the guest's processors
    Pause,
    /// Let a paused guest go on
    Resume,
    /// Save the VM in a directory
    Snapshot {
        #[arg(value_name = "file://DIR")]
        destination: Url,
        /// Save only the pages that differ from this snapshot's
        #[arg(long, value_name = "file://DIR")]
        parent: Option<Url>,
    },
    /// Give a process without a VM that of a snapshot, paused unless resume=on
    Restore {
        #[arg(value_name = "source_url=file://DIR,resume=on|off", value_parser = |text: &str| Restore::parse(text, false))]
        options: Restore,
    },
    /// Change how much memory the guest gives up
    #[command(arg_required_else_help = true)]
    Resize {
        /// The balloon's new size
        #[arg(long, value_name = "SIZE", value_parser = size)]
        balloon: Option<u64>,
        /// The number of vCPUs, which Ringlet can't change
        #[arg(long, value_name = "N")]
        cpus: Option<u64>,
        /// The size of memory, which Ringlet can't change
        #[arg(long, value_name = "SIZE", value_parser = size)]
        memory: Option<u64>,
    },
    /// Protect 128-byte parts of a page from the guest's writes
    ProtectPage {
        /// The page's guest-physical address, such as 0x1000
        #[arg(long, value_parser = number::<u64>)]
        address: u64,
        /// A bit for each part to protect, from the page's start; 0 lifts the protection
        #[arg(long, value_parser = number::<u32>)]
        map: u32,
        /// What a write to those parts does, besides being reported
        #[arg(long, value_enum, default_value_t)]
        on_write: OnWrite,
    },
    /// Print the protected pages
    ProtectedPages,
    /// Print the writes to protected memory since the last time
    TakeWrites,
    /// Press the ACPI power button
    PowerButton,
    /// Stop the VM at once, and end its process
    ShutdownVmm,
}

fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.to_ascii_lowercase();
    let number = text.strip_prefix("0x").map_or(text.parse(), |it| u64::from_str_radix(it, 16));
    number.ok().and_then(|it| it.try_into().ok()).ok_or_else(|| {
        format!("write a number of {} bits, in decimal or after 0x", 8 * size_of::<T>())
    })
}

/// The server has another working directory.
fn with_absolute_paths(device: impl Into<Device>) -> Result<Value> {
    let mut body = device.into().to_json();
    for field in ["path", "file", "socket", "vhost_socket"] {
        if let Some(Value::String(path)) = body.get_mut(field) {
            let absolute = std::path::absolute(&path)?.into_os_string().into_string();
            *path = absolute.ok().context("the API takes paths in UTF-8")?;
        }
    }
    Ok(body)
}

pub fn run(Arguments { api_socket, verb }: Arguments) -> Result<u8> {
    let mut passed = Vec::<OwnedFd>::new();
    let (route, body) = match verb {
        Verb::Top(arguments) => return top::run(&Client::new(api_socket)?, arguments),
        Verb::Ping => (Route::Ping, None),
        Verb::Info => (Route::Info, None),
        Verb::Counters => (Route::Counters, None),
        Verb::Metrics => (Route::Metrics, None),
        Verb::Boot => (Route::Boot, None),
        Verb::Shutdown => (Route::Shutdown, None),
        Verb::Reboot => (Route::Reboot, None),
        Verb::Delete => (Route::Delete, None),
        Verb::Pause => (Route::Pause, None),
        Verb::Resume => (Route::Resume, None),
        Verb::PowerButton => (Route::PowerButton, None),
        Verb::ShutdownVmm => (Route::ShutdownVmm, None),
        Verb::ProtectedPages => (Route::ProtectedPages, None),
        Verb::TakeWrites => (Route::TakeWrites, None),
        Verb::Create { config } => {
            let body = json::read_file(&config).and_then(|text| Ok(json::parse(&text)?));
            (
                Route::Create,
                Some(body.with_context(|| {
                    format!("can't use {} as the configuration", config.display())
                })?),
            )
        }
        Verb::AddDisk { options } => (Route::Add(Kind::Disk), Some(with_absolute_paths(options)?)),
        Verb::AddFs { options } => (Route::Add(Kind::Fs), Some(with_absolute_paths(options)?)),
        Verb::AddPmem { options } => (Route::Add(Kind::Pmem), Some(with_absolute_paths(options)?)),
        Verb::AddVsock { options } => {
            (Route::Add(Kind::Vsock), Some(with_absolute_paths(options)?))
        }
        Verb::AddDevice { options } => {
            (Route::Add(Kind::Passthrough), Some(Device::from(options).to_json()))
        }
        Verb::AddNet { options } => {
            passed = devices::tap_queues(&options).map_err(|why| anyhow!(why))?;
            let network = devices::net(&options).map_err(|why| anyhow!(why))?;
            (Route::Add(Kind::Net), Some(with_absolute_paths(network)?))
        }
        Verb::RemoveDevice { id } => (Route::RemoveDevice, Some(json!(RemoveDevice { id }))),
        Verb::ProtectPage { address, map, on_write } => {
            (Route::ProtectPage, Some(json!(ProtectPage { address, map, on_write })))
        }
        Verb::Snapshot { destination: destination_url, parent: parent_url } => {
            (Route::Snapshot, Some(serde_json::to_value(Snapshot { destination_url, parent_url })?))
        }
        Verb::Restore { options } => (Route::Restore, Some(serde_json::to_value(options)?)),
        Verb::Resize { balloon: desired_balloon, cpus: desired_vcpus, memory: desired_ram } => {
            (Route::Resize, Some(json!(Resize { desired_vcpus, desired_ram, desired_balloon })))
        }
    };
    let answer = Client::new(api_socket)?.ask(route, body, &passed)?;
    if !answer.is_empty() {
        let line = [answer.trim_ascii_end(), b"\n"].concat();
        io::stdout().write_all(&line).context("can't print the answer")?;
    }
    Ok(0)
}
