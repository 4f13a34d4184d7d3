//! Requests to Ringlet's agent in the guest, for what FUSE gives a server no way to ask or to learn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a thread that waits for a reply checks whether the device is stopping.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// What only a program in the guest can do for the server.
#[allow(missing_docs)]
pub enum AgentRequest {
    /// Have the kernel drop the dentries and inodes that no process is using.
    DropCaches,
    /// Call `on_signal` if `thread` has a signal pending. A stock kernel doesn't tell the server.
    CheckSignal { thread: u32, on_signal: Box<dyn FnOnce() + Send> },
    /// Have the kernel fetch the attributes of the open files with these inode numbers, then reply.
    RefreshInodes { inodes: Vec<u64>, reply: Sender<()> },
    /// Reply whether `thread` is in one of the `rename` system calls.
    IsRenaming { thread: u32, reply: Sender<bool> },
}

/// Takes requests for the guest's agent, and doesn't wait for them to be done. A request that
/// fails is dropped without a reply.
pub type Agent = Arc<dyn Fn(AgentRequest) + Send + Sync>;

/// A server's connection to the agent, if the guest has an agent.
pub(super) struct AgentClient {
    agent: Option<Agent>,
    is_stopping: AtomicBool,
}

impl AgentClient {
    pub(super) fn new(agent: Option<Agent>) -> Self {
        Self { agent, is_stopping: false.into() }
    }

    pub(super) fn is_present(&self) -> bool {
        self.agent.is_some()
    }

    /// While the device is stopping, no call waits for a reply, since a paused guest sends none.
    pub(super) fn set_stopping(&self, is_stopping: bool) {
        self.is_stopping.store(is_stopping, Relaxed);
    }

    pub(super) fn send(&self, request: AgentRequest) {
        if let Some(agent) = &self.agent {
            agent(request);
        }
    }

    /// Sends a request and waits for its reply. A worker must not call this: the agent's work may
    /// cause FUSE requests.
    fn call<T>(&self, request: impl FnOnce(Sender<T>) -> AgentRequest) -> Option<T> {
        let (sender, receiver) = mpsc::channel();
        self.send(request(sender));
        let deadline = Instant::now() + REPLY_TIMEOUT;
        while !self.is_stopping.load(Relaxed) && Instant::now() < deadline {
            match receiver.recv_timeout(STOP_CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                result => return result.ok(),
            }
        }
        None
    }

    /// Waits for [`AgentRequest::RefreshInodes`], and returns whether the agent has done it.
    pub(super) fn refresh_inodes(&self, inodes: Vec<u64>) -> bool {
        self.call(|reply| AgentRequest::RefreshInodes { inodes, reply }).is_some()
    }

    /// Waits for [`AgentRequest::IsRenaming`].
    pub(super) fn is_renaming(&self, thread: u32) -> bool {
        self.call(|reply| AgentRequest::IsRenaming { thread, reply }).unwrap_or(false)
    }
}
