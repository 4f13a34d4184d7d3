//! Serves FUSE on a socket, for a guest whose memory the server can't write to.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use ringlet_sys::threads;
use ringlet_virtqueue::HeapChain;

use super::dispatch::{Delay, ServeMode};
use super::protocol::InHeader;
use super::server::Server;

/// More than the longest request or reply, either of which has at most 1 MiB of data.
const MAX_MESSAGE: usize = (1 << 20) + 4096;
/// How often a request that waits for a lock is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut request = vec![0; size_of::<InHeader>()];
    socket.read_exact(&mut request)?;
    let len = u32::from_le_bytes([request[0], request[1], request[2], request[3]]) as usize;
    if !(request.len()..=MAX_MESSAGE).contains(&len) {
        return Err(io::Error::other("a FUSE request has an impossible length"));
    }
    request.resize(len, 0);
    socket.read_exact(&mut request[size_of::<InHeader>()..])?;
    Ok(request)
}

impl Server {
    pub(super) fn serve_stream(&self, socket: &UnixStream) -> io::Result<()> {
        // The guest may not read a reply until its own write has finished, so a separate thread
        // keeps reading.
        let (sender, requests) = mpsc::channel();
        let incoming = socket.try_clone()?;
        let reader = threads::spawn("fuse-reader", move || {
            while let Ok(request) = receive(&incoming) {
                if sender.send(request).is_err() {
                    break;
                }
            }
        })?;
        let result = self.answer_stream(&requests, socket);
        let _ = socket.shutdown(std::net::Shutdown::Both);
        // The thread has reported its own panic.
        let _ = reader.join();
        result
    }

    /// Answers requests one at a time, until the reader thread ends.
    fn answer_stream(
        &self,
        requests: &Receiver<Vec<u8>>,
        mut socket: &UnixStream,
    ) -> io::Result<()> {
        let mut buffers = HeapChain::new(MAX_MESSAGE);
        let mut blocked = Vec::new();
        loop {
            let timeout = if blocked.is_empty() { Duration::MAX } else { RETRY_INTERVAL };
            let new_request = match requests.recv_timeout(timeout) {
                Ok(request) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            for request in new_request.into_iter().chain(std::mem::take(&mut blocked)) {
                let chain = buffers.fill(&request);
                let mut result = self.serve(chain, ServeMode::NonBlocking);
                if result == Err(Delay::Slow) {
                    result = self.serve(chain, ServeMode::Blocking);
                }
                let reply = match result {
                    Ok(reply) => reply,
                    Err(Delay::Unfinished(reply)) => self.finish_slow_part(chain, reply),
                    Err(Delay::Blocked | Delay::Slow | Delay::NoEvents) => {
                        blocked.push(request);
                        continue;
                    }
                };
                socket.write_all(buffers.reply(reply.len))?;
            }
        }
    }
}
