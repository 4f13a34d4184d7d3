//! What all threads of one VM inherit: the sandbox, and a panic handler that ends the VM.

use std::sync::{Arc, OnceLock, mpsc};

use ringlet_sandbox as sandbox;
use ringlet_sys::sigxfsz;
use ringlet_sys::threads::{self, Panic};

use super::supervisor::Request;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct ThreadScope {
    is_sandboxed: bool,
    first_panic: Arc<OnceLock<Panic>>,
    requests: mpsc::Sender<Request>,
}

impl ThreadScope {
    pub fn new(is_sandboxed: bool, requests: mpsc::Sender<Request>) -> Self {
        Self { is_sandboxed, first_panic: Arc::default(), requests }
    }

    /// Runs `task` on the calling thread. The threads that it starts belong to the VM.
    pub fn enter<T>(&self, task: impl FnOnce() -> T) -> T {
        let scope = self.clone();
        threads::with_panic_handler(Arc::new(move |panic| scope.report(panic)), || {
            sandbox::for_threads_of(self.is_sandboxed, || sigxfsz::blocked_during(task))
        })
    }

    /// Stops the VM, whose outcome is then the error of [`check`](Self::check).
    pub fn report(&self, panic: Panic) {
        let _ = self.first_panic.set(panic);
        let _ = self.requests.send(Request::Stop);
    }

    /// Fails if a thread has panicked. A panic is certain to show once its thread is joined.
    pub fn check(&self) -> Result<()> {
        match self.first_panic.get().cloned() {
            Some(Panic { thread, message }) => Err(Error::ThreadPanicked { thread, message }),
            None => Ok(()),
        }
    }
}
