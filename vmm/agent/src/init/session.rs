//! Runs one command for the host, and relays its standard streams and signals.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{io, thread};

use ringlet_agent::confinement::Confinement;
use ringlet_agent::protocol::{self, Exec, Message, SpawnError, Spawned, Stream, Wiring};
use ringlet_agent::relay::{Relay, Sender};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use crate::error::errno;
use crate::reaper::Reaper;
use crate::{launch, sys};

/// The agent's ends of a command's streams.
#[derive(Default)]
struct AgentEnds {
    streams: Vec<(Stream, OwnedFd)>,
    /// The pty master. It stays open for the whole session, since closing it would send the command SIGHUP.
    terminal: Option<OwnedFd>,
}

/// Returns the agent's ends of the streams, and the result of [`Reaper::spawn`].
fn spawn(
    exec: &Exec,
    confinement: Option<&Confinement>,
    reaper: &Reaper,
) -> Result<(AgentEnds, (i32, mpsc::Receiver<i32>)), SpawnError> {
    let mut command = match confinement {
        Some(_) => launch::launcher(),
        None => launch::plain_command(exec),
    };
    let ends = connect_stdio(exec, &mut command).map_err(errno).map_err(SpawnError::Resources)?;
    if let Some(confinement) = confinement {
        return Ok((ends, launch::spawn(command, exec, confinement, reaper)?));
    }
    // The errno of a failed spawn doesn't say whether the directory or the program is at fault.
    let directory = fs::metadata(Path::new(&exec.directory).join("."));
    directory.map_err(errno).map_err(SpawnError::Directory)?;
    Ok((ends, reaper.spawn(command).map_err(errno).map_err(SpawnError::Program)?))
}

/// Returns an error only when the connection is unusable, so the caller can't report it to the host.
pub fn serve(
    exec: Exec,
    confinement: Option<&Confinement>,
    connection: File,
    reaper: &Reaper,
) -> io::Result<()> {
    let (ends, (pid, status)) = match spawn(&exec, confinement, reaper) {
        Ok(started) => started,
        Err(error) => return protocol::send(&connection, &Spawned::Err(error)),
    };
    protocol::send(&connection, &Spawned::Ok(()))?;

    let sender = Sender::new(connection.try_clone()?);
    let mut relay = Relay::new(sender.clone());
    for (stream, end) in ends.streams {
        rustix::io::ioctl_fionbio(&end, true)?;
        match stream {
            Stream::Stdin => drop(relay.write_to(stream, end)?),
            Stream::Stdout | Stream::Stderr => drop(relay.read_from(stream, end)?),
        }
    }
    let drain = relay.drain();
    thread::Builder::new().spawn(move || {
        let status = status.recv();
        drain.begin();
        status.map(|status| sender.send(&Message::Exited(status)))
    })?;

    loop {
        match (relay.dispatch(protocol::receive(&connection)?)?, &ends.terminal) {
            (Some(Message::Signal { signal, group }), _) => reaper.signal(pid, signal, group),
            (Some(Message::Resize(rows, columns)), Some(terminal)) => {
                resize(terminal, rows, columns)?
            }
            _ => {}
        }
    }
}

fn resize(terminal: &OwnedFd, ws_row: u16, ws_col: u16) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Returns the pty's master and slave.
fn open_pty(exec: &Exec, (rows, columns): (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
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

fn connect_stdio(exec: &Exec, command: &mut Command) -> io::Result<AgentEnds> {
    let terminal = exec.terminal.map(|size| open_pty(exec, size)).transpose()?;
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
