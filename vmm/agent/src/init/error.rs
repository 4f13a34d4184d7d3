//! Error messages for the host.

use std::fmt::Display;
use std::io;

pub trait Context<T> {
    /// Words an error as "can't ACTION: CAUSE".
    fn context(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("can't {action}: {}", error.into())))
    }
}

pub fn errno(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}
