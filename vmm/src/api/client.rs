//! The HTTP client.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::path::PathBuf;

use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use ringlet_sys::socket_file::await_listener;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::runtime::{self, Runtime};

use super::bodies::absolute_utf8;
use super::routes::{ROOT, Route};
use super::socket::MAX_FDS;
use crate::config::{Connection, Device};
use crate::options::json;

/// Why a [`Client`]'s request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum ClientError {
    /// No response came from the `socket`.
    #[error("no VM answers at {}; start one with --api-socket", socket.display())]
    #[non_exhaustive]
    NoResponse { socket: PathBuf, source: io::Error },

    /// The server refused the request with this HTTP `status`, and this chain of `causes`.
    #[error("{}", causes.join(": "))]
    #[non_exhaustive]
    Refused { status: u16, causes: Vec<String> },

    /// A path in the request can't be made absolute, or isn't UTF-8.
    #[error(transparent)]
    Path(io::Error),
}

/// A blocking client of the API. Don't call it from async code.
pub struct Client {
    socket: PathBuf,
    runtime: Runtime,
}

impl Client {
    /// A client of the server at `socket`. Each request makes a connection of its own.
    pub fn new(socket: impl Into<PathBuf>) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        Ok(Self { socket: socket.into(), runtime })
    }

    /// Makes a request, and returns the body of a successful response, which may be empty. If
    /// nothing listens yet, this waits up to 2 seconds for a server that has just been started.
    pub fn request(&self, route: Route, body: Option<Value>) -> Result<Vec<u8>, ClientError> {
        self.request_with_fds(route, body, &[])
    }

    /// Makes the request that adds `device`. Relative paths start at this process's working
    /// directory, and a tap's file descriptors are passed to the server.
    pub fn add_device(&self, device: impl Into<Device>) -> Result<Vec<u8>, ClientError> {
        let device = device.into();
        let mut fds: &[OwnedFd] = &[];
        let (route, mut body) = match &device {
            Device::Disk(disk) => (Route::AddDisk, json::write(disk)),
            Device::Pmem(pmem) => (Route::AddPmem, json::write(pmem)),
            Device::Share(share) => (Route::AddFs, json::write(share)),
            Device::Vsock(vsock) => (Route::AddVsock, json::write(vsock)),
            Device::Network(network) => {
                if let Connection::TapFds(tap_fds) = network.connection() {
                    fds = tap_fds;
                }
                let mut body = json::write(network);
                if network.is_user() {
                    // The server refuses this by name. It would take no backend at all for a new tap.
                    body["user"] = true.into();
                }
                (Route::AddNet, body)
            }
            // This device's path may be a PCI address, so it stays as it is.
            Device::Passthrough(device) => {
                return self.request(Route::AddDevice, Some(json::write(device)));
            }
        };
        for key in ["path", "file", "socket", "vhost_socket"] {
            if let Some(Value::String(path)) = body.get_mut(key) {
                *path = absolute_utf8(path.as_ref()).map_err(ClientError::Path)?;
            }
        }
        self.request_with_fds(route, Some(body), fds)
    }

    fn request_with_fds(
        &self,
        route: Route,
        body: Option<Value>,
        fds: &[OwnedFd],
    ) -> Result<Vec<u8>, ClientError> {
        let request = Request::builder()
            .method(route.method())
            .uri([ROOT, route.name()].concat())
            .header(HOST, "localhost")
            .body(body.map(|json| json.to_string()).unwrap_or_default())
            .expect("each route has a valid path");
        let (status, body) = (self.runtime.block_on(self.exchange(request, fds)))
            .map_err(|source| ClientError::NoResponse { socket: self.socket.clone(), source })?;
        if !status.is_success() {
            let causes = serde_json::from_slice(&body)
                .unwrap_or_else(|_| vec![format!("the API answered {status}")]);
            return Err(ClientError::Refused { status: status.as_u16(), causes });
        }
        Ok(body)
    }

    async fn exchange(
        &self,
        request: Request<String>,
        fds: &[OwnedFd],
    ) -> io::Result<(StatusCode, Vec<u8>)> {
        // Scripts start a VM in the background, and talk to it on the next line.
        let stream = await_listener(|| net::UnixStream::connect(&self.socket))?;
        if !fds.is_empty() {
            send_fds(&stream, fds)?;
        }
        stream.set_nonblocking(true)?;
        let stream = TokioIo::new(UnixStream::from_std(stream)?);
        let (mut sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        let status = response.status();
        let body = response.collect().await.map_err(io::Error::other)?;
        Ok((status, body.to_bytes().into()))
    }
}

/// `SCM_RIGHTS` needs data to travel with, and HTTP allows an empty line before a request.
fn send_fds(stream: &net::UnixStream, fds: &[OwnedFd]) -> io::Result<()> {
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(io::Error::other("too many file descriptors"));
    }
    sendmsg(stream, &[IoSlice::new(b"\r\n")], &mut control, SendFlags::empty())?;
    Ok(())
}
