//! The process that has a container's VM.

use std::io::{self, ErrorKind};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, anyhow, bail};
use libc::{SIGKILL, SIGWINCH};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use ringlet::{Child, Remote, Vm};
use rustix::event::{PollFd, PollFlags, poll};

use crate::fork::{OWN_FAILURE, spawn_thread};
use crate::guest::{CONTAINER, Plan};
use crate::handles::Handles;
use crate::link::{Link, Request};
use crate::process::{Process, code, status_for};
use crate::proxy::{Disguise, FirstProxy};
use crate::signals::{Catcher, Notice};
use crate::spec::Spec;
use crate::store::Store;
use crate::{console, hooks, log, namespaces};

/// How long a guest has to act on SIGKILL and write its files out.
const LAST_CALL: Duration = Duration::from_secs(10);
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Monitor<'a> {
    pub store: &'a Store,
    pub id: &'a str,
    pub spec: &'a Spec,
    pub handles: &'a Handles,
    pub listener: UnixListener,
}

/// Tells whoever waits at the `link` how a step went. That one reports a failure.
fn step<T>(link: &Link, outcome: Result<T>) -> Option<T> {
    link.reply(outcome.as_ref().map(drop));
    outcome.ok()
}

impl Monitor<'_> {
    pub fn run(self, mut plan: Plan, mut creator: Link) -> Result<u8> {
        let (spec, disguise) = (self.spec, Disguise::new(&self.spec.process));
        ringlet_program::raise_fd_limit();
        // The proxy inherits the cgroup in which the creator puts this process.
        let Some(()) = creator.receive() else { return Ok(OWN_FAILURE) };
        let proxy = (self.handles.take_over(&spec.process))
            .and_then(|()| namespaces::enter(spec))
            .and_then(|()| FirstProxy::spawn(spec, disguise));
        creator.reply(proxy.as_ref().map(|proxy| proxy.pid));
        let Ok(mut proxy) = proxy else { return Ok(OWN_FAILURE) };

        let Some(()) = creator.receive() else { return Ok(OWN_FAILURE) };
        let gathered = self.store.open(self.id).and_then(|container| {
            hooks::require("createContainer", &spec.hooks.create_container, &container.state())?;
            let stage = container.stage();
            plan.gather(spec, &stage)?;
            proxy.enter(spec, &stage).map(|()| stage)
        });
        let Some(stage) = step(&creator, gathered) else { return Ok(OWN_FAILURE) };
        drop(creator);
        proxy.status = self.run_container(plan, &stage, &mut proxy.link)?;
        Ok(proxy.status)
    }

    fn run_container(self, mut plan: Plan, stage: &Path, proxy: &mut Link) -> Result<u8> {
        let spec = self.spec;
        let starter =
            match self.await_request(proxy, |request| matches!(request, Request::Start))? {
                Continue(starter) => starter,
                Break(signal) => return Ok(status_for(signal)),
            };
        if spec.holds_a_pod() {
            starter.reply(Ok([(); 0]));
            starter.reply(Ok(()));
            let is_signal = |request: &_| matches!(request, Request::Signal { number: 1.., .. });
            if let Continue(killer) = self.await_request(proxy, is_signal)? {
                killer.reply(Ok(()));
            }
            return Ok(0);
        }
        let catcher = Catcher::new()?;
        let prepared = plan.prepare(spec, stage, |interfaces| starter.reply(Ok(interfaces)));
        let started = prepared.and_then(|prepared| {
            // No thread may start before the sandbox is on.
            take_signals(proxy.try_clone()?)?;
            let vm = prepared.start()?;
            if spec.process.terminal {
                let (rows, columns) = console::size(io::stdout());
                plan.command.terminal(rows, columns);
            }
            match plan.command.spawn(&vm) {
                // Engines tell these causes apart only by the status.
                Err(error @ ringlet::Error::Spawn { .. }) => Ok((vm, Err(error))),
                child => Ok((vm, Ok(child?))),
            }
        });
        let Some((vm, child)) = step(&starter, started) else { return Ok(OWN_FAILURE) };
        drop(starter);
        child.map_or_else(|error| Ok(explain(error)), |child| self.serve(vm, child, catcher))
    }

    /// Breaks with the signal's number if the proxy gets one first.
    fn await_request(
        &self,
        proxy: &mut Link,
        is_awaited: fn(&Request) -> bool,
    ) -> Result<ControlFlow<i32, Link>> {
        loop {
            let mut sockets = [
                PollFd::new(proxy.socket(), PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut sockets, None))?;
            if !sockets[0].revents().is_empty() {
                return Ok(Break(proxy.receive().unwrap_or(SIGKILL)));
            }
            let mut link = Link::new(self.listener.accept()?.0);
            match link.receive() {
                Some(request) if is_awaited(&request) => return Ok(Continue(link)),
                _ => link.reply::<()>(Err(&anyhow!("container {} has no VM", self.id))),
            }
        }
    }

    fn serve(self, vm: Vm, mut child: Child, catcher: Catcher) -> Result<u8> {
        let guest = Arc::new(Guest { vm: Some(vm).into(), command: child.remote() });
        let (command, served) = (child.remote(), guest.clone());
        // The terminal may have changed during the boot.
        Notice::of(SIGWINCH).give(&command);
        catcher.forward(move |signal| Notice::of(signal).give(&command))?;
        spawn_thread("listener", move || {
            for socket in self.listener.incoming().flatten() {
                let Ok(spare) = socket.try_clone() else { continue };
                let guest = served.clone();
                let answer = move || guest.answer(Link::new(socket), None);
                if let Err(error) = spawn_thread("request", answer) {
                    served.answer(Link::new(spare), Some(error));
                }
            }
        })?;
        let status = code(child.wait()?);
        let vm = guest.vm.write().take();
        vm.map(Vm::shutdown).transpose()?;
        Ok(status)
    }
}

