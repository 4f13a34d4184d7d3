//! Passes the virtio-fs servers' requests on to the agent.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use ringlet_agent::protocol::{self, Done, PORT, Request};
use ringlet_devices::fs::AgentRequest;
use ringlet_devices::roles;
use ringlet_devices::vsock::Connector;
use ringlet_sandbox as sandbox;
use serde::de::DeserializeOwned;

/// How many requests may wait. Further requests are dropped, and a server asks again if it still
/// needs to.
const MAX_WAITING: usize = 1024;
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// A thread that waits for the agent, so that neither a server nor the supervisor has to.
pub struct ShareRequests {
    queue: Option<SyncSender<AgentRequest>>,
    thread: Option<JoinHandle<()>>,
}

impl ShareRequests {
    pub fn start(vsock: Connector) -> io::Result<Self> {
        let (queue, requests) = mpsc::sync_channel(MAX_WAITING);
        let thread =
            sandbox::spawn("ringlet-agent", roles::SOCKETS, move || serve(&vsock, &requests))?;
        Ok(Self { queue: Some(queue), thread: Some(thread) })
    }

    pub fn push(&self, request: AgentRequest) {
        if let Some(queue) = &self.queue {
            let _ = queue.try_send(request);
        }
    }
}

fn ask<T: DeserializeOwned>(vsock: &Connector, request: &Request) -> io::Result<T> {
    let connection = vsock.connect_socket(PORT)?;
    connection.set_read_timeout(Some(REPLY_TIMEOUT))?;
    protocol::send(&connection, request)?;
    protocol::receive(&connection)
}

/// Sends each request to the agent. A request fails if the guest is paused, has ended, or was
/// restored with an agent that is older than the request.
fn serve(vsock: &Connector, requests: &Receiver<AgentRequest>) {
    while let Ok(first) = requests.recv() {
        let mut drops_caches = false;
        for request in [first].into_iter().chain(requests.try_iter().take(MAX_WAITING)) {
            match request {
                AgentRequest::DropCaches => drops_caches = true,
                AgentRequest::CheckSignal { thread, on_signal } => {
                    if ask(vsock, &Request::HasSignal(thread)).unwrap_or(false) {
                        on_signal();
                    }
                }
                AgentRequest::RefreshInodes { inodes, reply } => {
                    if let Ok(Done) = ask(vsock, &Request::RefreshInodes(inodes)) {
                        let _ = reply.send(());
                    }
                }
                AgentRequest::IsRenaming { thread, reply } => {
                    if let Ok(is_renaming) = ask(vsock, &Request::IsRenaming(thread)) {
                        let _ = reply.send(is_renaming);
                    }
                }
            }
        }
        if drops_caches {
            let _ = ask::<Done>(vsock, &Request::DropCaches);
        }
    }
}

impl Drop for ShareRequests {
    fn drop(&mut self) {
        self.queue = None;
        // The thread has reported its own panic.
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
