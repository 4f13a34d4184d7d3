//! What each route does to the VMM.

use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::bodies::{
    Ping, Plugged, ProtectedPage, ProtectedWrite, RemoveDevice, Resize, ResizeDisk, Restore,
    Snapshot,
};
use super::metrics;
use super::migration::MigrationProgress;
use super::routes::Route;
use super::vmm::{Vmm, VmmError};
use crate::config::{Device, Disk, Network, Passthrough, Pmem, Share, Vsock};
use crate::error::{Error, Result};
use crate::options::json;
use crate::vm::{Vm, VmBuilder};

pub(super) enum Reply {
    NoContent,
    Json(Value),
    Metrics(String),
}

impl Reply {
    fn json(body: impl Serialize) -> Self {
        Self::Json(serde_json::to_value(body).expect("a body is plain data"))
    }
}

/// Serves one request, which may block. `fds` came with the request by `SCM_RIGHTS`.
pub(super) fn handle(
    vmm: &Vmm,
    route: Route,
    body: &[u8],
    fds: Vec<OwnedFd>,
) -> Result<Reply, VmmError> {
    let [before, after] = events_around(route);
    before.inspect(|event| vmm.report("vm", event));
    let reply = serve(vmm, route, body, fds)?;
    after.inspect(|event| vmm.report("vm", event));
    Ok(reply)
}

/// What the event monitor gets before a request, and after its success. The VM reports the rest itself.
fn events_around(route: Route) -> [Option<&'static str>; 2] {
    match route {
        Route::Pause => [Some("pausing"), None],
        Route::Resume => [Some("resuming"), None],
        Route::Reboot => [Some("rebooting"), None],
        Route::Resize => [Some("resizing"), None],
        Route::Snapshot => [Some("snapshotting"), Some("snapshotted")],
        Route::SendMigration => [Some("migration-started"), None],
        Route::ReceiveMigration => {
            [Some("migration-receive-started"), Some("migration-receive-finished")]
        }
        Route::Delete => [None, Some("deleted")],
        _ => [None, None],
    }
}

