//! The HTTP server, on a Unix socket.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::GracefulShutdown;
use ringlet_devices::net::keep_address_sockets;
use ringlet_devices::roles;
use ringlet_sandbox::{Access, Rule, syscalls};
use ringlet_sys::socket_file::SocketFile;
use ringlet_sys::{threads, warn_limited};
use serde_json::Value;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::{runtime, task, time};

use super::handlers::{self, Reply};
use super::metrics;
use super::routes::{ROOT, Route};
use super::socket::{FdReceivingStream, ReceivedFds};
use super::vmm::{Vmm, VmmError};
use crate::error::{Context, Error, Result};
use crate::options::json::MAX_LEN;
use crate::vm::PreparedVm;

/// How long requests in flight may take, once the VMM has closed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// What the devices that requests add may open, besides the paths in those requests.
const DEVICE_FILES: [(&str, Access); 7] = [
    ("/dev/ptmx", Access::Write),
    ("/dev/urandom", Access::Read),
    ("/dev/net/tun", Access::Write),
    ("/dev/vhost-net", Access::Write),
    ("/dev/vhost-vsock", Access::Write),
    (ringlet_vfio::CONTAINER, Access::Write),
    (ringlet_vfio::GROUPS, Access::List),
];

/// The API's listening socket. Dropping the server removes the socket's file.
pub struct Server {
    listener: UnixListener,
    runtime: runtime::Runtime,
    path: PathBuf,
    _file: SocketFile,
}

impl Server {
    /// Creates a socket at `path` that only this user can connect to, in place of any stale one.
    /// Clients can connect from now on, and wait until the server [serves](Self::serve).
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::listen(path).map_err(Error::unusable("the API's socket", path))
    }

    fn listen(path: &Path) -> io::Result<Self> {
        let file = SocketFile::bind_private(path)?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = file.listener().try_clone()?;
        let listener = runtime.block_on(async { UnixListener::from_std(listener) })?;
        Ok(Self { listener, runtime, path: path.into(), _file: file })
    }

    /// Like [`PreparedVm::confine_process`], for a process that serves the API, and may have a `vm`
    /// to start with. Requests can then name only the `readable` and the `writable` paths.
    pub fn confine_process(
        &self,
        vm: Option<&PreparedVm>,
        readable: &[&Path],
        writable: &[&Path],
    ) -> Result<()> {
        keep_address_sockets();
        let mut rules = match vm {
            Some(vm) => vm.rules(),
            None => crate::host::rules().into(),
        };
        rules.extend(DEVICE_FILES.map(|(path, access)| Rule::new(path, access)));
        rules.push(Rule::to_remove(&self.path));
        rules.extend(readable.iter().map(|path| Rule::new(path, Access::Read)));
        rules.extend(writable.iter().map(|path| Rule::new(path, Access::Write)));
        roles::confine_process(syscalls::ALL_AND_NETWORK, Some(&rules))
            .context("confine the process")
    }

    /// Like [`confine_process`](Self::confine_process), but only for system calls, so that requests
    /// can name any path. The threads that serve the guest still can't open other paths.
    pub fn confine_system_calls(&self) -> Result<()> {
        keep_address_sockets();
        roles::confine_process(syscalls::ALL_AND_NETWORK, None).context("confine the process")
    }

    /// Serves requests on the calling thread until `vmm` closes. Each request's work runs on a thread
    /// of its own, so a slow request delays no other.
    pub fn serve(self, vmm: Arc<Vmm>) -> Result<()> {
        let watched = vmm.clone();
        let closed = spawn_blocking("api-wait", move || drop(watched.wait_until_closed()))?;
        self.runtime.block_on(async {
            let connections = GracefulShutdown::new();
            tokio::select! {
                _ = closed => {}
                never = accept(&self.listener, vmm, &connections) => match never {},
            };
            let _ = time::timeout(SHUTDOWN_TIMEOUT, connections.shutdown()).await;
        });
        Ok(())
    }
}

/// Runs `task` on a new thread. tokio's blocking pool would panic, or wait forever, at the host's
/// limit on threads.
fn spawn_blocking<T: Send + 'static>(
    name: &str,
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>> {
    let (sender, result) = oneshot::channel();
    threads::spawn(name, move || drop(sender.send(task()))).context("start a thread")?;
    Ok(result)
}

