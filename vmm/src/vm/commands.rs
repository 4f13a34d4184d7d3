//! Runs commands in a VM, through its agent.

use std::borrow::Cow;
use std::os::unix::net::UnixStream;
use std::process::{ExitStatus, Output};

use ringlet_agent::protocol::{self, Account, PORT, Request};
use ringlet_sys::resource_exhaustion;

use super::handle::{Agent, Vm};
use crate::error::{Context, Error, Result, invalid};
use crate::guest::{Child, Command, Control, Process};
use crate::memory::OnWrite;
use crate::outcome::printable;
use crate::random;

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
    fn connect_to_agent(&self) -> Result<(&Agent, UnixStream)> {
        let (Some(agent), Some(vsock)) = (&self.agent, self.shared.vsock.lock().clone()) else {
            invalid!("a VM with its own init takes no commands");
        };
        self.check_not_paused()?;
        let connection =
            vsock.connect_socket(PORT).map_err(|error| match resource_exhaustion(&error) {
                Some(source) => Error::System { task: "connect to the guest", source },
                None => self.disconnect_error(),
            })?;
        Ok((agent, connection))
    }

    /// Streams that were not set are captured if `captures`, and otherwise inherited.
    pub(super) fn spawn(&self, command: &Command, captures: bool) -> Result<Child> {
        let (agent, connection) = self.connect_to_agent()?;
        // The guest may have no entropy device, and a restored stock kernel may not have handled its
        // new generation ID yet.
        let seed = Request::Reseed(random::bytes().context("choose a seed")?);
        let send = |request: &Request| {
            if request.since_version() > agent.version {
                invalid!(
                    "the init in this older snapshot can't look users up or make directories; boot a new VM"
                );
            }
            protocol::send(&connection, request).map_err(|_| self.disconnect_error())
        };
        send(&seed)?;
        if let Some(directory) = command.directory_to_create() {
            send(&Request::MakeDirectory(directory.into()))?;
        }
        let mut command = Cow::Borrowed(command);
        if let Some(name) = &command.user_name {
            send(&Request::LookUpUser(name.clone()))?;
            let found: Result<Account, String> =
                protocol::receive(&connection).map_err(|_| self.disconnect_error())?;
            let account = found.map_err(|reason| Error::Guest(printable(&reason)))?;
            command = Cow::Owned(command.with_account(account));
        }
        let outcome = self.shared.outcome.clone();
        self.threads.enter(|| Child::start(&command, captures, connection, agent.version, outcome))
    }

    /// The processes that commands have started, in a VM that takes commands.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let (_, connection) = self.connect_to_agent()?;
        let list: Vec<protocol::Process> = protocol::send(&connection, &Request::ListProcesses)
            .and_then(|()| protocol::receive(&connection))
            .map_err(|_| self.disconnect_error())?;
        let convert = |protocol::Process { id, user, command }| {
            let command = String::from_utf8_lossy(&command).replace(['\0', '\n'], " ");
            Process { id, user, command: printable(command.trim_end()) }
        };
        Ok(list.into_iter().map(convert).collect())
    }

    /// Shuts the VM down cleanly. The guest's processes are killed, and on return everything that
    /// they wrote to shares and disks is on the host. For that, protected pages are released and a
    /// paused guest is resumed. A VM with its own init is simply stopped.
    pub fn shutdown(self) -> Result<()> {
        self.quiesce()
    }

    /// Has the guest kill its processes and write out their data.
    pub(super) fn quiesce(&self) -> Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        // The guest reuses the pages of the processes that it kills, also for data that it writes out.
        for page in self.protected_pages().into_keys() {
            self.protect_page(page, 0, OnWrite::Allow)?;
        }
        self.resume()?;
        match &agent.control {
            Some(control) => control.quiesce(),
            None => {
                let (_, connection) = self.connect_to_agent()?;
                Control::new(connection, self.shared.outcome.clone()).quiesce()
            }
        }
    }
}
