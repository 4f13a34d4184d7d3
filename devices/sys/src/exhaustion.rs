//! Tells a host that has run out of something from any other failure.

use std::error::Error;
use std::io;

/// The lack of descriptors, threads or memory that is behind `error`, if that is what it is.
pub fn resource_exhaustion(error: &io::Error) -> Option<io::Error> {
    let causes = std::iter::successors(Some(error as &dyn Error), |&it| it.source());
    let mut errnos = causes.filter_map(|it| it.downcast_ref::<io::Error>()?.raw_os_error());
    errnos
        .find(|it| [libc::EAGAIN, libc::EMFILE, libc::ENFILE, libc::ENOMEM].contains(it))
        .map(io::Error::from_raw_os_error)
}