async fn accept(
    listener: &UnixListener,
    vmm: Arc<Vmm>,
    connections: &GracefulShutdown,
) -> Infallible {
    let mut http = http1::Builder::new();
    // `ch-remote` matches header names case-sensitively.
    http.title_case_headers(true).half_close(true);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let vmm = vmm.clone();
                let fds = ReceivedFds::default();
                let stream = TokioIo::new(FdReceivingStream { stream, fds: fds.clone() });
                let service = service_fn(move |request| respond(vmm.clone(), request, fds.clone()));
                task::spawn(connections.watch(http.serve_connection(stream, service)));
            }
            Err(error) => {
                warn_limited!("can't accept a client of the API: {error}");
                time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// A failed request's status, and the chain of causes that makes up the response's body.
struct HttpError {
    status: StatusCode,
    causes: Vec<String>,
}

impl HttpError {
    fn new(status: StatusCode, cause: impl Into<String>) -> Self {
        Self { status, causes: vec![cause.into()] }
    }
}

impl From<VmmError> for HttpError {
    fn from(error: VmmError) -> Self {
        let status = match &error {
            VmmError::NoVm | VmmError::Vm(Error::NoDevice { .. }) => StatusCode::NOT_FOUND,
            VmmError::Vm(Error::Config(_) | Error::Paused | Error::Migrating) => {
                StatusCode::BAD_REQUEST
            }
            VmmError::Vm(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _wrong_state => StatusCode::BAD_REQUEST,
        };
        let first: &dyn std::error::Error = &error;
        let causes = std::iter::successors(Some(first), |cause| cause.source());
        Self { status, causes: causes.map(ToString::to_string).collect() }
    }
}

fn find_route(method: &Method, path: &str) -> Result<Route, HttpError> {
    let name = path.strip_prefix(ROOT);
    let Some(&route) = Route::ALL.iter().find(|route| name == Some(route.name())) else {
        let verb = name.and_then(|name| name.strip_prefix("vm."));
        if let Some(reason) = verb.and_then(crate::options::missing_feature) {
            let cause = format!("there is no route {path}, since {reason}");
            return Err(HttpError::new(StatusCode::NOT_FOUND, cause));
        }
        let names: Vec<_> = Route::ALL.iter().map(|route| route.name()).collect();
        let cause =
            format!("there is no route {path}; those under {ROOT} are {}", names.join(", "));
        return Err(HttpError::new(StatusCode::NOT_FOUND, cause));
    };
    if route.method() != method {
        let cause = format!("{} takes {}, not {method}", route.name(), route.method());
        return Err(HttpError::new(StatusCode::BAD_REQUEST, cause));
    }
    Ok(route)
}

async fn dispatch(
    vmm: Arc<Vmm>,
    request: Request<Incoming>,
    fds: &ReceivedFds,
) -> Result<Reply, HttpError> {
    let route = find_route(request.method(), request.uri().path());
    if request.body().size_hint().lower() > MAX_LEN as u64 {
        return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "a body has at most 1 MiB"));
    }
    let body = Limited::new(request.into_body(), MAX_LEN).collect().await.map_err(|error| {
        HttpError::new(
            StatusCode::BAD_REQUEST,
            format!("can't read a body of up to 1 MiB: {error}"),
        )
    })?;
    // Only now, since a client that is still sending would get EPIPE instead of the answer.
    let route = route?;
    let fds = std::mem::take(&mut *fds.lock());
    let task = move || handlers::handle(&vmm, route, &body.to_bytes(), fds);
    match spawn_blocking("api-request", task).map_err(VmmError::Vm)?.await {
        Ok(result) => Ok(result?),
        Err(_) => {
            Err(HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request's thread has ended"))
        }
    }
}

async fn respond(
    vmm: Arc<Vmm>,
    request: Request<Incoming>,
    fds: ReceivedFds,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path().to_owned();
    let json = |value: Value| Some(("application/json", value.to_string()));
    let (status, body) = match dispatch(vmm, request, &fds).await {
        Ok(Reply::NoContent) => (StatusCode::NO_CONTENT, None),
        Ok(Reply::Json(value)) => (StatusCode::OK, json(value)),
        Ok(Reply::Metrics(text)) => (StatusCode::OK, Some((metrics::CONTENT_TYPE, text))),
        Err(error) => (error.status, json(error.causes.into())),
    };
    // The fds of a refused request must not reach the next request.
    fds.lock().clear();
    tracing::debug!(path, status = status.as_u16(), "answered a request");
    let mut response = Response::default();
    *response.status_mut() = status;
    // `ch-remote` parses the whole rest of the status line as the status code.
    response.extensions_mut().insert(ReasonPhrase::from_static(b""));
    if let Some((content_type, body)) = body {
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        *response.body_mut() = body.into();
    }
    Ok(response)
}
