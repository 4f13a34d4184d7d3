//! Serves FUSE on a socket, for a guest whose memory the server can't write to.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ringlet_sys::threads;
use ringlet_virtqueue::HeapChain;

use super::dispatch::{Delay, Patience};
use super::protocol::InHeader;
use super::server::Server;

/// More than the longest request or reply, which has 1 MiB of data.
const MAX_MESSAGE: usize = (1 << 20) + 4096;
/// How often a request that waits for a lock is tried again.
const RETRY: Duration = Duration::from_millis(10);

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
    pub(super) fn serve_stream(&self, mut socket: &UnixStream) -> io::Result<()> {
        // The guest may take no reply until its own write is through, so reading must never stop.
        let (sender, requests) = mpsc::channel();
        let incoming = socket.try_clone()?;
        let reader = threads::spawn("fuse-reader", move || {
            while receive(&incoming).is_ok_and(|request| sender.send(request).is_ok()) {}
        })?;
        let mut chain = HeapChain::new(MAX_MESSAGE);
        let mut blocked = Vec::new();
        let outcome = loop {
            let timeout = if blocked.is_empty() { Duration::MAX } else { RETRY };
            let arrival = match requests.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => break Ok(()),
                arrival => arrival.ok(),
            };
            let mut due = arrival.into_iter().chain(std::mem::take(&mut blocked));
            let answered = due.try_for_each(|request| {
                let current = chain.fill(&request);
                let mut outcome = self.serve(current, Patience::None);
                if outcome == Err(Delay::Slow) {
                    outcome = self.serve(current, Patience::Ample);
                }
                let reply = match outcome {
                    Ok(reply) => reply,
                    Err(Delay::Unfinished(reply)) => self.finish_slow_part(current, reply),
                    Err(Delay::Blocked | Delay::Slow) => {
                        blocked.push(request);
                        return Ok(());
                    }
                };
                socket.write_all(chain.reply(reply.len))
            });
            if answered.is_err() {
                break answered;
            }
        };
        let _ = socket.shutdown(std::net::Shutdown::Both);
        // A panic has been reported by its thread already.
        let _ = reader.join();
        outcome
    }
}
