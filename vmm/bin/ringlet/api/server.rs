//! HTTP on a Unix socket.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::GracefulShutdown;
use ringlet_sys::socket_file::SocketFile;
use ringlet_sys::{threads, warn_limited};
use serde_json::Value;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::{runtime, task, time};

use super::metrics;
use super::routes::{self, Api, Refusal, Reply};
use super::socket::{Descriptors, Socket};
use crate::json::MAX_LEN;

/// How long requests under way may take, once the VM has ended.
const LAST_CALL: Duration = Duration::from_secs(2);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    listener: UnixListener,
    runtime: runtime::Runtime,
    _file: SocketFile,
}

impl Server {
    /// Clients wait from here on, until the server [serves](Self::serve_during).
    pub fn bind(path: &std::path::Path) -> io::Result<Self> {
        let file = SocketFile::bind_private(path)?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let copy = file.listener().try_clone()?;
        let listener = runtime.block_on(async { UnixListener::from_std(copy) })?;
        Ok(Self { listener, runtime, _file: file })
    }

    /// Serves until `task` returns.
    pub fn serve_during(self, api: Api, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let done = on_a_thread("api-wait", task)?;
        self.runtime.block_on(async {
            let connections = GracefulShutdown::new();
            tokio::select! {
                _ = done => {}
                never = accept(&self.listener, api.into(), &connections) => match never {},
            };
            let _ = time::timeout(LAST_CALL, connections.shutdown()).await;
        });
        Ok(())
    }
}

/// tokio's blocking pool would panic, or wait for ever, at the host's limit on threads.
fn on_a_thread<T: Send + 'static>(
    name: &str,
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>> {
    let (sender, outcome) = oneshot::channel();
    threads::spawn(name, move || drop(sender.send(task()))).context("can't start a thread")?;
    Ok(outcome)
}

async fn accept(listener: &UnixListener, api: Arc<Api>, all: &GracefulShutdown) -> Infallible {
    let mut http = http1::Builder::new();
    // `ch-remote` knows headers only by their usual spelling.
    http.title_case_headers(true).half_close(true);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (api, passed) = (api.clone(), Descriptors::default());
                let socket = TokioIo::new(Socket(stream, passed.clone()));
                let service =
                    service_fn(move |request| respond(api.clone(), request, passed.clone()));
                task::spawn(all.watch(http.serve_connection(socket, service)));
            }
            Err(error) => {
                warn_limited!("can't accept a client of the API: {error}");
                time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

async fn answer(
    api: Arc<Api>,
    request: Request<Incoming>,
    passed: Descriptors,
) -> Result<Reply, Refusal> {
    let route = routes::find(request.method(), request.uri().path())?;
    if request.body().size_hint().lower() > MAX_LEN as u64 {
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "a body has at most 1 MiB".into()));
    }
    let body = Limited::new(request.into_body(), MAX_LEN).collect().await.map_err(|error| {
        Refusal::new(StatusCode::BAD_REQUEST, format!("can't read a body of up to 1 MiB: {error}"))
    })?;
    let passed = std::mem::take(&mut *passed.lock());
    let outcome = on_a_thread("api-request", move || api.perform(route, &body.to_bytes(), passed))?;
    outcome.await.context("the request's thread has ended")?
}

async fn respond(
    api: Arc<Api>,
    request: Request<Incoming>,
    passed: Descriptors,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path().to_owned();
    let json = |value: Value| Some(("application/json", value.to_string()));
    let (status, body) = match answer(api, request, passed.clone()).await {
        Ok(Reply::Nothing) => (StatusCode::NO_CONTENT, None),
        Ok(Reply::Json(value)) => (StatusCode::OK, json(value)),
        Ok(Reply::Metrics(text)) => (StatusCode::OK, Some((metrics::CONTENT_TYPE, text))),
        Err(Refusal(status, causes)) => (status, json(causes.into())),
    };
    // Those of a refused request must not go to the next.
    passed.lock().clear();
    tracing::debug!(path, status = status.as_u16(), "answered a request");
    let mut response = Response::default();
    *response.status_mut() = status;
    // `ch-remote` takes the whole rest of the status line for the number.
    response.extensions_mut().insert(ReasonPhrase::from_static(b""));
    if let Some((kind, body)) = body {
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        *response.body_mut() = body.into();
    }
    Ok(response)
}
