//! Makes requests.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use ringlet_sys::socket_file::await_listener;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::runtime::{self, Runtime};

use super::socket::MAX_DESCRIPTORS;
use super::{ROOT, Route};

pub struct Client {
    socket: PathBuf,
    runtime: Runtime,
}

/// Descriptors need bytes to travel with, and HTTP allows an empty line before a request.
fn pass(stream: &UnixStream, descriptors: &[OwnedFd]) -> Result<()> {
    let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    ensure!(control.push(SendAncillaryMessage::ScmRights(&descriptors)), "too many descriptors");
    Ok(sendmsg(stream, &[IoSlice::new(b"\r\n")], &mut control, SendFlags::empty()).map(drop)?)
}

impl Client {
    pub fn new(socket: PathBuf) -> Result<Self> {
        Ok(Self { socket, runtime: runtime::Builder::new_current_thread().enable_io().build()? })
    }

    async fn exchange(
        &self,
        request: Request<String>,
        passed: &[OwnedFd],
    ) -> Result<(StatusCode, Bytes)> {
        // Scripts start a VM in the background, and talk to it on the next line.
        let stream = await_listener(|| net::UnixStream::connect(&self.socket))?;
        stream.set_nonblocking(true)?;
        let stream = UnixStream::from_std(stream)?;
        if !passed.is_empty() {
            pass(&stream, passed)?;
        }
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await?;
        Ok((response.status(), response.collect().await?.to_bytes()))
    }

    /// Returns the body of a success.
    pub fn ask(&self, route: Route, body: Option<Value>, passed: &[OwnedFd]) -> Result<Bytes> {
        let request = Request::builder().method(route.method()).header(HOST, "localhost");
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let request = request.uri([ROOT, route.name()].concat()).body(body)?;
        let (status, body) =
            self.runtime.block_on(self.exchange(request, passed)).with_context(|| {
                format!("no VM answers at {}; start one with --api-socket", self.socket.display())
            })?;
        if !status.is_success() {
            let causes = serde_json::from_slice::<Vec<String>>(&body);
            bail!(causes.map_or(format!("the API answered {status}"), |it| it.join(": ")));
        }
        Ok(body)
    }
}