/// Treats each signal to the `proxy` as one to this process, and ends if the proxy is killed.
fn take_signals(mut proxy: Link) -> Result<()> {
    let take = move || {
        while let Some(signal) = proxy.receive() {
            drop(signal_hook::low_level::raise(signal));
        }
        process::exit(status_for(SIGKILL).into())
    };
    spawn_thread("proxy", take)
}

fn explain(error: ringlet::Error) -> u8 {
    let is_missing = matches!(&error, ringlet::Error::Spawn { source, .. } if source.kind() == ErrorKind::NotFound);
    log::fail(&error.into());
    if is_missing { NOT_FOUND } else { CANNOT_EXECUTE }
}

struct Guest {
    vm: RwLock<Option<Vm>>,
    command: Remote,
}

impl Guest {
    fn vm(&self) -> Result<MappedRwLockReadGuard<'_, Vm>> {
        RwLockReadGuard::try_map(self.vm.read(), Option::as_ref)
            .ok()
            .context("container not running")
    }

    /// `no_thread` is the reason why the request has no thread of its own. Only `exec` needs one.
    fn answer(&self, mut link: Link, no_thread: Option<anyhow::Error>) {
        let Some(request) = link.receive() else { return };
        if let (Request::Exec(_), Some(error)) = (&request, &no_thread) {
            return link.reply::<()>(Err(error));
        }
        let outcome = match request {
            Request::Exec(process) => return drop(self.exec(&process, link)),
            Request::Processes => return link.reply(self.processes().as_ref()),
            Request::Start => Err(anyhow!("the container has started already")),
            Request::Pause => self.vm().and_then(|vm| Ok(vm.pause()?)),
            Request::Resume => self.vm().and_then(|vm| Ok(vm.resume()?)),
            Request::Signal { number, to_group } => self.signal(number, to_group),
        };
        link.reply(outcome.as_ref());
    }

    fn signal(&self, number: i32, to_group: bool) -> Result<()> {
        if number == SIGKILL {
            let timer = spawn_thread("kill-timeout", || {
                thread::sleep(LAST_CALL);
                process::exit(status_for(SIGKILL).into())
            });
            if let Err(error) = timer {
                tracing::warn!("SIGKILL has no timeout: {error:#}");
            }
            self.vm()?.resume()?;
        }
        if self.command.has_exited() {
            bail!("container not running");
        }
        if to_group {
            self.command.signal_group(number)
        } else {
            self.command.signal(number)
        }
        Ok(())
    }

    fn processes(&self) -> Result<String> {
        let row = |it: ringlet::Process| format!("\n{:<8} {:<7} {}", it.user, it.id, it.command);
        let rows: String = self.vm()?.processes()?.into_iter().map(row).collect();
        Ok(format!("UID      PID     CMD{rows}"))
    }

    fn exec(&self, process: &Process, mut link: Link) -> Result<()> {
        link.reply(Ok(()));
        let started = link.receive_streams().and_then(|[stdin, stdout, stderr]| {
            let (mut command, (rows, columns)) = (process.to_command()?, console::size(&stdout));
            if process.terminal {
                command.terminal(rows, columns);
            }
            Ok(command
                .in_container(CONTAINER)
                .stdin(stdin)
                .stdout(stdout)
                .stderr(stderr)
                .spawn(&*self.vm()?)?)
        });
        let sender = link.try_clone()?;
        let started = started.and_then(|child| {
            let command = child.remote();
            let forwarding = spawn_thread("exec", move || {
                while let Some(notice) = link.receive::<Notice>() {
                    notice.give(&command);
                }
                // Its proxy has been killed, or has exited after it.
                command.signal(SIGKILL);
            });
            forwarding.inspect_err(|_| child.remote().signal(SIGKILL)).map(|()| child)
        });
        sender.reply(started.as_ref().map(drop));
        let mut child = started?;
        sender.reply(child.wait().map(code).map_err(Into::into).as_ref());
        Ok(())
    }
}
