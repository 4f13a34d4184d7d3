//! What each request does to the VM.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use ringlet::{OnWrite, PageProtection, PreparedVm, ProtectedWrite};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{ProtectPage, ROOT, Resize, Restore, Route, Snapshot, Url};
use crate::slot::{Running, Slot};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A status, and the chain of causes.
pub struct Refusal(pub StatusCode, pub Vec<String>);

impl Refusal {
    pub fn new(status: StatusCode, reason: String) -> Self {
        Self(status, vec![reason])
    }
}

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match error.downcast_ref() {
            Some(ringlet::Error::Config(_)) => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.chain().map(ToString::to_string).collect())
    }
}

pub fn find(method: &Method, path: &str) -> Result<Route, Refusal> {
    let Some(route) = Route::ALL.into_iter().find(|it| path.strip_prefix(ROOT) == Some(it.name()))
    else {
        let names = Route::ALL.map(Route::name).join(", ");
        let reason = format!("there is no route {path}; those under {ROOT} are {names}");
        return Err(Refusal::new(StatusCode::NOT_FOUND, reason));
    };
    if route.method() != method {
        let reason = format!("{} takes {}, not {method}", route.name(), route.method());
        return Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
    }
    Ok(route)
}

/// Prepares the VM of a snapshot.
type Prepare = Box<dyn Fn(&Path) -> anyhow::Result<PreparedVm> + Send + Sync>;

pub struct Api {
    slot: Arc<Slot>,
    /// Only in a process that started without a VM.
    prepare: Option<Prepare>,
}

impl Api {
    pub fn new(slot: Arc<Slot>, prepare: Option<Prepare>) -> Self {
        Self { slot, prepare }
    }

    /// Returns the reply's body, if it has one. This may block.
    pub fn perform(&self, route: Route, body: &[u8]) -> Result<Option<Value>, Refusal> {
        let no_vm =
            || Refusal::new(StatusCode::NOT_FOUND, "there is no VM yet; restore one".into());
        let running = || self.slot.get().ok_or_else(no_vm);
        match route {
            Route::Ping => return Ok(Some(ping())),
            Route::Info => return Ok(Some(running()?.info())),
            Route::Counters => return Ok(Some(json!(running()?.vm.counters()?))),
            Route::ProtectedPages => {
                return Ok(Some(running()?.vm.protected_pages().into_iter().map(page).collect()));
            }
            Route::TakeWrites => {
                let writes = running()?.vm.take_protected_writes(Duration::ZERO)?;
                return Ok(Some(writes.into_iter().map(write).collect()));
            }
            Route::ProtectPage => {
                let ProtectPage { address, map, on_write } =
                    parse(body, r#"{"address": 4096, "map": 1}"#)?;
                running()?.vm.protect_page(address, map, on_write.into())?;
            }
            Route::ShutdownVmm => self.slot.stop(),
            Route::Pause => running()?.vm.pause()?,
            Route::Resume => running()?.vm.resume()?,
            Route::Snapshot => match parse(body, r#"{"destination_url": "file:///DIR"}"#)? {
                Snapshot { destination_url: Url(to), parent_url: None } => {
                    running()?.vm.snapshot(to)?
                }
                Snapshot { destination_url: Url(to), parent_url: Some(Url(parent)) } => {
                    running()?.vm.snapshot_diff(to, parent)?;
                }
            },
            Route::Restore => self.restore(&parse(body, r#"{"source_url": "file:///DIR"}"#)?)?,
            Route::Resize => running()?.resize(parse(body, r#"{"desired_balloon": 1048576}"#)?)?,
            Route::PowerButton => running()?.vm.press_power_button(),
        }
        Ok(None)
    }

    fn restore(&self, wish: &Restore) -> Result<(), Refusal> {
        let refuse = |reason| Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
        if let Some(field) = wish.unsupported() {
            return refuse(format!(
                "`{field}` is not supported; the fields are source_url and resume"
            ));
        }
        let Some(prepare) = self.prepare.as_ref().filter(|_| self.slot.get().is_none()) else {
            return refuse(
                "this process has its VM already; start one with only --api-socket".into(),
            );
        };
        Ok(self.slot.fill(|| prepare(&wish.source_url.0), !wish.resume)?)
    }
}

impl Running {
    fn info(&self) -> Value {
        let state = match self.vm.try_wait() {
            Ok(None) if self.vm.is_paused() => "Paused",
            Ok(None) => "Running",
            _ => "Shutdown",
        };
        let (config, given_up) = (self.config.lock(), self.vm.balloon_size().unwrap_or(0));
        let kept = config["memory"]["size"].as_u64().map(|size| size.saturating_sub(given_up));
        json!({ "config": *config, "state": state, "memory_actual_size": kept })
    }

    fn resize(&self, wish: Resize) -> Result<(), Refusal> {
        let refuse = |reason| Refusal::new(StatusCode::BAD_REQUEST, reason);
        let mut config = self.config.lock();
        if wish.desired_vcpus.is_some_and(|it| config["cpus"]["boot_vcpus"] != it) {
            return Err(refuse(
                "the number of vCPUs is fixed; start another VM with --cpus".into(),
            ));
        }
        if wish.desired_ram.is_some_and(|it| config["memory"]["size"] != it) {
            return Err(refuse("the size of memory is fixed; resize the balloon instead".into()));
        }
        if let Some(size) = wish.desired_balloon {
            self.vm.resize_balloon(size)?;
            config["balloon"]["size"] = size.into();
        }
        Ok(())
    }
}

fn ping() -> Value {
    let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
    let build = format!("ringlet {version}");
    json!({ "version": version, "build_version": build, "pid": pid, "features": ["kvm"] })
}

fn parse<T: DeserializeOwned>(body: &[u8], example: &str) -> Result<T, Refusal> {
    serde_json::from_slice(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)).map_err(|error| {
        Refusal::new(StatusCode::BAD_REQUEST, format!("the body is not like {example}: {error}"))
    })
}

fn name(on_write: OnWrite) -> String {
    format!("{on_write:?}").to_lowercase()
}

fn page((address, PageProtection { map, on_write, .. }): (u64, PageProtection)) -> Value {
    json!({ "address": address, "map": map, "on_write": name(on_write) })
}

fn write(ProtectedWrite { number, vcpu, address, data, on_write, .. }: ProtectedWrite) -> Value {
    json!({
        "number": number, "vcpu": vcpu, "address": address, "length": data.len(), "data": data,
        "on_write": name(on_write),
    })
}
