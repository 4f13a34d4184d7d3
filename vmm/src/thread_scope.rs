//! What the threads of one VM have in common: the sandbox, and the end of the VM if one panics.

use std::sync::{Arc, OnceLock, mpsc};

use ringlet_sandbox as sandbox;
use ringlet_sys::sigxfsz;
use ringlet_sys::threads::{self, Panic};

use crate::supervisor::Order;
use crate::{Error, Result};

#[derive(Clone)]
pub struct ThreadScope {
    is_sandboxed: bool,
    first_panic: Arc<OnceLock<Panic>>,
    orders: mpsc::Sender<Order>,
}

impl ThreadScope {
    pub fn new(is_sandboxed: bool, orders: mpsc::Sender<Order>) -> Self {
        Self { is_sandboxed, first_panic: Arc::default(), orders }
    }

    /// Runs a call of the library's. The threads that `task` starts belong to the VM.
    pub fn enter<T>(&self, task: impl FnOnce() -> T) -> T {
        let scope = self.clone();
        threads::with_panic_handler(Arc::new(move |panic| scope.report(panic)), || {
            sandbox::for_threads_of(self.is_sandboxed, || sigxfsz::blocked_during(task))
        })
    }

    /// Stops the VM, whose outcome is then the error of [`check`](Self::check).
    pub fn report(&self, panic: Panic) {
        let _ = self.first_panic.set(panic);
        let _ = self.orders.send(Order::Stop);
    }

    /// Fails if a thread has panicked. That is sure to show once the thread has been joined.
    pub fn check(&self) -> Result<()> {
        match self.first_panic.get().cloned() {
            Some(Panic { thread, message }) => Err(Error::ThreadPanicked { thread, message }),
            None => Ok(()),
        }
    }
}
