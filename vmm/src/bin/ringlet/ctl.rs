//! `ringlet ctl`, with the verbs of Cloud Hypervisor's `ch-remote`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use crate::api::{OnWrite, ProtectPage, ROOT, Resize, Restore, Route, Snapshot, Url};
use crate::options::size;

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
    /// Print KVM's statistics, and the traffic of disks and networks
    Counters,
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

impl Verb {
    fn into_request(self) -> Result<Request<String>> {
        let mut body = String::new();
        let route = match self {
            Self::Ping => Route::Ping,
            Self::Info => Route::Info,
            Self::Counters => Route::Counters,
            Self::Pause => Route::Pause,
            Self::Resume => Route::Resume,
            Self::PowerButton => Route::PowerButton,
            Self::ShutdownVmm => Route::ShutdownVmm,
            Self::ProtectedPages => Route::ProtectedPages,
            Self::TakeWrites => Route::TakeWrites,
            Self::ProtectPage { address, map, on_write } => {
                body = serde_json::to_string(&ProtectPage { address, map, on_write })?;
                Route::ProtectPage
            }
            Self::Snapshot { destination: destination_url, parent: parent_url } => {
                body = serde_json::to_string(&Snapshot { destination_url, parent_url })?;
                Route::Snapshot
            }
            Self::Restore { options } => {
                body = serde_json::to_string(&options)?;
                Route::Restore
            }
            Self::Resize { balloon, cpus, memory } => {
                let wish =
                    Resize { desired_vcpus: cpus, desired_ram: memory, desired_balloon: balloon };
                body = serde_json::to_string(&wish)?;
                Route::Resize
            }
        };
        let request = Request::builder().method(route.method()).header(HOST, "localhost");
        Ok(request.uri([ROOT, route.name()].concat()).body(body)?)
    }
}

async fn exchange(socket: &Path, request: Request<String>) -> Result<(StatusCode, Bytes)> {
    let stream = UnixStream::connect(socket).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await?;
    Ok((response.status(), response.collect().await?.to_bytes()))
}

pub fn run(Arguments { api_socket, verb }: Arguments) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (status, body) =
        runtime.block_on(exchange(&api_socket, verb.into_request()?)).with_context(|| {
            format!("no VM answers at {}; start one with --api-socket", api_socket.display())
        })?;
    if !status.is_success() {
        let causes = serde_json::from_slice::<Vec<String>>(&body);
        bail!(causes.map_or(format!("the API answered {status}"), |it| it.join(": ")));
    }
    if !body.is_empty() {
        io::stdout().write_all(&[&body[..], b"\n"].concat()).context("can't print the answer")?;
    }
    Ok(0)
}
