//! A command that has started.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Output};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use ringlet_agent::protocol::{self, Message, SpawnError, Spawned, Stream};
use ringlet_agent::relay::{Relay, Sender};
use ringlet_sys::threads;

use super::{Command, Observer, stdio};
use crate::error::{Context, Error, Result};
use crate::outcome::{Outcome, printable};

/// A command in a guest, like [`std::process::Child`]. Dropping it leaves the command running.
pub struct Child {
    /// The command's standard input, if piped.
    pub stdin: Option<PipeWriter>,
    /// The command's standard output, if piped.
    pub stdout: Option<PipeReader>,
    /// The command's standard error, if piped.
    pub stderr: Option<PipeReader>,
    remote: Remote,
    outcome: Arc<Outcome>,
    /// The threads that write output to the caller's files. `wait` joins them, so that the files are complete.
    writers: Vec<JoinHandle<io::Result<()>>>,
}

/// Signals a command and resizes its terminal, from any thread. Once the command has exited, its
/// methods do nothing.
#[derive(Clone)]
pub struct Remote {
    sender: Sender,
    /// The wait status, or `None` if the connection broke first.
    status: Arc<OnceLock<Option<i32>>>,
}

/// Wakes all waiters when it is dropped, even without a status, as after a broken connection or a panic.
struct StatusSender(Arc<OnceLock<Option<i32>>>);

impl Drop for StatusSender {
    fn drop(&mut self) {
        let _ = self.0.set(None);
    }
}

impl Remote {
    /// Sends a signal to the command.
    pub fn signal(&self, signal: i32) {
        let _ = self.sender.send(&Message::Signal { signal, group: false });
    }

    /// Sends a signal to the command's process group, as a terminal does for Ctrl-C.
    pub fn signal_group(&self, signal: i32) {
        let _ = self.sender.send(&Message::Signal { signal, group: true });
    }

    /// Changes the size of the command's terminal.
    pub fn resize(&self, rows: u16, columns: u16) {
        let _ = self.sender.send(&Message::Resize(rows, columns));
    }

    /// Whether the command has exited, or its guest has ended.
    pub fn has_exited(&self) -> bool {
        self.status.get().is_some()
    }
}

impl Child {
    pub(crate) fn start(
        command: &Command,
        captures: bool,
        connection: UnixStream,
        agent_version: u32,
        outcome: Arc<Outcome>,
    ) -> Result<Self> {
        let streams = stdio::connect(command, captures).context("open the command's streams")?;
        let request = command.to_request(streams.each_ref().map(|stream| stream.wiring));
        if request.since_version() > agent_version {
            return Err(Error::Guest(
                "an init from an older Ringlet's snapshot has no seccomp filters or device rules; \
                 boot a new VM"
                    .into(),
            ));
        }
        let cannot_run = |source| Error::Spawn { program: command.program.clone(), source };
        let spawned: Spawned = (protocol::send(&connection, &request))
            .and_then(|()| protocol::receive(&connection))
            .map_err(|error| match error.kind() {
                io::ErrorKind::ArgumentListTooLong => cannot_run(error),
                _ => outcome.disconnect_error(),
            })?;
        let cause = io::Error::from_raw_os_error;
        spawned.map_err(|error| match error {
            SpawnError::Program(errno) => cannot_run(cause(errno)),
            SpawnError::Directory(errno) => Error::Guest(format!(
                "can't enter {}: {}",
                command.directory.display(),
                cause(errno)
            )),
            SpawnError::Confinement(reason) => Error::Guest(printable(&reason)),
            SpawnError::Resources(errno) => {
                Error::Guest(format!("can't open the command's streams: {}", cause(errno)))
            }
        })?;
        let observer = command.observer.clone();
        Self::relay(streams, observer, connection, outcome).context("relay the command's streams")
    }

    /// Takes over a running command, whose streams are to be like those of `command`.
    pub(crate) fn adopt(
        command: &Command,
        connection: UnixStream,
        outcome: Arc<Outcome>,
    ) -> Result<Self> {
        let streams = stdio::connect(command, false).context("open the command's streams")?;
        let observer = command.observer.clone();
        Self::relay(streams, observer, connection, outcome).context("relay the command's streams")
    }

