//! Serves the other processes that use a running machine.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringlet_agent::protocol::{MACHINE_PORT, port_path, receive, send};
use ringlet_sys::threads;
use serde::{Deserialize, Serialize};

use super::directory::{DISK, Directory, FORK_DRAFT, SOCKET};
use super::store::create_private;
use super::tunnel::Tunnel;
use crate::error::{Result, chain};
use crate::guest::Remote;
use crate::snapshot::images::Purpose;
use crate::vm::Vm;

/// A client sends its request as soon as it has connected.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// What ends a terminal's input.
const CTRL_D: u8 = 4;

/// A client's first message. A monitor may be older than its client, so this may only gain variants,
/// at the end.
#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    /// The reply is the agent's protocol version. The connection then leads to the agent.
    Agent,
    /// Ask the command to exit, and kill it after this time. The reply is `()`.
    Stop(Duration),
    /// Pull the plug. The reply is `()`.
    Kill,
    /// Fill [`FORK_DRAFT`], which the client must take before it hangs up. The reply is a
    /// `Result<(), String>`.
    Fork,
}

/// What the monitor shares with its clients' threads.
pub(super) struct Running {
    pub directory: Directory,
    pub vm: Vm,
    pub command: Remote,
    pub has_terminal: bool,
    pub stop_signal: i32,
    /// The command's input, if that is held open.
    pub stdin: Mutex<Option<PipeWriter>>,
    pub has_exited: Mutex<bool>,
    pub exited: Condvar,
    /// Held during a fork.
    pub forking: Mutex<()>,
}

/// Stops a machine of this process, from any thread. Once that has stopped, its methods do nothing.
#[derive(Clone)]
pub struct Stopper(pub(super) Weak<Running>);

impl Stopper {
    /// Sends the command its stop signal and ends its input, and kills it if it hasn't exited after
    /// `grace`. Returns when it has exited or was killed.
    pub fn stop(&self, grace: Duration) {
        let Some(running) = self.0.upgrade() else { return };
        running.command.signal(running.stop_signal);
        // An interactive shell ignores SIGTERM.
        if let Some(mut stdin) = running.stdin.lock().take().filter(|_| running.has_terminal) {
            let _ = stdin.write_all(&[CTRL_D]);
        }
        let mut has_exited = running.has_exited.lock();
        if running.exited.wait_while_for(&mut has_exited, |done| !*done, grace).timed_out() {
            drop(has_exited);
            running.command.signal(libc::SIGKILL);
        }
    }

    /// Pulls the plug. What the guest has not written out is lost.
    pub fn kill(&self) {
        if let Some(running) = self.0.upgrade() {
            running.vm.stop();
        }
    }
}

impl Running {
    pub fn announce_exit(&self) {
        *self.has_exited.lock() = true;
        self.exited.notify_all();
    }

    fn save_for_fork(&self) -> Result<()> {
        let draft = self.directory.file(FORK_DRAFT);
        let disk = fs::create_dir(&draft).and_then(|()| create_private(&draft.join(DISK)));
        let disk = disk.map_err(self.directory.error("copy"))?;
        self.vm.save(&draft, None, Purpose::Fork(disk.into()))
    }

    fn fork(&self, client: &UnixStream) -> io::Result<()> {
        let _one_at_a_time = self.forking.lock();
        let remove_draft = || drop(fs::remove_dir_all(self.directory.file(FORK_DRAFT)));
        remove_draft();
        let saved = self.save_for_fork().map_err(|error| chain(&error));
        let result = send(client, &saved).and_then(|()| io::copy(&mut &*client, &mut io::sink()));
        remove_draft();
        result.map(drop)
    }
}

fn serve(client: UnixStream, machine: &Stopper) -> io::Result<()> {
    client.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let request = receive(&client)?;
    client.set_read_timeout(None)?;
    let Some(running) = machine.0.upgrade() else { return Ok(()) };
    let machine = machine.clone();
    match request {
        Request::Agent => {
            send(&client, &running.vm.agent_version())?;
            running.vm.hand_to_agent(client)
        }
        Request::Kill => {
            machine.kill();
            send(&client, &())
        }
        Request::Stop(grace) => {
            threads::spawn("ringlet-stop", move || machine.stop(grace))?;
            send(&client, &())
        }
        Request::Fork => threads::spawn("ringlet-fork", move || running.fork(&client)).map(drop),
    }
}

/// A thread that accepts connections on a machine's socket, until this is dropped.
pub(super) struct Acceptor {
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub fn start(
        listener: UnixListener,
        mut accept: impl FnMut(UnixStream) + Send + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(listener);
        let shared = listener.clone();
        let thread = threads::spawn("ringlet-clients", move || {
            for client in shared.incoming() {
                match client {
                    Ok(client) => accept(client),
                    // The socket has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
                    Err(_) => std::thread::sleep(RETRY_INTERVAL),
                }
            }
        })?;
        Ok(Self { listener, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Where a monitor's clients come from.
pub(super) enum Clients {
    Socket(UnixListener),
    /// On an emulated host, the outer machine has the socket.
    Tunnel(OwnedFd),
}

impl Clients {
    /// Clients can connect from now on, and wait for [`serve`](Self::serve).
    pub fn listen(directory: &Directory) -> io::Result<Self> {
        match File::options().read(true).write(true).open(port_path(MACHINE_PORT)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let _ = fs::remove_file(directory.file(SOCKET));
                directory.with_socket(UnixListener::bind).map(Self::Socket)
            }
            port => Ok(Self::Tunnel(port?.into())),
        }
    }

    pub fn serve(self, machine: Stopper) -> io::Result<Option<Acceptor>> {
        // A client sees its connection close.
        let accept = move |client| drop(serve(client, &machine));
        match self {
            Self::Socket(listener) => Acceptor::start(listener, accept).map(Some),
            Self::Tunnel(port) => {
                // The tunnel's thread must go on, to deliver the request that `accept` waits for. Both
                // threads end with the emulated host.
                let (queue, clients) = std::sync::mpsc::channel();
                let tunnel = Tunnel::new(port.into());
                threads::spawn("ringlet-tunnel", move || {
                    tunnel.run(|client| drop(queue.send(client)))
                })?;
                threads::spawn("ringlet-clients", move || clients.into_iter().for_each(accept))?;
                Ok(None)
            }
        }
    }
}
