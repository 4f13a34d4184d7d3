//! Names the KVM ioctl that has failed, since most can only say EINVAL.

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("{ioctl} failed: {cause}")]
pub struct IoctlError {
    ioctl: &'static str,
    cause: io::Error,
}

pub trait IoctlContext<T> {
    /// Adds the ioctl's `name`, as KVM's documentation has it, to an error.
    fn ioctl(self, name: &'static str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoctlContext<T> for Result<T, E> {
    fn ioctl(self, name: &'static str) -> io::Result<T> {
        self.map_err(|error| {
            let cause = error.into();
            io::Error::new(cause.kind(), IoctlError { ioctl: name, cause })
        })
    }
}