    fn relay(
        [stdin, stdout, stderr]: [stdio::Connected; 3],
        observer: Option<Observer>,
        connection: UnixStream,
        outcome: Arc<Outcome>,
    ) -> io::Result<Self> {
        let remote =
            Remote { sender: Sender::new(connection.try_clone()?), status: Arc::default() };
        let mut relay = Relay::with_spawn(remote.sender.clone(), threads::spawn);
        if let Some(input) = stdin.relayed {
            relay.read_from(Stream::Stdin, input)?;
        }
        let mut writers = Vec::new();
        let mut add_output = |stream, output: stdio::Connected| -> io::Result<_> {
            if output.is_discarded() {
                writers.push(relay.discard(stream)?);
            }
            let writer = output.relayed.map(|file| relay.write_to(stream, file)).transpose()?;
            writers.extend(writer.filter(|_| output.pipe.is_none()));
            Ok(output.pipe.map(PipeReader::from))
        };
        let stdout = add_output(Stream::Stdout, stdout)?;
        let stderr = add_output(Stream::Stderr, stderr)?;

        let status = StatusSender(remote.status.clone());
        threads::spawn("ringlet-command", move || {
            let _ = listen(&connection, &mut relay, observer, &status.0);
            drop(status);
            let _ = connection.shutdown(Shutdown::Both);
            relay.finish();
        })?;
        Ok(Self {
            stdin: stdin.pipe.map(PipeWriter::from),
            stdout,
            stderr,
            remote,
            outcome,
            writers,
        })
    }

    /// The handle for signals and resizes.
    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Sends SIGKILL.
    pub fn kill(&self) {
        self.remote.signal(libc::SIGKILL);
    }

    /// Closes a piped input, and waits until the command has exited and all output that isn't
    /// piped is written. Fails if output could not be written, unless a pipe was closed.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let status = *self.remote.status.wait();
        let written: Vec<_> =
            self.writers.drain(..).filter_map(|writer| writer.join().ok()).collect();
        let status =
            status.map(ExitStatus::from_raw).ok_or_else(|| self.outcome.disconnect_error())?;
        let mut errors = written.into_iter().filter_map(Result::err);
        match errors.find(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            Some(error) => Err(error).context("write the command's output"),
            None => Ok(status),
        }
    }

    /// The exit status, or `None` if the command still runs. Its last output may still be on its way.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        let exited = |status: &Option<_>| {
            status.map(ExitStatus::from_raw).ok_or_else(|| self.outcome.disconnect_error())
        };
        self.remote.status.get().map(exited).transpose()
    }

    /// Like [`wait`](Self::wait), and collects the piped output.
    pub fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let collect = |pipe: Option<PipeReader>| {
            let mut bytes = Vec::new();
            pipe.map(|mut pipe| pipe.read_to_end(&mut bytes)).transpose().map(|_| bytes)
        };
        let stdout = self.stdout.take();
        let stderr = self.stderr.take();
        let (stdout, stderr) = thread::scope(|scope| {
            let stderr = thread::Builder::new().spawn_scoped(scope, || collect(stderr))?;
            io::Result::Ok((collect(stdout)?, stderr.join().expect("reading doesn't panic")?))
        })
        .context("read the command's output")?;
        Ok(Output { status: self.wait()?, stdout, stderr })
    }
}

/// Handles the agent's messages until the command has exited and its output has arrived.
fn listen(
    connection: &UnixStream,
    relay: &mut Relay,
    observer: Option<Observer>,
    status: &OnceLock<Option<i32>>,
) -> io::Result<()> {
    while status.get().is_none() || relay.expects_more() {
        let message = protocol::receive(connection)?;
        if let (Message::Data(stream, data), Some(Observer(observe))) = (&message, &observer) {
            observe(*stream, data);
        }
        match relay.dispatch(message)? {
            None => {}
            Some(Message::Exited(raw)) => drop(status.set(Some(raw))),
            Some(_) => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
    Ok(())
}
