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
}

// Cloud Hypervisor's form of the enum.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[serde(rename = "Console")]
struct ConsoleFields {
    #[serde(rename = "mode")]
    mode: Mode,
    /// The output file, for the mode File.
    #[serde(rename = "file", skip_serializing_if = "Option::is_none")]
    file: Option<Source>,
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
}

impl From<Console> for ConsoleFields {
    fn from(console: Console) -> Self {
        match console {
            Console::Off => Self { mode: Mode::Off, file: None },
            Console::Null => Self { mode: Mode::Null, file: None },
            Console::Stdio => Self { mode: Mode::Tty, file: None },
            Console::File(path) => Self { mode: Mode::File, file: Some(Source::from_path(path)) },
        }
    }
}

impl TryFrom<ConsoleFields> for Console {
    type Error = &'static str;

    fn try_from(fields: ConsoleFields) -> Result<Self, Self::Error> {
        Ok(match fields.mode {
            Mode::Off => Self::Off,
            Mode::Null => Self::Null,
            Mode::Tty => Self::Stdio,
            Mode::File => Self::File(fields.file.ok_or("`file=` is missing")?.to_path_buf()),
        })
    }
}
