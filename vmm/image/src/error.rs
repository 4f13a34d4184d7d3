//! The error type. Inside the crate, causes travel as `io::Error`s.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

/// The result of this module's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Print the chain of [`source`](std::error::Error::source)s to see every cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum Error {
    /// The `text` names no image, for this `reason`.
    #[error("{text:?} is not an image reference: {reason}")]
    #[non_exhaustive]
    Reference { text: String, reason: &'static str },

    /// The store has no image of this `name` or ID.
    #[error("there is no image {name}; `ringlet image ls` lists those that there are")]
    #[non_exhaustive]
    Unknown { name: String },

    /// Several images have an ID that begins with `prefix`.
    #[error("the IDs of several images begin with {prefix}; give more digits")]
    #[non_exhaustive]
    Ambiguous { prefix: String },

    /// The image `name` can't be fetched or converted. The store's images are as they were.
    #[error("can't pull {name}")]
    #[non_exhaustive]
    Pull { name: String, source: io::Error },

    /// The store's `directory` has no room for the image.
    #[error(
        "there is no room for the image in {}; run `ringlet image prune --all`, or point \
         RINGLET_DATA_DIR at another file system",
        directory.display()
    )]
    #[non_exhaustive]
    Full { directory: PathBuf, source: io::Error },

    /// The store in `directory` can't be read or changed.
    #[error("can't use the images in {}", directory.display())]
    #[non_exhaustive]
    Store { directory: PathBuf, source: io::Error },

    /// The user has no home directory.
    #[error("there is nowhere to keep images; set HOME or RINGLET_DATA_DIR")]
    NoDirectory,
}

pub(crate) trait Context<T> {
    /// Puts `subject` in front of the error's message, and keeps its kind.
    fn context(self, subject: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, subject: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("{subject}: {error}")))
    }
}

/// Returns an `io::Error` with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => {
        return Err(std::io::Error::other(format!($($message)*)))
    };
}
pub(crate) use fail;
