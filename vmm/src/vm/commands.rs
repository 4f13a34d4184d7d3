//! Runs commands in a VM, through its agent.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{ExitStatus, Output};

use ringlet_agent::protocol::{self, Endpoint, PORT, Request};
use ringlet_sys::resource_exhaustion;

use super::handle::Vm;
use crate::error::{Error, Result, invalid};
use crate::guest::{AgentConnection, Child, Command, Control, Process};
use crate::memory::OnWrite;

impl Command {
    /// Starts the command. Streams that were not set are inherited.
    pub fn spawn(&self, vm: &Vm) -> Result<Child> {
        vm.spawn(self, false)
    }

    /// Runs the command to its end. Streams that were not set are inherited.
    pub fn status(&self, vm: &Vm) -> Result<ExitStatus> {
        self.spawn(vm)?.wait()
    }

    /// Runs the command to its end. Output that was not redirected is captured, and there is no
    /// input unless it was set.
    pub fn output(&self, vm: &Vm) -> Result<Output> {
        vm.spawn(self, true)?.wait_with_output()
    }
}

impl Vm {
    pub(crate) fn connect_to_agent(&self) -> Result<AgentConnection> {
        let (Some(agent), Some(vsock)) = (&self.agent, self.shared.vsock.lock().clone()) else {
            invalid!("a VM with its own init takes no commands");
        };
        self.check_not_paused()?;
        let socket =
            vsock.connect_socket(PORT).map_err(|error| match resource_exhaustion(&error) {
                Some(source) => Error::System { task: "connect to the guest", source },
                None => self.disconnect_error(),
            })?;
        Ok(AgentConnection { socket, version: agent.version, outcome: self.shared.outcome.clone() })
    }

    pub(crate) fn agent_version(&self) -> u32 {
        self.agent.as_ref().map_or(0, |agent| agent.version)
    }

    /// Makes a client's socket a connection to the agent, with no relay in between.
    pub(crate) fn hand_to_agent(&self, client: UnixStream) -> io::Result<()> {
        let vsock = self.shared.vsock.lock().clone().ok_or(io::ErrorKind::NotConnected)?;
        vsock.connect_from(client, PORT)
    }

    /// Runs `task`. The threads that it starts belong to the VM.
    pub(crate) fn in_scope<T>(&self, task: impl FnOnce() -> T) -> T {
        self.threads.enter(task)
    }

    /// Streams that were not set are captured if `captures`, and otherwise inherited.
    pub(super) fn spawn(&self, command: &Command, captures: bool) -> Result<Child> {
        let agent = self.connect_to_agent()?;
        self.threads.enter(|| agent.spawn(command, captures))
    }

    /// Copies a file or a directory into the guest, as `cp -r` would, but with the mtimes. A path
    /// that ends in `/.` stands for a directory's contents.
    pub fn copy_in(&self, host_path: impl AsRef<Path>, guest_path: impl AsRef<Path>) -> Result<()> {
        self.connect_to_agent()?.copy_in(host_path.as_ref(), guest_path.as_ref())
    }

    /// Like [`copy_in`](Self::copy_in), in the other direction. The guest can write nothing outside
    /// `host_path`, and sets no owner and no setuid bit.
    pub fn copy_out(
        &self,
        guest_path: impl AsRef<Path>,
        host_path: impl AsRef<Path>,
    ) -> Result<()> {
        self.connect_to_agent()?.copy_out(guest_path.as_ref(), host_path.as_ref())
    }

    /// Whether writes to the root have used up the [disk's size](crate::VmBuilder::disk_size).
    pub fn is_root_full(&self) -> Result<bool> {
        self.connect_to_agent()?.ask(&Request::IsRootFull)
    }

    /// The processes that commands have started, in a VM that takes commands.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let list: Vec<protocol::Process> = self.connect_to_agent()?.ask(&Request::ListProcesses)?;
        Ok(list.into_iter().map(Process::new).collect())
    }

    /// Connects to a socket in the guest, such as a server that listens only on the guest's loopback.
    pub fn connect(&self, endpoint: Endpoint) -> Result<UnixStream> {
        let agent = self.connect_to_agent()?;
        agent.ask_to::<()>(&Request::Connect(endpoint))?;
        Ok(agent.socket)
    }

    /// Has the guest listen at a TCP or UDP `endpoint`, and lead its clients to the host's vsock `port`.
    /// Each UDP datagram gets a stream of its own, which takes one reply.
    pub fn forward(&self, endpoint: Endpoint, port: u32) -> Result<()> {
        self.connect_to_agent()?.ask_to(&Request::Forward(endpoint, port))
    }

    /// Shuts the VM down cleanly. The guest's processes are killed, and on return everything that
    /// they wrote to shares and disks is on the host. For that, protected pages are released and a
    /// paused guest is resumed. A VM with its own init is simply stopped.
    pub fn shutdown(self) -> Result<()> {
        self.quiesce()
    }

    /// Has the guest kill its processes and write out their data.
    pub(crate) fn quiesce(&self) -> Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        // The guest reuses the pages of the processes that it kills, also for data that it writes out.
        for page in self.protected_pages().into_keys() {
            self.protect_page(page, 0, OnWrite::Allow)?;
        }
        self.resume()?;
        match &agent.control {
            Some(control) => control.quiesce(),
            None => {
                let agent = self.connect_to_agent()?;
                Control::new(agent.socket, agent.outcome).quiesce()
            }
        }
    }
}
