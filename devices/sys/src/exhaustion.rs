//! Recognizes errors that are caused by a resource limit of the host.

use std::error::Error;
use std::io;

/// The OS error among the causes of `error` that says the host is out of fds, threads or memory, if
/// there is one.
pub fn resource_exhaustion(error: &io::Error) -> Option<io::Error> {
    let causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    let mut errnos = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    errnos
        .find(|errno| [libc::EAGAIN, libc::EMFILE, libc::ENFILE, libc::ENOMEM].contains(errno))
        .map(io::Error::from_raw_os_error)
}
