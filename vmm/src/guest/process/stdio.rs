//! The host side of a command's standard streams.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ringlet_agent::protocol::{Stream, Wiring};

use super::Command;

/// What a standard stream of a [`Command`] is connected to on the host.
#[derive(Clone, Debug)]
pub struct Stdio(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Inherit,
    Piped,
    Null,
    Discarded,
    File(Arc<OwnedFd>),
}

impl Stdio {
    /// The same stream of this process.
    pub fn inherit() -> Self {
        Self(Kind::Inherit)
    }

    /// A new pipe, whose other end is in the [`Child`](crate::Child).
    pub fn piped() -> Self {
        Self(Kind::Piped)
    }

    /// The guest's `/dev/null`.
    pub fn null() -> Self {
        Self(Kind::Null)
    }

    /// An output that reaches the host, where only the command's [`Observer`] sees it.
    pub(crate) fn discarded() -> Self {
        Self(Kind::Discarded)
    }
}

/// Sees all of a command's output that reaches the host.
#[derive(Clone)]
pub struct Observer(pub Arc<ObserverFn>);

type ObserverFn = dyn Fn(Stream, &[u8]) + Send + Sync;

impl std::fmt::Debug for Observer {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Observer")
    }
}

impl From<OwnedFd> for Stdio {
    fn from(file: OwnedFd) -> Self {
        Self(Kind::File(file.into()))
    }
}

impl From<File> for Stdio {
    fn from(file: File) -> Self {
        OwnedFd::from(file).into()
    }
}

/// One stream, opened.
pub(super) struct Connected {
    pub(super) wiring: Wiring,
    /// The fd that the relay reads or writes. `None` if the stream is null or discarded, or joins stdout.
    pub(super) relayed: Option<OwnedFd>,
    /// The caller's end of a pipe.
    pub(super) pipe: Option<OwnedFd>,
}

impl Connected {
    fn new(stream: Stream, kind: &Kind) -> io::Result<Self> {
        let (relayed, pipe) = match (kind, stream) {
            (Kind::Null, _) => return Ok(Self { wiring: Wiring::Null, relayed: None, pipe: None }),
            (Kind::Discarded, _) => {
                return Ok(Self { wiring: Wiring::Pipe, relayed: None, pipe: None });
            }
            (Kind::File(file), _) => (file.try_clone()?, None),
            (Kind::Inherit, Stream::Stdin) => (io::stdin().as_fd().try_clone_to_owned()?, None),
            (Kind::Inherit, Stream::Stdout) => (io::stdout().as_fd().try_clone_to_owned()?, None),
            (Kind::Inherit, Stream::Stderr) => (io::stderr().as_fd().try_clone_to_owned()?, None),
            (Kind::Piped, Stream::Stdin) => {
                io::pipe().map(|(reader, writer)| (reader.into(), Some(writer.into())))?
            }
            (Kind::Piped, _) => {
                io::pipe().map(|(reader, writer)| (writer.into(), Some(reader.into())))?
            }
        };
        Ok(Self { wiring: Wiring::Pipe, relayed: Some(relayed), pipe })
    }

    pub(super) fn is_discarded(&self) -> bool {
        self.relayed.is_none() && matches!(self.wiring, Wiring::Pipe | Wiring::Terminal)
    }

    fn suits_a_terminal(&self) -> bool {
        self.pipe.is_some()
            || self.is_discarded()
            || self.relayed.as_ref().is_some_and(IsTerminal::is_terminal)
    }

    /// The device and inode numbers of the file.
    fn identity(&self) -> Option<(u64, u64)> {
        rustix::fs::fstat(self.relayed.as_ref()?).ok().map(|file| (file.st_dev, file.st_ino))
    }
}

/// Opens the streams of `command`. Unset streams are captured if `captures`, and otherwise inherited.
pub(super) fn connect(command: &Command, captures: bool) -> io::Result<[Connected; 3]> {
    let open = |stream: Stream, captured| {
        let unset = if captures { captured } else { Kind::Inherit };
        Connected::new(
            stream,
            command.streams[stream as usize].as_ref().map_or(&unset, |stdio| &stdio.0),
        )
    };
    let mut stdin = open(Stream::Stdin, Kind::Null)?;
    let mut stdout = open(Stream::Stdout, Kind::Piped)?;
    let mut stderr = open(Stream::Stderr, Kind::Piped)?;

    let on_terminal = command.terminal.is_some() && stdout.wiring != Wiring::Null;
    if on_terminal {
        stdout.wiring = Wiring::Terminal;
        if stdin.suits_a_terminal() {
            stdin.wiring = Wiring::Terminal;
        }
    }
    let same_file = stderr.identity().is_some_and(|file| stdout.identity() == Some(file));
    if same_file || on_terminal && stderr.suits_a_terminal() {
        stderr.wiring = Wiring::Stdout;
        stderr.relayed = None;
    }
    Ok([stdin, stdout, stderr])
}
