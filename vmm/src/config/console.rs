//! The config of the serial port and of the virtio console.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Source;

/// The host's end of the serial port or of the virtio console.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "ConsoleFields"))]
#[serde(into = "ConsoleFields", try_from = "ConsoleFields")]
#[non_exhaustive]
pub enum Console {
    /// Nothing. The virtio console is left out; the serial port still feeds the kernel log.
    #[default]
    Off,
    /// Output is dropped.
    Null,
    /// The process's standard input and output.
    Stdio,
    /// Output replaces the contents of this file.
    File(PathBuf),
    /// A new pseudo-terminal, at [`Vm::serial_pty`](crate::Vm::serial_pty) or
    /// [`Vm::console_pty`](crate::Vm::console_pty). The last 1 MiB of output waits for a reader.
    Pty,
    /// A Unix socket to create, for one client at a time. The last 1 MiB of output waits for a client.
    Socket(PathBuf),
}

// Cloud Hypervisor's form of the enum.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[serde(rename = "Console")]
struct ConsoleFields {
    #[serde(rename = "mode")]
    mode: Mode,
    /// The output file, for the mode File. With the mode Pty, vm.info has the terminal's path here.
    #[serde(rename = "file", skip_serializing_if = "Option::is_none")]
    file: Option<Source>,
    /// The socket to create, for the mode Socket.
    #[serde(rename = "socket", skip_serializing_if = "Option::is_none")]
    socket: Option<Source>,
}

#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
enum Mode {
    #[serde(rename = "Off")]
    Off,
    #[serde(rename = "Null")]
    Null,
    #[serde(rename = "Tty")]
    Tty,
    #[serde(rename = "File")]
    File,
    #[serde(rename = "Pty")]
    Pty,
    #[serde(rename = "Socket")]
    Socket,
}

impl From<Console> for ConsoleFields {
    fn from(console: Console) -> Self {
        let (mode, file, socket) = match console {
            Console::Off => (Mode::Off, None, None),
            Console::Null => (Mode::Null, None, None),
            Console::Stdio => (Mode::Tty, None, None),
            Console::File(path) => (Mode::File, Some(Source::from_path(path)), None),
            Console::Pty => (Mode::Pty, None, None),
            Console::Socket(path) => (Mode::Socket, None, Some(Source::from_path(path))),
        };
        Self { mode, file, socket }
    }
}

impl TryFrom<ConsoleFields> for Console {
    type Error = &'static str;

    fn try_from(fields: ConsoleFields) -> Result<Self, Self::Error> {
        Ok(match fields.mode {
            Mode::Off => Self::Off,
            Mode::Null => Self::Null,
            Mode::Tty => Self::Stdio,
            Mode::Pty => Self::Pty,
            Mode::Socket => {
                Self::Socket(fields.socket.ok_or("`socket=` is missing")?.to_path_buf())
            }
            Mode::File => Self::File(fields.file.ok_or("`file=` is missing")?.to_path_buf()),
        })
    }
}
