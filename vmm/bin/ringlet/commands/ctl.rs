//! `ringlet ctl`, with the verbs of Cloud Hypervisor's `ch-remote`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringlet::api::{Client, ReceiveMigration, Restore, Route, SendMigration, SnapshotUrl};
use ringlet::{Disk, Network, Passthrough, Pmem, Share, Vsock, options};
use ringlet_sys::units;
use serde_json::{json, to_value};

use super::{migration, read_config, top};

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
    /// Print the VM's config and state
    Info,
    /// Print KVM's statistics, and the traffic of devices and their virtqueues
    Counters,
    /// Print the counters for Prometheus
    Metrics,
    /// Show each virtqueue's traffic as it happens
    Top(top::Arguments),
    /// Create a VM in a process that has none
    Create {
        /// The JSON of vm.create
        #[arg(value_name = "FILE", default_value = "-")]
        config: PathBuf,
    },
    /// Boot a VM that was created or shut down
    Boot,
    /// Stop the VM at once, and keep its config
    Shutdown,
    /// Press the reset button
    Reboot,
    /// Stop the VM if it runs, and forget it
    Delete,
    /// Add a disk
    AddDisk {
        /// As for `ringlet vm --disk`
        options: Disk,
    },
    /// Add a shared directory
    AddFs {
        /// As for `ringlet vm --fs`
        options: Share,
    },
    /// Add persistent memory
    AddPmem {
        /// As for `ringlet vm --pmem`
        options: Pmem,
    },
    /// Add a network card
    AddNet {
        /// As for `ringlet vm --net`; fd= names file descriptors of this command
        options: String,
    },
    /// Add the vsock device
    AddVsock {
        /// As for `ringlet vm --vsock`
        options: Vsock,
    },
    /// Pass a PCI device of the host through
    AddDevice {
        /// As for `ringlet vm --device`
        options: Passthrough,
    },
    /// Remove a device, once the guest has ejected it
    RemoveDevice {
        /// As `info` or an `add-` verb has printed it
        id: String,
    },
    /// Pause the vCPUs
    Pause,
    /// Resume a paused VM
    Resume,
    /// Save a snapshot in a directory
    Snapshot {
        #[arg(value_name = "file://DIR")]
        destination: SnapshotUrl,
        /// Save only the pages that differ from this snapshot's
        #[arg(long, value_name = "file://DIR")]
        parent: Option<SnapshotUrl>,
        /// Also save every writable disk and pmem image, so that the snapshot restores many times
        #[arg(long)]
        with_disks: bool,
    },
    /// Restore a snapshot in a process that has no VM, paused unless resume=on
    Restore {
        #[arg(value_name = "source_url=file://DIR,resume=on|off")]
        #[arg(value_parser = options::parse::<Restore>)]
        options: Restore,
    },
    /// Move the running guest to a process that is receiving, and end this VM's process
    SendMigration {
        /// unix:PATH or tcp:HOST:PORT, then any of local=on, tls_dir=DIR, tls=off, downtime_ms=N,
        /// timeout_s=N, timeout_strategy=cancel|ignore and allow_lock_gap=on
        #[arg(value_name = "destination_url=URL,...")]
        options: SendMigration,
    },
    /// Wait for a guest in a process that has no VM, and run it
    ReceiveMigration {
        /// unix:PATH or tcp:HOST:PORT, then tls_dir=DIR or tls=off for TCP
        #[arg(value_name = "receiver_url=URL,...")]
        options: ReceiveMigration,
    },
    /// Print how far the sending of a migration has got
    MigrationProgress,
    /// Make the migration that the process is sending or receiving fail
    CancelMigration,
    /// Change the number of vCPUs, the size of memory, or that of the balloon
    #[command(arg_required_else_help = true)]
    Resize {
        /// The balloon's new size
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        balloon: Option<u64>,
        /// The number of vCPUs, up to the VM's max
        #[arg(long, value_name = "N")]
        cpus: Option<u32>,
        /// The size of guest RAM, from its size to that plus its hotplug_size
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        memory: Option<u64>,
    },
    /// Grow a disk, and its image
    ResizeDisk {
        /// The disk's id
        #[arg(long, value_name = "ID")]
        disk: String,
        /// Its new size
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        size: u64,
    },
    /// Protect 128-byte parts of a page from the guest's writes
    ProtectPage {
        /// The page's guest-physical address, such as 0x1000
        #[arg(long, value_parser = parse_number::<u64>)]
        address: u64,
        /// A bit for each part to protect, from the page's start; 0 lifts the protection
        #[arg(long, value_parser = parse_number::<u32>)]
        map: u32,
        /// What a write to those parts does, besides being reported
        #[arg(long, value_parser = ["drop", "allow", "pause"], default_value = "drop")]
        on_write: String,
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

fn parse_number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    match number.map(T::try_from) {
        Ok(Ok(number)) => Ok(number),
        _ => Err(format!("write a number of {} bits, in decimal or after 0x", 8 * size_of::<T>())),
    }
}

