//! Carries the connections of a machine's clients to its monitor on an emulated host, through one
//! serial port. Both ends run the same code.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use ringlet_agent::protocol::{receive, send};
use ringlet_sys::threads;
use serde::{Deserialize, Serialize};

const CHUNK: usize = 64 << 10;
/// A connection that falls this many chunks behind holds up the others. A command's streams never do,
/// since they have flow control of their own.
const QUEUE_LEN: usize = 1024;

#[derive(Deserialize, Serialize)]
enum Frame {
    Open(u64),
    Data(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    Close(u64),
}

pub struct Tunnel {
    port: File,
    writer: Mutex<()>,
    /// The way to each connection's local socket.
    queues: Mutex<HashMap<u64, mpsc::SyncSender<Vec<u8>>>>,
}

impl Tunnel {
    pub fn new(port: File) -> Arc<Self> {
        Arc::new(Self { port, writer: Mutex::default(), queues: Mutex::default() })
    }

    fn send(&self, frame: &Frame) -> io::Result<()> {
        let _writer = self.writer.lock();
        send(&self.port, frame)
    }

    /// Gives the other end a connection that leads to `client`.
    pub fn connect(self: &Arc<Self>, id: u64, client: UnixStream) -> io::Result<()> {
        self.send(&Frame::Open(id))?;
        self.join(id, client)
    }

    /// Relays between the connection `id` and a local socket. A monitor never speaks first, so no data can
    /// come too early.
    fn join(self: &Arc<Self>, id: u64, socket: UnixStream) -> io::Result<()> {
        let (queue, chunks) = mpsc::sync_channel::<Vec<u8>>(QUEUE_LEN);
        self.queues.lock().insert(id, queue);
        let mut output = socket.try_clone()?;
        threads::spawn("ringlet-tunnel", move || {
            let _ = chunks.into_iter().try_for_each(|chunk| output.write_all(&chunk));
            let _ = output.shutdown(Shutdown::Write);
        })?;
        let tunnel = self.clone();
        threads::spawn("ringlet-tunnel", move || {
            let mut buffer = vec![0; CHUNK];
            while let Ok(len @ 1..) = (&socket).read(&mut buffer)
                && tunnel.send(&Frame::Data(id, buffer[..len].into())).is_ok()
            {}
            let _ = tunnel.send(&Frame::Close(id));
        })
        .map(drop)
    }

    /// Serves the port until it closes, and calls `accept` with each connection of the other end's.
    pub fn run(self: &Arc<Self>, mut accept: impl FnMut(UnixStream)) -> io::Result<()> {
        let mut input = BufReader::new(&self.port);
        let result = loop {
            match receive(&mut input) {
                Ok(Frame::Open(id)) => {
                    let (ours, theirs) = UnixStream::pair()?;
                    self.join(id, ours)?;
                    accept(theirs);
                }
                Ok(Frame::Data(id, chunk)) => {
                    let queue = self.queues.lock().get(&id).cloned();
                    // This fails if the local socket has closed.
                    let _ = queue.map(|queue| queue.send(chunk));
                }
                Ok(Frame::Close(id)) => drop(self.queues.lock().remove(&id)),
                Err(error) => break Err(error),
            }
        };
        self.queues.lock().clear();
        result
    }
}
