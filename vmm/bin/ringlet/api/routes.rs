//! What each request does to the VM.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use ringlet::{OnWrite, PageProtection, Plugged, ProtectedWrite, Vm};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    ProtectPage, ROOT, ROUTES, RemoveDevice, Resize, Restore, Route, Snapshot, Url, metrics,
};
use crate::json;
use crate::slot::{Slot, WrongState};

pub enum Reply {
    Nothing,
    Json(Value),
    Metrics(String),
}

/// A status, and the chain of causes.
pub struct Refusal(pub StatusCode, pub Vec<String>);

impl Refusal {
    pub fn new(status: StatusCode, reason: String) -> Self {
        Self(status, vec![reason])
    }

    fn bad(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason.into())
    }
}

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(WrongState::Empty), _) | (_, Some(ringlet::Error::NoDevice { .. })) => {
                StatusCode::NOT_FOUND
            }
            (Some(_), _) | (_, Some(ringlet::Error::Config(_) | ringlet::Error::Paused)) => {
                StatusCode::BAD_REQUEST
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.chain().map(ToString::to_string).collect())
    }
}

pub fn find(method: &Method, path: &str) -> Result<Route, Refusal> {
    let Some((route, _)) = ROUTES.into_iter().find(|it| path.strip_prefix(ROOT) == Some(it.1))
    else {
        let names = ROUTES.map(|it| it.1).join(", ");
        let reason = format!("there is no route {path}; those under {ROOT} are {names}");
        return Err(Refusal::new(StatusCode::NOT_FOUND, reason));
    };
    if route.method() != method {
        let reason = format!("{} takes {}, not {method}", route.name(), route.method());
        return Err(Refusal::bad(reason));
    }
    Ok(route)
}

pub struct Api(pub Arc<Slot>);

impl Api {
    /// This may block.
    pub fn perform(
        &self,
        route: Route,
        body: &[u8],
        passed: Vec<OwnedFd>,
    ) -> Result<Reply, Refusal> {
        let (slot, answer) = (&self.0, |value| Ok(Reply::Json(value)));
        match route {
            Route::Ping => return answer(ping()),
            Route::Info => return answer(self.info()?),
            Route::Counters => return answer(json!(slot.running()?.vm.counters()?)),
            Route::Metrics => {
                return Ok(Reply::Metrics(metrics::format(&slot.running()?.vm.counters()?)));
            }
            Route::ProtectedPages => {
                return answer(
                    slot.running()?.vm.protected_pages().into_iter().map(page).collect(),
                );
            }
            Route::TakeWrites => {
                let writes = slot.running()?.vm.take_protected_writes(Duration::ZERO)?;
                return answer(writes.into_iter().map(write).collect());
            }
            Route::Add(kind) => {
                let device = json::device(kind, body, passed).map_err(Refusal::bad)?;
                if let Some(Plugged { id, bdf, .. }) = slot.add_device(device)? {
                    return answer(json!({ "id": id, "bdf": bdf }));
                }
            }
            Route::RemoveDevice => {
                slot.remove_device(&parse::<RemoveDevice>(body, r#"{"id": "_disk0"}"#)?.id)?
            }
            Route::ProtectPage => {
                let ProtectPage { address, map, on_write } =
                    parse(body, r#"{"address": 4096, "map": 1}"#)?;
                slot.running()?.vm.protect_page(address, map, on_write.into())?;
            }
            Route::ShutdownVmm => slot.close(),
            Route::Create => slot.create(json::description(body).map_err(Refusal::bad)?)?,
            Route::Boot => slot.boot()?,
            Route::Shutdown => slot.shut_down()?,
            Route::Reboot => slot.running()?.vm.reboot()?,
            Route::Delete => slot.delete()?,
            Route::PowerButton => slot.running()?.vm.press_power_button(),
            Route::Pause => slot.running()?.vm.pause()?,
            Route::Resume => slot.running()?.vm.resume()?,
            Route::Snapshot => match parse(body, r#"{"destination_url": "file:///DIR"}"#)? {
                Snapshot { destination_url: Url(to), parent_url: None } => {
                    slot.running()?.vm.snapshot(to)?
                }
                Snapshot { destination_url: Url(to), parent_url: Some(Url(parent)) } => {
                    slot.running()?.vm.snapshot_diff(to, parent)?;
                }
            },
            Route::Restore => self.restore(&parse(body, r#"{"source_url": "file:///DIR"}"#)?)?,
            Route::Resize => {
                resize(&slot.running()?.vm, parse(body, r#"{"desired_balloon": 1048576}"#)?)?
            }
        }
        Ok(Reply::Nothing)
    }

    fn restore(&self, wish: &Restore) -> Result<(), Refusal> {
        if let Some(field) = wish.unsupported() {
            return Err(Refusal::bad(format!(
                "`{field}` is not supported; the fields are source_url, resume"
            )));
        }
        Ok(self.0.restore(&wish.source_url.0, !wish.resume)?)
    }

    fn info(&self) -> Result<Value, Refusal> {
        let (config, running) = self.0.describe()?;
        let vm = running.as_ref().map(|it| &it.vm);
        let state = match vm.map(|vm| (vm.try_wait(), vm.is_paused())) {
            None => "Created",
            Some((Ok(None), true)) => "Paused",
            Some((Ok(None), false)) => "Running",
            Some(_) => "Shutdown",
        };
        let given_up = vm.and_then(|vm| vm.balloon_size().ok()).unwrap_or(0);
        let kept = config["memory"]["size"].as_u64().map(|size| size.saturating_sub(given_up));
        Ok(json!({ "config": config, "state": state, "memory_actual_size": kept }))
    }
}

fn resize(vm: &Vm, wish: Resize) -> Result<(), Refusal> {
    let config = vm.description().to_json();
    if wish.desired_vcpus.is_some_and(|it| config["cpus"]["boot_vcpus"] != it) {
        return Err(Refusal::bad("the number of vCPUs is fixed; start another VM with --cpus"));
    }
    if wish.desired_ram.is_some_and(|it| config["memory"]["size"] != it) {
        return Err(Refusal::bad("the size of memory is fixed; resize the balloon instead"));
    }
    Ok(wish.desired_balloon.map_or(Ok(()), |size| vm.resize_balloon(size))?)
}

fn ping() -> Value {
    let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
    let build = format!("ringlet {version}");
    json!({ "version": version, "build_version": build, "pid": pid, "features": ["kvm"] })
}

fn parse<T: DeserializeOwned>(body: &[u8], example: &str) -> Result<T, Refusal> {
    json::parse(body)
        .map_err(|error| Refusal::bad(format!("the body is not like {example}: {error}")))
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
