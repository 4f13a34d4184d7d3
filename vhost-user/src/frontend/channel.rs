//! The backend request channel, on which a daemon asks the frontend to map files into the guest.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use ringlet_devices::regions::{Mapper, Source};
use ringlet_devices::roles;
use ringlet_sandbox as sandbox;
use rustix::net::{Shutdown, shutdown};
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};
use vhost::vhost_user::{Error, FrontendReqHandler, VhostUserFrontendReqHandler};

struct Requests(Arc<dyn Mapper>);

impl Requests {
    fn map(&self, request: &VhostUserMMap, source: Option<Source>) -> io::Result<u64> {
        // `vhost` has checked that this sum doesn't overflow.
        let range = request.shm_offset..request.shm_offset + request.len;
        self.0.map(request.shmid, range, source).map(|()| 0)
    }
}

impl VhostUserFrontendReqHandler for Requests {
    fn shmem_map(&self, request: &VhostUserMMap, file: &dyn AsRawFd) -> io::Result<u64> {
        // SAFETY: `vhost` keeps the file open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) };
        let writable = request.flags & VhostUserMMapFlags::WRITABLE.bits() != 0;
        self.map(request, Some(Source { file, offset: request.fd_offset, writable }))
    }

    fn shmem_unmap(&self, request: &VhostUserMMap) -> io::Result<u64> {
        self.map(request, None)
    }
}

/// Serves a daemon's requests on a thread, until this is dropped.
pub(super) struct Channel {
    /// The end of the socket pair that is sent to the daemon.
    pub(super) backend_end: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl Channel {
    pub(super) fn open(mapper: Arc<dyn Mapper>) -> io::Result<Self> {
        let mut handler =
            FrontendReqHandler::new(Arc::new(Requests(mapper))).map_err(io::Error::other)?;
        handler.set_reply_ack_flag(true);
        // SAFETY: `handler` owns this socket, and outlives the borrow.
        let backend_end =
            unsafe { BorrowedFd::borrow_raw(handler.get_tx_raw_fd()) }.try_clone_to_owned()?;
        let to_close = backend_end.try_clone()?;
        let thread = sandbox::spawn("vhost-user-maps", roles::MAPPER, move || {
            while let Ok(_) | Err(Error::ReqHandlerError(_)) = handler.handle_request() {}
            // Otherwise a daemon that has sent a malformed request would wait for the reply
            // forever.
            let _ = shutdown(to_close, Shutdown::Both);
        })?;
        Ok(Self { backend_end, thread: Some(thread) })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ = shutdown(&self.backend_end, Shutdown::Both);
        // If the thread panicked, it has already reported that.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
