//! Carries a command's streams over one connection. Both ends run the same code.
//!
//! Each stream has a thread at either end, and its own flow-control window. So the thread that reads
//! the connection never blocks on a file, and a stalled stream delays neither other streams nor signals.

pub mod sockets;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, read, retry_on_intr, write};

use crate::protocol::{self, Message, Stream};

/// The most bytes of a stream that may be sent but not yet acknowledged.
const WINDOW: usize = 256 << 10;
const CHUNK: usize = 64 << 10;
/// A pipe's largest capacity. Any further bytes were written after the drain began.
const DRAIN_LIMIT: usize = 1 << 20;

/// The sending half of a connection, which threads share.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    /// Sends through `writer`.
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    /// Sends one message.
    pub fn send(&self, message: &Message) -> io::Result<()> {
        protocol::send(&mut *self.0.lock(), message)
    }
}

/// The state that a stream's thread shares with other threads.
struct Flow {
    in_flight: AtomicUsize,
    draining: AtomicBool,
    cancelled: AtomicBool,
    /// An eventfd that wakes the stream's thread.
    changed: OwnedFd,
}

impl Flow {
    fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            in_flight: 0.into(),
            draining: false.into(),
            cancelled: false.into(),
            changed: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        }))
    }

    fn wake(&self) {
        let _ = write(&self.changed, &1u64.to_ne_bytes());
    }

    fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.wake();
    }

    /// Waits for a change, or for `file` if given. Returns whether `file` is ready.
    fn wait(&self, file: Option<PollFd>, timeout: Option<&Timespec>) -> io::Result<bool> {
        let mut fds = vec![PollFd::new(&self.changed, PollFlags::IN)];
        fds.extend(file);
        retry_on_intr(|| poll(&mut fds, timeout))?;
        if !fds[0].revents().is_empty() {
            let _ = read(&self.changed, &mut [0; 8]);
        }
        Ok(fds.get(1).is_some_and(|file| !file.revents().is_empty()))
    }
}

/// Lets another thread end the outgoing streams when the command exits.
pub struct Drain(Vec<Arc<Flow>>);

impl Drain {
    /// Ends each outgoing stream once its file is empty, even if another process still has it open.
    pub fn begin(&self) {
        for flow in &self.0 {
            flow.draining.store(true, SeqCst);
            flow.wake();
        }
    }
}

struct Incoming {
    flow: Arc<Flow>,
    queue: mpsc::Sender<Vec<u8>>,
}

