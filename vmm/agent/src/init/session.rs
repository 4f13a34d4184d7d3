//! Runs one command for the host, and relays its standard streams and signals.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::{io, thread};

use parking_lot::Mutex;
use ringlet_agent::confinement::{Additions, Confinement};
use ringlet_agent::protocol::{self, Attached, Exec, Message, SpawnError, Spawned, Stream, Wiring};
use ringlet_agent::relay::{Relay, Sender};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use crate::error::errno;
use crate::reaper::Reaper;
use crate::{launch, sys, terminals};

/// The command whose streams stay open when its connection breaks. The connection that relays them
/// holds the lock.
static KEPT: Mutex<Option<Session>> = Mutex::new(None);

/// The agent's ends of a command's streams.
#[derive(Default)]
struct AgentEnds {
    streams: Vec<(Stream, OwnedFd)>,
    /// The pty master. It stays open for the whole session, since closing it would send the command SIGHUP.
    terminal: Option<OwnedFd>,
}

struct Session {
    pid: i32,
    ends: AgentEnds,
    status: Arc<Status>,
    is_kept: bool,
}

/// A wait status, for any number of threads to wait for.
struct Status {
    from_reaper: Mutex<mpsc::Receiver<i32>>,
    received: OnceLock<Option<i32>>,
}

impl Status {
    fn wait(&self) -> Option<i32> {
        *self.received.get_or_init(|| self.from_reaper.lock().recv().ok())
    }
}

/// Returns the agent's ends of the streams, and the result of [`Reaper::spawn`].
fn spawn(
    exec: &Exec,
    confinement: Option<(&Confinement, Additions)>,
    reaper: &Reaper,
) -> Result<(AgentEnds, (i32, mpsc::Receiver<i32>)), SpawnError> {
    let mut ends = AgentEnds::default();
    let mut connect = |command: &mut Command, container| {
        ends = connect_stdio(exec, command, container)
            .map_err(errno)
            .map_err(SpawnError::Resources)?;
        Ok(())
    };
    if let Some((confinement, additions)) = confinement {
        let started = launch::spawn(exec, confinement, additions, &mut connect, reaper)?;
        return Ok((ends, started));
    }
    let mut command = launch::plain_command(exec);
    connect(&mut command, None)?;
    // The errno of a failed spawn doesn't say whether the directory or the program is at fault.
    let directory = fs::metadata(Path::new(&exec.directory).join("."));
    directory.map_err(errno).map_err(SpawnError::Directory)?;
    Ok((ends, reaper.spawn(command).map_err(errno).map_err(SpawnError::Program)?))
}

/// Returns an error only when the connection is unusable, so the caller can't report it to the host.
pub fn serve(
    exec: Exec,
    confinement: Option<(&Confinement, Additions)>,
    is_kept: bool,
    connection: File,
    reaper: &Reaper,
) -> io::Result<()> {
    let (ends, (pid, status)) = match spawn(&exec, confinement, reaper) {
        Ok(started) => started,
        Err(error) => return protocol::send(&connection, &Spawned::Err(error)),
    };
    let status = Arc::new(Status { from_reaper: Mutex::new(status), received: OnceLock::new() });
    let mut session = Session { pid, ends, status, is_kept };
    let mut kept = is_kept.then(|| KEPT.lock());
    let session = match &mut kept {
        Some(kept) => kept.insert(session),
        None => &mut session,
    };
    protocol::send(&connection, &Spawned::Ok(()))?;
    session.relay(connection, reaper)
}

/// Relays the kept command on a new connection, once its old one has ended.
pub fn attach(connection: File, reaper: &Reaper) -> io::Result<()> {
    let mut kept = KEPT.lock();
    let session = kept.as_mut().ok_or(io::ErrorKind::NotFound)?;
    let streams: Attached = session.ends.streams.iter().map(|(stream, _)| *stream).collect();
    protocol::send(&connection, &streams)?;
    session.relay(connection, reaper)
}

impl Session {
    fn relay(&mut self, connection: File, reaper: &Reaper) -> io::Result<()> {
        let sender = Sender::new(connection.try_clone()?);
        let mut relay = Relay::new(sender.clone());
        for (stream, end) in std::mem::take(&mut self.ends.streams) {
            rustix::io::ioctl_fionbio(&end, true)?;
            if self.is_kept {
                self.ends.streams.push((stream, end.try_clone()?));
            }
            match stream {
                Stream::Stdin => drop(relay.write_to(stream, end)?),
                Stream::Stdout | Stream::Stderr => drop(relay.read_from(stream, end)?),
            }
        }
        let drain = relay.drain();
        let status = self.status.clone();
        thread::Builder::new().spawn(move || {
            let status = status.wait();
            drain.begin();
            status.map(|status| sender.send(&Message::Exited(status)))
        })?;

        loop {
            let message = protocol::receive(&connection)?;
            // The command must notice that the host has closed a stream.
            if let Message::End(closed) | Message::Abandoned(closed) = message {
                self.ends.streams.retain(|(stream, _)| *stream != closed);
            }
            match (relay.dispatch(message)?, &self.ends.terminal) {
                (Some(Message::Signal { signal, group }), _) => {
                    reaper.signal(self.pid, signal, group)
                }
                (Some(Message::Resize(rows, columns)), Some(terminal)) => {
                    resize(terminal, rows, columns)?
                }
                _ => {}
            }
        }
    }
}

fn resize(terminal: &OwnedFd, ws_row: u16, ws_col: u16) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Returns the pty's master and slave.
fn open_pty(
    exec: &Exec,
    container: Option<u64>,
    (rows, columns): (u16, u16),
) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = terminals::open_master(container)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    resize(&master, rows, columns)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= termios::InputModes::IUTF8;
    // If stdin is not the terminal, the host's terminal stays in cooked mode and adds carriage returns itself.
    if exec.wiring[Stream::Stdin as usize] != Wiring::Terminal {
        modes.output_modes -= OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    Ok((master, slave))
}

fn connect_stdio(
    exec: &Exec,
    command: &mut Command,
    container: Option<u64>,
) -> io::Result<AgentEnds> {
    let terminal = exec.terminal.map(|size| open_pty(exec, container, size)).transpose()?;
    let mut ends = AgentEnds::default();
    let mut stdio: [Option<OwnedFd>; 3] = Default::default();
    for stream in [Stream::Stdin, Stream::Stdout, Stream::Stderr] {
        let (agent_end, command_end) = match (exec.wiring[stream as usize], &terminal) {
            (Wiring::Pipe, _) => {
                let (reader, writer) = io::pipe()?;
                let reader = reader.into();
                let writer = writer.into();
                if stream == Stream::Stdin { (writer, reader) } else { (reader, writer) }
            }
            (Wiring::Terminal, Some((master, slave))) => (master.try_clone()?, slave.try_clone()?),
            (Wiring::Stdout, _) => {
                let stdout = stdio[Stream::Stdout as usize].as_ref();
                stdio[stream as usize] = stdout.map(OwnedFd::try_clone).transpose()?;
                continue;
            }
            (Wiring::Null | Wiring::Terminal, _) => continue,
        };
        ends.streams.push((stream, agent_end));
        stdio[stream as usize] = Some(command_end);
    }
    let [stdin, stdout, stderr] = stdio.map(|end| end.map_or_else(Stdio::null, Stdio::from));
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let (master, slave) = terminal.unzip();
    ends.terminal = master;
    sys::start_session(command, slave);
    Ok(ends)
}