fn serve(vmm: &Vmm, route: Route, body: &[u8], fds: Vec<OwnedFd>) -> Result<Reply, VmmError> {
    match route {
        Route::Ping => return Ok(Reply::json(ping())),
        Route::Info => return Ok(Reply::json(vmm.info()?)),
        Route::Counters => return Ok(Reply::json(vmm.running()?.vm.counters()?)),
        Route::Metrics => {
            return Ok(Reply::Metrics(metrics::format(&vmm.running()?.vm.counters()?)));
        }
        Route::ProtectedPages => return Ok(Reply::json(protected_pages(&vmm.running()?.vm))),
        Route::TakeWrites => return Ok(Reply::json(take_writes(&vmm.running()?.vm)?)),
        Route::MigrationProgress => {
            let progress = vmm.running()?.vm.migration_progress().ok_or(VmmError::NotMigrating)?;
            return Ok(Reply::json(MigrationProgress::from(progress)));
        }
        Route::AddDisk => return add_device::<Disk>(vmm, body, fds),
        Route::AddFs => return add_device::<Share>(vmm, body, fds),
        Route::AddPmem => return add_device::<Pmem>(vmm, body, fds),
        Route::AddNet => return add_device::<Network>(vmm, body, fds),
        Route::AddVsock => return add_device::<Vsock>(vmm, body, fds),
        Route::AddDevice => return add_device::<Passthrough>(vmm, body, fds),

        Route::ShutdownVmm => vmm.close(),
        Route::Create => vmm.create(VmBuilder::from_json(json::parse(body)?)?)?,
        Route::Boot => vmm.boot()?,
        Route::Shutdown => vmm.shut_down()?,
        Route::Delete => vmm.delete()?,
        Route::Reboot => vmm.running()?.vm.reboot()?,
        Route::PowerButton => vmm.running()?.vm.press_power_button(),
        Route::Pause => vmm.running()?.vm.pause()?,
        Route::Resume => vmm.running()?.vm.resume()?,
        Route::RemoveDevice => {
            let request: RemoveDevice = parse(body, r#"{"id": "_disk0"}"#)?;
            vmm.remove_device(&request.id)?;
        }
        Route::ProtectPage => {
            let page: ProtectedPage = parse(body, r#"{"address": 4096, "map": 1}"#)?;
            vmm.running()?.vm.protect_page(page.address, page.map, page.on_write.into())?;
        }
        Route::Snapshot => {
            let request: Snapshot = parse(body, r#"{"destination_url": "file:///DIR"}"#)?;
            let vm = &vmm.running()?.vm;
            let directory = request.destination.path();
            match request.parent.as_ref().map(|parent| parent.path()) {
                parent if request.with_disks => vm.snapshot_with_disks(directory, parent)?,
                Some(parent) => vm.snapshot_diff(directory, parent)?,
                None => vm.snapshot(directory)?,
            }
        }
        Route::Restore => {
            let request: Restore = read(body, r#"{"source_url": "file:///DIR"}"#)?;
            vmm.restore(request.source.path(), request.resume != Some(true))?;
        }
        Route::SendMigration => {
            vmm.send_migration(read(body, r#"{"destination_url": "unix:/PATH"}"#)?)?
        }
        Route::ReceiveMigration => {
            vmm.receive_migration(read(body, r#"{"receiver_url": "unix:/PATH"}"#)?)?
        }
        Route::CancelMigration => vmm.cancel_migration()?,
        Route::ResizeDisk => {
            let request: ResizeDisk = parse(body, r#"{"id": "_disk0", "desired_size": 1048576}"#)?;
            vmm.running()?.vm.resize_disk(&request.id, request.size)?;
        }
        Route::Resize => {
            resize(&vmm.running()?.vm, parse(body, r#"{"desired_balloon": 1048576}"#)?)?;
        }
    }
    Ok(Reply::NoContent)
}

fn parse<T: DeserializeOwned>(body: &[u8], example: &str) -> Result<T> {
    serde_json::from_slice(json::strip_byte_order_mark(body))
        .map_err(|error| unlike(example, error))
}

/// Like [`parse`], for a body in which Cloud Hypervisor's clients send fields that Ringlet lacks.
fn read<T: DeserializeOwned>(body: &[u8], example: &str) -> Result<T> {
    json::parse(body).and_then(json::read).map_err(|error| unlike(example, error))
}

fn unlike(example: &str, cause: impl std::fmt::Display) -> Error {
    Error::Config(format!("the body is not like {example}: {cause}"))
}

fn ping() -> Ping {
    Ping {
        version: env!("CARGO_PKG_VERSION"),
        build_version: concat!("ringlet ", env!("CARGO_PKG_VERSION")),
        pid: std::process::id(),
        features: &["kvm"],
    }
}

fn add_device<T: DeserializeOwned + Into<Device>>(
    vmm: &Vmm,
    body: &[u8],
    fds: Vec<OwnedFd>,
) -> Result<Reply, VmmError> {
    let device = json::read_device::<T>(json::parse(body)?, fds)?;
    Ok(match vmm.add_device(device)? {
        Some(plugged) => Reply::json(Plugged { id: plugged.id, bdf: plugged.bdf }),
        None => Reply::NoContent,
    })
}

fn resize(vm: &Vm, request: Resize) -> Result<()> {
    // A size that is refused must not leave the vCPUs changed.
    if let Some(size) = request.ram {
        vm.config().memory.resize(size)?;
    }
    if let Some(count) = request.vcpus {
        vm.resize_cpus(count)?;
    }
    if let Some(size) = request.ram {
        vm.resize_memory(size)?;
    }
    if let Some(size) = request.balloon {
        vm.resize_balloon(size)?;
    }
    Ok(())
}

fn protected_pages(vm: &Vm) -> Vec<ProtectedPage> {
    let mut pages = Vec::new();
    for (address, page) in vm.protected_pages() {
        pages.push(ProtectedPage { address, map: page.map, on_write: page.on_write.into() });
    }
    pages
}

fn take_writes(vm: &Vm) -> Result<Vec<ProtectedWrite>> {
    let mut writes = Vec::new();
    for write in vm.take_protected_writes(Duration::ZERO)? {
        writes.push(ProtectedWrite {
            number: write.number,
            vcpu: write.vcpu,
            address: write.address,
            length: write.data.len(),
            data: write.data,
            on_write: write.on_write.into(),
        });
    }
    Ok(writes)
}
