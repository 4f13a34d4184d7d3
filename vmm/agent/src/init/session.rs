//! Runs one command for the host.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{io, thread};

use ringlet_agent::confinement::Confinement;
use ringlet_agent::protocol::{self, Exec, Message, SpawnError, Spawned, Stream, Wiring};
use ringlet_agent::relay::{Relay, Sender};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use crate::reaper::Reaper;
use crate::{launch, sys};

/// The agent's ends of a command's streams.
#[derive(Default)]
struct Ends {
    streams: Vec<(Stream, OwnedFd)>,
    /// Held until the session ends, since closing it would hang up on the command.
    terminal: Option<OwnedFd>,
}

pub fn errno(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

pub fn command(exec: &Exec) -> Command {
    let mut command = Command::new(&exec.program);
    command.args(&exec.arguments).current_dir(&exec.directory);
    command.env_clear().envs(exec.environment.iter().cloned());
    command
}

/// An error means that the host has gone, so there is nobody to tell.
pub fn serve(
    exec: Exec,
    confinement: Option<&Confinement>,
    connection: File,
    reaper: &Reaper,
) -> io::Result<()> {
    let mut command = confinement.map_or_else(|| command(&exec), |_| launch::command());
    let started = (|| {
        let ends = wire(&exec, &mut command).map_err(errno).map_err(SpawnError::Resources)?;
        if let Some(confinement) = confinement {
            return Ok((ends, launch::spawn(command, &exec, confinement, reaper)?));
        }
        let directory = fs::metadata(Path::new(&exec.directory).join("."));
        directory.map_err(errno).map_err(SpawnError::Directory)?;
        Ok((ends, reaper.spawn(command).map_err(errno).map_err(SpawnError::Program)?))
    })();
    let (ends, (pid, status)) = match started {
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

/// Returns the agent's end and the command's.
fn open_terminal(exec: &Exec, (rows, columns): (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    resize(&ours, rows, columns)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.input_modes |= termios::InputModes::IUTF8;
    // Without its input, the host's terminal stays in its usual mode and adds carriage returns itself.
    if exec.wiring[Stream::Stdin as usize] != Wiring::Terminal {
        modes.output_modes -= OutputModes::OPOST;
    }
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    Ok((ours, theirs))
}

fn wire(exec: &Exec, command: &mut Command) -> io::Result<Ends> {
    let terminal = exec.terminal.map(|size| open_terminal(exec, size)).transpose()?;
    let mut ends = Ends::default();
    let mut theirs: [Option<OwnedFd>; 3] = Default::default();
    for stream in [Stream::Stdin, Stream::Stdout, Stream::Stderr] {
        let (our_end, their_end) = match (exec.wiring[stream as usize], &terminal) {
            (Wiring::Pipe, _) => {
                let (reader, writer) = io::pipe()?;
                let (reader, writer) = (reader.into(), writer.into());
                if stream == Stream::Stdin { (writer, reader) } else { (reader, writer) }
            }
            (Wiring::Terminal, Some((ours, theirs))) => (ours.try_clone()?, theirs.try_clone()?),
            (Wiring::Stdout, _) => {
                let stdout = theirs[Stream::Stdout as usize].as_ref();
                theirs[stream as usize] = stdout.map(OwnedFd::try_clone).transpose()?;
                continue;
            }
            (Wiring::Null | Wiring::Terminal, _) => continue,
        };
        ends.streams.push((stream, our_end));
        theirs[stream as usize] = Some(their_end);
    }
    let [stdin, stdout, stderr] = theirs.map(|end| end.map_or_else(Stdio::null, Stdio::from));
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let their_terminal;
    (ends.terminal, their_terminal) = terminal.unzip();
    sys::start_session(command, their_terminal);
    Ok(ends)
}
