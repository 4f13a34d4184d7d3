//! A stored image.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Deserializer};

/// An image in a [`Store`](crate::Store).
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) id: String,
    pub(crate) names: Vec<String>,
    pub(crate) path: PathBuf,
    pub(crate) size: u64,
    pub(crate) pulled: SystemTime,
    pub(crate) defaults: Defaults,
}

impl Image {
    /// The digest of the image's config, in hexadecimal. podman shows the same ID.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The references by which it was pulled, and that have not moved to another image since.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The EROFS file system with the image's files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes that it takes in the store, with the downloaded layers that other images may share.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// When it entered the store.
    pub fn pulled(&self) -> SystemTime {
        self.pulled
    }

    /// How the image asks to be run.
    pub fn defaults(&self) -> &Defaults {
        &self.defaults
    }
}

/// How an image asks to be run. What it doesn't say is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Defaults {
    /// The words that come before the command.
    #[serde(rename = "Entrypoint", deserialize_with = "null_as_default")]
    pub entrypoint: Vec<String>,
    /// The command, unless the user gives one.
    #[serde(rename = "Cmd", deserialize_with = "null_as_default")]
    pub command: Vec<String>,
    /// Variables, as `NAME=VALUE`.
    #[serde(rename = "Env", deserialize_with = "null_as_default")]
    pub environment: Vec<String>,
    /// `USER[:GROUP]`, each a name or a number.
    #[serde(rename = "User", deserialize_with = "null_as_default")]
    pub user: String,
    /// The working directory.
    #[serde(rename = "WorkingDir", deserialize_with = "null_as_default")]
    pub directory: String,
    #[serde(rename = "StopSignal", deserialize_with = "null_as_default")]
    stop_signal: String,
}

impl Defaults {
    /// The signal that asks the command to exit.
    pub fn stop_signal(&self) -> Option<i32> {
        ringlet_sys::signal::parse(&self.stop_signal).ok()
    }
}

/// Go, in which most images are made, writes an empty list as `null`.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
