//! Carries a command's streams over one connection. Both ends run the same code.
//!
//! Each stream has a thread at either end and a window of its own. So whoever reads the connection
//! never waits for a file, and a stalled stream holds up neither another stream nor a signal.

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

/// The most bytes of a stream that are on their way at once.
const WINDOW: usize = 256 << 10;
const CHUNK: usize = 64 << 10;
/// The most that a pipe holds. Whatever comes after that was written after the drain began.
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

/// What others may tell a stream's thread.
struct Flow {
    in_flight: AtomicUsize,
    draining: AtomicBool,
    cancelled: AtomicBool,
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

/// Lets another thread say that a command has ended.
pub struct Drain(Vec<Arc<Flow>>);

impl Drain {
    /// Ends each outgoing stream after what its file holds now, though others may keep it open.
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

/// One end of a command's streams. Dropping it cancels those that have not ended.
pub struct Relay {
    sender: Sender,
    spawn: Spawn,
    outgoing: [Option<Arc<Flow>>; 3],
    incoming: [Option<Incoming>; 3],
    /// Incoming streams that have ended, and whose files may still be taking the rest.
    ended: Vec<Arc<Flow>>,
}

impl Relay {
    /// A relay with no streams yet.
    pub fn new(sender: Sender) -> Self {
        Self::with_spawn(sender, |name, task| thread::Builder::new().name(name.into()).spawn(task))
    }

    /// The same, with threads that `spawn` starts.
    pub fn with_spawn(sender: Sender, spawn: Spawn) -> Self {
        let (outgoing, incoming) = Default::default();
        Self { sender, spawn, outgoing, incoming, ended: Vec::new() }
    }

    /// Sends what `file` yields as `stream`.
    pub fn read_from(
        &mut self,
        stream: Stream,
        file: OwnedFd,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let (flow, sender) = (Flow::new()?, self.sender.clone());
        self.outgoing[stream as usize] = Some(flow.clone());
        let task = move || {
            // A file that fails has ended too, as a terminal does when its last user leaves.
            let _ = pump_out(stream, file, &flow, &sender);
            sender.send(&Message::End(stream))
        };
        (self.spawn)("relay-read", Box::new(task))
    }

    /// Writes `stream` to `file`. The thread ends when all of it is written, and tells why if it
    /// couldn't be. Only a non-blocking file can be cancelled in the middle of a write.
    pub fn write_to(
        &mut self,
        stream: Stream,
        file: OwnedFd,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let (flow, sender) = (Flow::new()?, self.sender.clone());
        let (queue, chunks) = mpsc::channel();
        self.incoming[stream as usize] = Some(Incoming { flow: flow.clone(), queue });
        let task = move || {
            for chunk in chunks {
                write_all(&file, &chunk, &flow)
                    .inspect_err(|_| drop(sender.send(&Message::Abandoned(stream))))?;
                flow.in_flight.fetch_sub(chunk.len(), SeqCst);
                // What has arrived is written out even if the connection has gone.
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

    /// Ends the relay, but lets the files take what has arrived for them.
    pub fn finish(mut self) {
        (self.incoming, self.ended) = Default::default();
    }

    /// Acts on a message about a stream, or hands back any other. Fails if the peer overruns a
    /// window, which bounds the memory that it can make us hold.
    pub fn dispatch(&mut self, message: Message) -> io::Result<Option<Message>> {
        match message {
            Message::Data(stream, chunk) => {
                let fits = |it: &&Incoming| {
                    !chunk.is_empty()
                        && it.flow.in_flight.fetch_add(chunk.len(), SeqCst) + chunk.len() <= WINDOW
                };
                let incoming = self.incoming[stream as usize].as_ref().filter(fits);
                // The thread is gone if the stream was abandoned.
                let _ = incoming.ok_or(io::ErrorKind::InvalidData)?.queue.send(chunk);
            }
            Message::End(stream) => {
                self.ended.extend(self.incoming[stream as usize].take().map(|it| it.flow));
            }
            Message::Delivered(stream, len) => {
                let flow = self.outgoing[stream as usize].as_ref();
                let flow = flow.ok_or(io::ErrorKind::InvalidData)?;
                (flow.in_flight.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(len as usize)))
                    .map_err(|_| io::ErrorKind::InvalidData)?;
                flow.wake();
            }
            Message::Abandoned(stream) => {
                self.outgoing[stream as usize].iter().for_each(|flow| flow.cancel());
            }
            other => return Ok(Some(other)),
        }
        Ok(None)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let incoming = self.incoming.iter().flatten().map(|it| &it.flow);
        let flows = self.outgoing.iter().flatten().chain(incoming).chain(&self.ended);
        flows.for_each(|flow| flow.cancel());
    }
}

fn pump_out(stream: Stream, file: OwnedFd, flow: &Flow, sender: &Sender) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    let mut drained = 0;
    while !flow.cancelled.load(SeqCst) && drained < DRAIN_LIMIT {
        let room = (WINDOW - flow.in_flight.load(SeqCst)).min(CHUNK);
        if room == 0 {
            flow.wait(None, None)?;
            continue;
        }
        let draining = flow.draining.load(SeqCst);
        let at_once = draining.then(Timespec::default);
        if !flow.wait(Some(PollFd::new(&file, PollFlags::IN)), at_once.as_ref())? {
            if draining {
                break;
            }
            continue;
        }
        let len = match read(&file, &mut buffer[..room]) {
            Ok(0) => break,
            Err(Errno::AGAIN | Errno::INTR) => continue,
            result => result?,
        };
        drained += if draining { len } else { 0 };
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
