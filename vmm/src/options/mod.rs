//! A VM's config as text: the `key=value,...` lists of `ringlet vm`, and the JSON of the REST API.
//!
//! Each device type implements [`FromStr`] with the syntax of its flag:
//!
//! ```
//! let disk: ringlet::Disk = "path=root.raw,readonly=on".parse()?;
//! # Ok::<(), ringlet::Error>(())
//! ```
//!
//! A whole config is read by [`VmBuilder::from_json`](crate::VmBuilder::from_json).

mod cloud_hypervisor;
mod deserializer;
#[cfg(feature = "cli")]
mod flags;
#[cfg(test)]
pub(crate) mod generate;
pub(crate) mod json;
mod key_value;
#[cfg(feature = "cli")]
mod mounts;
#[cfg(test)]
mod tests;
#[cfg(feature = "cli")]
mod user_network;

use std::str::FromStr;

pub use cloud_hypervisor::missing_feature;
use deserializer::Syntax;
#[cfg(feature = "cli")]
pub use flags::{RunFlags, VmFlags};
pub use json::read_json;
use serde::de::DeserializeOwned;

use crate::config::{Console, Disk, Network, Passthrough, Pmem, Share, Vsock};
use crate::error::{Error, Result, invalid};

/// Reads a list such as `path=a.raw,readonly=on` into a struct, with the syntax and the errors of
/// Ringlet's flags. Double quotes keep commas in a value. Unknown and repeated keys are refused.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    deserializer::from_flag(text, Syntax::Flag, Default::default())
}

/// Takes the value of `ringlet vm --disk`.
impl FromStr for Disk {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let disk: Self = parse(text)?;
        disk.backend()?;
        Ok(disk)
    }
}

/// Takes the value of `ringlet vm --pmem`.
impl FromStr for Pmem {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text)
    }
}

/// Takes the value of `ringlet vm --fs`.
impl FromStr for Share {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let share: Self = parse(text)?;
        share.backend()?;
        share.target()?;
        Ok(share)
    }
}

/// Takes the value of `ringlet vm --net`. Its `fd=` duplicates any file descriptor of this process,
/// so parse only text that you trust.
impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut network: Self = match text.split_once(',').unwrap_or((text, "")) {
            ("user", keys) => parse::<Self>(keys)?.into_user(),
            _ => parse(text)?,
        };
        if !network.fd_numbers.is_empty() {
            let fds = network.fd_numbers.iter().map(|&number| ringlet_sys::inherited_fd(number));
            let fds = fds.collect::<Result<_, _>>();
            network = network.with_tap_fds(fds.map_err(|why| Error::Config(format!("fd: {why}")))?);
        }
        network.default_to_new_tap();
        network.check_backend()?;
        Ok(network)
    }
}

/// Takes the value of `ringlet vm --vsock`.
impl FromStr for Vsock {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let vsock: Self = parse(text)?;
        vsock.check_backend()?;
        Ok(vsock)
    }
}

/// Takes the value of `ringlet vm --device`.
impl FromStr for Passthrough {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text)
    }
}

/// Takes the value of `ringlet vm --serial`: `off`, `null`, `tty`, `pty`, `file=PATH` or
/// `socket=PATH`.
impl FromStr for Console {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "off" => Ok(Self::Off),
            "null" => Ok(Self::Null),
            "tty" => Ok(Self::Stdio),
            "pty" => Ok(Self::Pty),
            _ => {
                let choices = ["off", "null", "tty", "pty", "file", "socket"];
                match key_value::split(text, "Console", &choices).map_err(Error::Config)?[..] {
                    [("file", path)] => Ok(Self::File(path.into())),
                    [("socket", path)] => Ok(Self::Socket(path.into())),
                    _ => invalid!("give one of off, null, tty, pty, file=PATH and socket=PATH"),
                }
            }
        }
    }
}
