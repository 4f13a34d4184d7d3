//! The REST API, with Cloud Hypervisor's routes and bodies.

mod client;
mod metrics;
mod routes;
mod server;
mod snapshots;
mod socket;

use std::path::PathBuf;

pub use client::Client;
use hyper::Method;
pub use metrics::queue_of;
pub use routes::Api;
use serde::{Deserialize, Serialize};
pub use server::Server;
pub use snapshots::{Restore, Snapshot, Url};

use crate::json::Kind;
use crate::options::{List, parsed};

const ROOT: &str = "/api/v1/";

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Ping,
    ShutdownVmm,
    Create,
    Boot,
    Shutdown,
    Reboot,
    Delete,
    PowerButton,
    Info,
    Counters,
    Metrics,
    Pause,
    Resume,
    Snapshot,
    Restore,
    Resize,
    Add(Kind),
    RemoveDevice,
    ProtectPage,
    ProtectedPages,
    TakeWrites,
}

const ROUTES: [(Route, &str); 26] = [
    (Route::Ping, "vmm.ping"),
    (Route::ShutdownVmm, "vmm.shutdown"),
    (Route::Create, "vm.create"),
    (Route::Boot, "vm.boot"),
    (Route::Shutdown, "vm.shutdown"),
    (Route::Reboot, "vm.reboot"),
    (Route::Delete, "vm.delete"),
    (Route::PowerButton, "vm.power-button"),
    (Route::Info, "vm.info"),
    (Route::Counters, "vm.counters"),
    (Route::Metrics, "vm.metrics"),
    (Route::Pause, "vm.pause"),
    (Route::Resume, "vm.resume"),
    (Route::Snapshot, "vm.snapshot"),
    (Route::Restore, "vm.restore"),
    (Route::Resize, "vm.resize"),
    (Route::Add(Kind::Disk), "vm.add-disk"),
    (Route::Add(Kind::Fs), "vm.add-fs"),
    (Route::Add(Kind::Pmem), "vm.add-pmem"),
    (Route::Add(Kind::Net), "vm.add-net"),
    (Route::Add(Kind::Vsock), "vm.add-vsock"),
    (Route::Add(Kind::Passthrough), "vm.add-device"),
    (Route::RemoveDevice, "vm.remove-device"),
    (Route::ProtectPage, "vm.protect-page"),
    (Route::ProtectedPages, "vm.protected-pages"),
    (Route::TakeWrites, "vm.take-writes"),
];

impl Route {
    pub fn name(self) -> &'static str {
        ROUTES.iter().find(|it| it.0 == self).expect("all are listed").1
    }

    pub fn method(self) -> Method {
        match self {
            Self::Ping | Self::Info | Self::Counters | Self::Metrics | Self::ProtectedPages => {
                Method::GET
            }
            _ => Method::PUT,
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub desired_vcpus: Option<u64>,
    pub desired_ram: Option<u64>,
    pub desired_balloon: Option<u64>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveDevice {
    pub id: String,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnWrite {
    #[default]
    Drop,
    Allow,
    Pause,
}

impl From<OnWrite> for ringlet::OnWrite {
    fn from(on_write: OnWrite) -> Self {
        match on_write {
            OnWrite::Drop => Self::Drop,
            OnWrite::Allow => Self::Allow,
            OnWrite::Pause => Self::Pause,
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ProtectPage {
    pub address: u64,
    pub map: u32,
    #[serde(default)]
    pub on_write: OnWrite,
}

/// The value of `ringlet vm --api-socket`.
pub fn socket(text: &str) -> Result<PathBuf, String> {
    match text.split_once('=') {
        Some(("path" | "fd", _)) => List::parse(text, &["path"])?.require("path", parsed),
        _ if text.is_empty() => Err("give the path of a socket to make".into()),
        _ => Ok(text.into()),
    }
}