/// The work of a stream's thread.
pub type Task = Box<dyn FnOnce() -> io::Result<()> + Send>;
/// Starts a thread with this name.
pub type Spawn = fn(&'static str, Task) -> io::Result<JoinHandle<io::Result<()>>>;

/// One end of a command's streams. Dropping the relay cancels the streams that have not ended.
pub struct Relay {
    sender: Sender,
    spawn: Spawn,
    outgoing: [Option<Arc<Flow>>; 3],
    incoming: [Option<Incoming>; 3],
    /// Incoming streams that have ended, whose threads may still be writing the last chunks.
    ended: Vec<Arc<Flow>>,
}

impl Relay {
    /// A relay with no streams yet.
    pub fn new(sender: Sender) -> Self {
        Self::with_spawn(sender, |name, task| thread::Builder::new().name(name.into()).spawn(task))
    }

    /// Like [`Relay::new`], but starts its threads through `spawn`.
    pub fn with_spawn(sender: Sender, spawn: Spawn) -> Self {
        Self {
            sender,
            spawn,
            outgoing: Default::default(),
            incoming: Default::default(),
            ended: Vec::new(),
        }
    }

    /// Reads `file` on a new thread, and sends its bytes as `stream`.
    pub fn read_from(
        &mut self,
        stream: Stream,
        file: OwnedFd,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let flow = Flow::new()?;
        let sender = self.sender.clone();
        self.outgoing[stream as usize] = Some(flow.clone());
        let task = move || {
            // A read error also ends the stream: a pty master gives EIO once the slave is closed.
            let _ = send_file(stream, file, &flow, &sender);
            sender.send(&Message::End(stream))
        };
        (self.spawn)("relay-read", Box::new(task))
    }

    /// Writes `stream` to `file` on a new thread, which returns at the stream's end or with the first
    /// write error. A write can be cancelled midway only if the file is non-blocking.
    pub fn write_to(
        &mut self,
        stream: Stream,
        file: OwnedFd,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        self.receive(stream, Some(file))
    }

    /// Like [`write_to`](Self::write_to) for `/dev/null`, which a confined process can't open.
    pub fn discard(&mut self, stream: Stream) -> io::Result<JoinHandle<io::Result<()>>> {
        self.receive(stream, None)
    }

    fn receive(
        &mut self,
        stream: Stream,
        file: Option<OwnedFd>,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let flow = Flow::new()?;
        let sender = self.sender.clone();
        let (queue, chunks) = mpsc::channel();
        self.incoming[stream as usize] = Some(Incoming { flow: flow.clone(), queue });
        let task = move || {
            for chunk in chunks {
                file.as_ref()
                    .map_or(Ok(()), |file| write_all(file, &chunk, &flow))
                    .inspect_err(|_| drop(sender.send(&Message::Abandoned(stream))))?;
                flow.in_flight.fetch_sub(chunk.len(), SeqCst);
                // Keep writing the received chunks even if the connection has closed.
                let _ = sender.send(&Message::Delivered(stream, chunk.len() as u32));
            }
            Ok(())
        };
        (self.spawn)("relay-write", Box::new(task))
    }

    /// The handle that ends the outgoing streams.
    pub fn drain(&self) -> Drain {
        Drain(self.outgoing.iter().flatten().cloned().collect())
    }

    /// Whether an incoming stream has yet to end.
    pub fn expects_more(&self) -> bool {
        self.incoming.iter().any(Option::is_some)
    }

    /// Ends the relay, but lets the incoming streams write out the chunks that have arrived.
    pub fn finish(mut self) {
        self.incoming = Default::default();
        self.ended.clear();
    }

    /// Handles a message about a stream, and returns any other message. Fails if the peer overruns a
    /// window, so that the peer can't make this end buffer without limit.
    pub fn dispatch(&mut self, message: Message) -> io::Result<Option<Message>> {
        match message {
            Message::Data(stream, chunk) => {
                let incoming = self.incoming[stream as usize].as_ref();
                let Incoming { flow, queue } = incoming.ok_or(io::ErrorKind::InvalidData)?;
                let len = chunk.len();
                if len == 0 || flow.in_flight.fetch_add(len, SeqCst) + len > WINDOW {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                // This fails if the stream was abandoned, since its thread has exited.
                let _ = queue.send(chunk);
            }
            Message::End(stream) => {
                if let Some(incoming) = self.incoming[stream as usize].take() {
                    self.ended.push(incoming.flow);
                }
            }
            Message::Delivered(stream, len) => {
                let flow = self.outgoing[stream as usize].as_ref();
                let flow = flow.ok_or(io::ErrorKind::InvalidData)?;
                let subtract = |in_flight: usize| in_flight.checked_sub(len as usize);
                flow.in_flight
                    .fetch_update(SeqCst, SeqCst, subtract)
                    .map_err(|_| io::ErrorKind::InvalidData)?;
                flow.wake();
            }
            Message::Abandoned(stream) => {
                if let Some(flow) = &self.outgoing[stream as usize] {
                    flow.cancel();
                }
            }
            other => return Ok(Some(other)),
        }
        Ok(None)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let incoming = self.incoming.iter().flatten().map(|incoming| &incoming.flow);
        for flow in self.outgoing.iter().flatten().chain(incoming).chain(&self.ended) {
            flow.cancel();
        }
    }
}

fn send_file(stream: Stream, file: OwnedFd, flow: &Flow, sender: &Sender) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    let mut drained = 0;
    while !flow.cancelled.load(SeqCst) && drained < DRAIN_LIMIT {
        let room = (WINDOW - flow.in_flight.load(SeqCst)).min(CHUNK);
        if room == 0 {
            flow.wait(None, None)?;
            continue;
        }
        let draining = flow.draining.load(SeqCst);
        let timeout = draining.then(Timespec::default);
        if !flow.wait(Some(PollFd::new(&file, PollFlags::IN)), timeout.as_ref())? {
            if draining {
                break;
            }
            continue;
        }
        // The next bytes may be meant for another relay.
        if flow.cancelled.load(SeqCst) {
            break;
        }
        let len = match read(&file, &mut buffer[..room]) {
            Ok(0) => break,
            Err(Errno::AGAIN | Errno::INTR) => continue,
            result => result?,
        };
        if draining {
            drained += len;
        }
        flow.in_flight.fetch_add(len, SeqCst);
        sender.send(&Message::Data(stream, buffer[..len].to_vec()))?;
    }
    Ok(())
}

fn write_all(file: impl AsFd, mut bytes: &[u8], flow: &Flow) -> io::Result<()> {
    while !bytes.is_empty() {
        match write(&file, bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::AGAIN) if flow.cancelled.load(SeqCst) => {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            Err(Errno::AGAIN) => drop(flow.wait(Some(PollFd::new(&file, PollFlags::OUT)), None)?),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