pub fn run(Arguments { api_socket, verb }: Arguments) -> Result<u8> {
    // The client has fds of its own, so it is made only after `fd=` has been looked up.
    let client = || Client::new(&api_socket);
    let request = |route| anyhow::Ok(client()?.request(route, None)?);
    let send = |route, body| anyhow::Ok(client()?.request(route, Some(body))?);
    let response = match verb {
        Verb::Top(arguments) => return top::run(&client()?, arguments),
        Verb::Ping => request(Route::Ping)?,
        Verb::Info => request(Route::Info)?,
        Verb::Counters => request(Route::Counters)?,
        Verb::Metrics => request(Route::Metrics)?,
        Verb::Boot => request(Route::Boot)?,
        Verb::Shutdown => request(Route::Shutdown)?,
        Verb::Reboot => request(Route::Reboot)?,
        Verb::Delete => request(Route::Delete)?,
        Verb::Pause => request(Route::Pause)?,
        Verb::Resume => request(Route::Resume)?,
        Verb::PowerButton => request(Route::PowerButton)?,
        Verb::ShutdownVmm => request(Route::ShutdownVmm)?,
        Verb::ProtectedPages => request(Route::ProtectedPages)?,
        Verb::TakeWrites => request(Route::TakeWrites)?,
        Verb::Create { config } => send(Route::Create, read_config(&config, Ok)?)?,
        Verb::AddDisk { options } => client()?.add_device(options)?,
        Verb::AddFs { options } => client()?.add_device(options)?,
        Verb::AddPmem { options } => client()?.add_device(options)?,
        Verb::AddVsock { options } => client()?.add_device(options)?,
        Verb::AddDevice { options } => client()?.add_device(options)?,
        Verb::AddNet { options } => {
            let network: Network = options.parse()?;
            client()?.add_device(network)?
        }
        Verb::RemoveDevice { id } => send(Route::RemoveDevice, json!({ "id": id }))?,
        Verb::ProtectPage { address, map, on_write } => send(
            Route::ProtectPage,
            json!({ "address": address, "map": map, "on_write": on_write }),
        )?,
        Verb::Snapshot { destination, parent, with_disks } => {
            let mut body = json!({ "destination_url": to_value(destination)? });
            if let Some(parent) = parent {
                body["parent_url"] = to_value(parent)?;
            }
            if with_disks {
                body["with_disks"] = true.into();
            }
            send(Route::Snapshot, body)?
        }
        Verb::Restore { options } => send(Route::Restore, to_value(options)?)?,
        Verb::SendMigration { options } => migration::send(&api_socket, to_value(options)?)?,
        Verb::ReceiveMigration { options } => send(Route::ReceiveMigration, to_value(options)?)?,
        Verb::MigrationProgress => request(Route::MigrationProgress)?,
        Verb::CancelMigration => request(Route::CancelMigration)?,
        Verb::ResizeDisk { disk, size } => {
            send(Route::ResizeDisk, json!({ "id": disk, "desired_size": size }))?
        }
        Verb::Resize { balloon, cpus, memory } => {
            let body =
                json!({ "desired_balloon": balloon, "desired_vcpus": cpus, "desired_ram": memory });
            send(Route::Resize, body)?
        }
    };
    if !response.is_empty() {
        let line = [response.trim_ascii_end(), b"\n"].concat();
        io::stdout().write_all(&line).context("can't print the answer")?;
    }
    Ok(0)
}
