//! VMs and commands for tasks on tokio.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::process::{ExitStatus, Output};
use std::sync::Arc;

use ringlet_sys::threads;
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::builder::VmBuilder;
use super::events::Events;
use super::handle::Vm;
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::guest::{Child, Command, Remote};

/// A [`Vm`] for async code. Its clones are the same VM, and dropping the last one pulls the plug.
///
/// Calls that block run on threads of their own, and take none from tokio's blocking pool.
#[derive(Clone)]
pub struct AsyncVm(Arc<Vm>);

/// A [`Child`] for async code. Dropping it leaves the command running.
pub struct AsyncChild {
    /// The command's standard input, if piped.
    pub stdin: Option<pipe::Sender>,
    /// The command's standard output, if piped.
    pub stdout: Option<pipe::Receiver>,
    /// The command's standard error, if piped.
    pub stderr: Option<pipe::Receiver>,
    remote: Remote,
    end: oneshot::Receiver<Result<ExitStatus>>,
    outcome: Option<Result<ExitStatus, Arc<Error>>>,
}

/// Runs `task` on a new thread. At the host's limit on threads, tokio's blocking pool would panic or
/// wait for ever.
async fn blocking<T: Send + 'static>(
    task: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = Handle::try_current().ok();
    let outcome = spawn_thread(move || {
        let _context = runtime.as_ref().map(Handle::enter);
        panic::catch_unwind(AssertUnwindSafe(task))
    })?;
    let outcome = outcome.await.map_err(io::Error::other).context("wait for a thread")?;
    outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
}

fn spawn_thread<T: Send + 'static>(
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>> {
    let (sender, receiver) = oneshot::channel();
    threads::spawn("ringlet-wait", move || drop(sender.send(task()))).context("start a thread")?;
    Ok(receiver)
}

fn received<T>(outcome: Result<Result<T>, oneshot::error::RecvError>) -> Result<T> {
    outcome.map_err(io::Error::other).context("wait for the command")?
}

impl VmBuilder {
    /// Like [`start`](Self::start). If this is cancelled, the VM ends once it has started.
    pub async fn start_async(self) -> Result<AsyncVm> {
        blocking(|| self.start().map(AsyncVm::from)).await
    }
}

impl From<Vm> for AsyncVm {
    fn from(vm: Vm) -> Self {
        Self(vm.into())
    }
}

impl AsyncVm {
    /// Calls any method of [`Vm`] on a thread, as in `vm.call(Vm::pause).await`.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Vm) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let vm = self.0.clone();
        blocking(move || call(&vm)).await
    }

    async fn start(&self, command: &Command, captures: bool) -> Result<Child> {
        let command = command.clone();
        self.call(move |vm| vm.spawn(&command, captures)).await
    }

    /// Like [`Command::spawn`]. Piped streams need a runtime with I/O.
    pub async fn spawn(&self, command: &Command) -> Result<AsyncChild> {
        let mut child = self.start(command, false).await?;
        let stdin = child.stdin.take().map(|pipe| pipe::Sender::from_owned_fd(pipe.into()));
        let [stdout, stderr] = [child.stdout.take(), child.stderr.take()].map(|pipe| {
            let pipe = pipe.map(|pipe| pipe::Receiver::from_owned_fd(pipe.into()));
            pipe.transpose().context("open the command's streams")
        });
        Ok(AsyncChild {
            stdin: stdin.transpose().context("open the command's streams")?,
            stdout: stdout?,
            stderr: stderr?,
            remote: child.remote(),
            end: spawn_thread(move || child.wait())?,
            outcome: None,
        })
    }

    /// Like [`Command::output`]. If this is cancelled, the command goes on.
    pub async fn output(&self, command: &Command) -> Result<Output> {
        let child = self.start(command, true).await?;
        received(spawn_thread(|| child.wait_with_output())?.await)
    }

    /// Like [`Vm::events`].
    pub fn events(&self) -> Events {
        self.0.events()
    }

    /// Like [`Vm::wait`]. This is safe to cancel.
    pub async fn wait(&self) -> Result<Exit> {
        let mut events = self.events();
        while events.recv().await.is_some() {}
        self.0.wait()
    }

    /// Like [`Vm::shutdown`]. It ends the VM for all clones of this handle.
    pub async fn shutdown(self) -> Result<()> {
        self.call(|vm| {
            let outcome = vm.quiesce();
            vm.stop();
            drop(vm.wait());
            outcome
        })
        .await
    }
}

impl AsyncChild {
    /// The handle for signals and resizes.
    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Like [`Child::wait`]. This is safe to cancel.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => received((&mut self.end).await).map_err(Arc::new),
        };
        self.outcome.insert(outcome).clone().map_err(Error::Failed)
    }
}
