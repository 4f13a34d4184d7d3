//! Serves the requests for a running container, each on a thread of its own.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use libc::{SIGKILL, SIGWINCH};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use crate::containers::channel::{Channel, Request};
use crate::containers::plan::CONTAINER_NAME;
use crate::containers::signals::{ProcessEvent, SignalCatcher};
use crate::containers::spec::Process;
use crate::containers::state::GuestProcess;
use crate::containers::{console, exit_status, threads};
use crate::{Child, Remote, Vm};

/// How long a guest has to act on SIGKILL and write back its page cache.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

struct Server {
    /// `None` once the init process has exited.
    vm: RwLock<Option<Vm>>,
    init: Remote,
}

/// Serves until `init` exits, shuts the VM down, and returns the exit status.
pub fn serve(
    listener: UnixListener,
    vm: Vm,
    mut init: Child,
    signals: SignalCatcher,
) -> Result<u8> {
    let remote = init.remote();
    // The terminal may have been resized during the boot.
    ProcessEvent::from_signal(SIGWINCH).deliver(&remote);
    signals.forward(move |signal| ProcessEvent::from_signal(signal).deliver(&remote))?;

    let server = Arc::new(Server { vm: RwLock::new(Some(vm)), init: init.remote() });
    let acceptor = server.clone();
    threads::spawn("listener", move || acceptor.accept(listener))?;

    let status = exit_status::from_wait_status(init.wait()?);
    let vm = server.vm.write().take();
    if let Some(vm) = vm {
        vm.shutdown()?;
    }
    Ok(status)
}

impl Server {
    fn vm(&self) -> Result<MappedRwLockReadGuard<'_, Vm>> {
        let vm = RwLockReadGuard::try_map(self.vm.read(), Option::as_ref);
        vm.ok().context("container not running")
    }

    fn accept(self: Arc<Self>, listener: UnixListener) {
        for socket in listener.incoming().flatten() {
            let mut client = Channel::new(socket);
            let server = self.clone();
            let spawned = client.try_clone().map_err(Into::into).and_then(|mut client| {
                threads::spawn("request", move || {
                    if let Some(request) = client.receive() {
                        server.handle(request, client);
                    }
                })
            });
            // At a thread limit `kill` must still work. Only `exec` would block this thread for long.
            if let Err(error) = spawned {
                match client.receive() {
                    Some(Request::Exec(_)) => client.reply::<()>(Err(&error)),
                    Some(request) => self.handle(request, client),
                    None => {}
                }
            }
        }
    }

    fn handle(&self, request: Request, client: Channel) {
        let result = match request {
            Request::Exec(process) => return self.exec(&process, client),
            Request::Processes => return client.reply(self.processes().as_ref()),
            Request::Start => Err(anyhow!("the container has started already")),
            Request::Pause => self.vm().and_then(|vm| Ok(vm.pause()?)),
            Request::Resume => self.vm().and_then(|vm| Ok(vm.resume()?)),
            Request::Signal { number, to_group } => self.signal(number, to_group),
        };
        client.reply(result.as_ref());
    }

    fn signal(&self, number: i32, to_group: bool) -> Result<()> {
        if number == SIGKILL {
            let timer = threads::spawn("kill-timeout", || {
                thread::sleep(KILL_TIMEOUT);
                process::exit(exit_status::KILLED.into())
            });
            if let Err(error) = timer {
                tracing::warn!("SIGKILL has no timeout: {error:#}");
            }
            self.vm()?.resume()?;
        }
        ensure!(!self.init.has_exited(), "container not running");
        if to_group {
            self.init.signal_group(number);
        } else {
            self.init.signal(number);
        }
        Ok(())
    }

    fn processes(&self) -> Result<Vec<GuestProcess>> {
        let convert = |process: crate::Process| GuestProcess {
            pid: process.id,
            uid: process.user,
            command: process.command,
        };
        Ok(self.vm()?.processes()?.into_iter().map(convert).collect())
    }

    /// The monitor's side of [`Request::Exec`].
    fn exec(&self, process: &Process, proxy: Channel) {
        proxy.reply(Ok(()));
        let spawned = self.spawn(process, &proxy);
        proxy.reply(spawned.as_ref().map(drop));
        if let Ok(mut child) = spawned {
            let status = child.wait().map(exit_status::from_wait_status);
            proxy.reply(status.map_err(Into::into).as_ref());
        }
    }

    fn spawn(&self, process: &Process, proxy: &Channel) -> Result<Child> {
        let [stdin, stdout, stderr] = proxy.receive_stdio()?;
        let mut events = proxy.try_clone()?;
        let mut command = process.to_command()?;
        if process.terminal {
            let (rows, columns) = console::window_size(&stdout);
            command.terminal(rows, columns);
        }
        command.in_container(CONTAINER_NAME).stdin(stdin).stdout(stdout).stderr(stderr);
        let child = command.spawn(&*self.vm()?)?;

        let remote = child.remote();
        let forwarding = threads::spawn("exec", move || {
            while let Some(event) = events.receive::<ProcessEvent>() {
                event.deliver(&remote);
            }
            // Either the proxy was killed, or the process has exited already.
            remote.signal(SIGKILL);
        });
        forwarding.inspect_err(|_| child.remote().signal(SIGKILL))?;
        Ok(child)
    }
}
