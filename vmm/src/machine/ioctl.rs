//! Names the KVM call that has failed, since most can only say EINVAL.

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct IoctlError {
    call: &'static str,
    cause: io::Error,
}

pub trait Named<T> {
    /// `call` is the name of the ioctl, as in KVM's documentation.
    fn named(self, call: &'static str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Named<T> for Result<T, E> {
    fn named(self, call: &'static str) -> io::Result<T> {
        self.map_err(|error| {
            let cause = error.into();
            io::Error::new(cause.kind(), IoctlError { call, cause })
        })
    }
}
