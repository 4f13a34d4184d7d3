//! The REST API, with Cloud Hypervisor's routes and bodies.

mod routes;
mod server;
mod snapshots;

use std::path::PathBuf;

use hyper::Method;
pub use routes::Api;
use serde::{Deserialize, Serialize};
pub use server::Server;
pub use snapshots::{Restore, Snapshot, Url};

use crate::options::{List, parsed};

pub const ROOT: &str = "/api/v1/";

#[derive(Clone, Copy)]
pub enum Route {
    Ping,
    ShutdownVmm,
    Info,
    Counters,
    Pause,
    Resume,
    Snapshot,
    Restore,
    Resize,
    PowerButton,
    ProtectPage,
    ProtectedPages,
    TakeWrites,
}

impl Route {
    const ALL: [Self; 13] = [
        Self::Ping,
        Self::ShutdownVmm,
        Self::Info,
        Self::Counters,
        Self::Pause,
        Self::Resume,
        Self::Snapshot,
        Self::Restore,
        Self::Resize,
        Self::PowerButton,
        Self::ProtectPage,
        Self::ProtectedPages,
        Self::TakeWrites,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ping => "vmm.ping",
            Self::ShutdownVmm => "vmm.shutdown",
            Self::Info => "vm.info",
            Self::Counters => "vm.counters",
            Self::Pause => "vm.pause",
            Self::Resume => "vm.resume",
            Self::Snapshot => "vm.snapshot",
            Self::Restore => "vm.restore",
            Self::Resize => "vm.resize",
            Self::PowerButton => "vm.power-button",
            Self::ProtectPage => "vm.protect-page",
            Self::ProtectedPages => "vm.protected-pages",
            Self::TakeWrites => "vm.take-writes",
        }
    }

    pub fn method(self) -> Method {
        match self {
            Self::Ping | Self::Info | Self::Counters | Self::ProtectedPages => Method::GET,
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
