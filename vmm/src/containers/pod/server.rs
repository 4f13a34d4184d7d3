//! Serves a pod's requests. Until the boot, the process must keep to one thread, which the sandbox then
//! confines. After that each request gets a thread of its own.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Context, Result, anyhow};
use libc::SIGKILL;
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use rustix::event::{PollFd, PollFlags, poll};

use super::members::Members;
use super::process::Boot;
use super::requests::Request;
use super::size::{Demand, Resizer, Size};
use crate::containers::channel::Channel;
use crate::containers::state::GuestProcess;
use crate::containers::stats::Stats;
use crate::containers::{exit_status, threads};
use crate::{Endpoint, Vm};

/// How long a guest has to act on SIGKILL and write back its page cache.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_CHECK_INTERVAL: Duration = Duration::from_millis(5);

pub struct Server {
    size: Size,
    pub(super) resizer: Mutex<Resizer>,
    pub(super) boot: Mutex<Boot>,
    /// Set at the first launch: whether the VM has started.
    pub(super) started: OnceLock<Result<(), String>>,
    /// Whether the guest's network has been set up too.
    pub(super) ready: OnceLock<Result<(), String>>,
    vm: RwLock<Option<Vm>>,
    pub(super) members: Mutex<Members>,
    /// How many containers have started.
    pub(super) inits: AtomicU64,
    /// Whether each disk is writable, by serial.
    pub(super) disks: Mutex<BTreeMap<String, bool>>,
}

/// Serves until the last container has left, and then exits. The `first` client is about to join.
pub fn serve(listener: UnixListener, first: Channel, boot: Boot, size: Size) -> Result<u8> {
    let server: &Server = Box::leak(Box::new(Server {
        resizer: Mutex::new(Resizer::new(size.clone())),
        size,
        boot: Mutex::new(boot),
        started: OnceLock::new(),
        ready: OnceLock::new(),
        vm: RwLock::new(None),
        members: Mutex::default(),
        inits: AtomicU64::new(0),
        disks: Mutex::default(),
    }));
    // Each container's name, and the connection that closes if its monitor dies.
    let mut memberships = Vec::from_iter(server.accept(first));
    if memberships.is_empty() {
        return Ok(exit_status::RUNTIME_FAILURE);
    }
    loop {
        let mut fds = vec![PollFd::new(&listener, PollFlags::IN)];
        fds.extend(
            memberships.iter().map(|(_, monitor)| PollFd::new(monitor.socket(), PollFlags::IN)),
        );
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        match fds.iter().rposition(|fd| !fd.revents().is_empty()) {
            Some(0) | None => {
                if let Ok((socket, _)) = listener.accept() {
                    memberships.extend(server.accept(Channel::new(socket)));
                }
            }
            Some(index) => {
                let (name, monitor) = memberships.swap_remove(index - 1);
                server.dispatch(Request::Leave { name, is_forced: false }, monitor);
            }
        }
    }
}

impl Server {
    pub(super) fn vm(&self) -> Result<MappedRwLockReadGuard<'_, Vm>> {
        let vm = RwLockReadGuard::try_map(self.vm.read(), Option::as_ref);
        vm.ok().context("container not running")
    }

    /// Returns the name and the connection of a container that has joined.
    fn accept(&'static self, mut client: Channel) -> Option<(String, Channel)> {
        let request = client.receive()?;
        let Request::Join { name, id, demand } = request else {
            if let Request::Launch(..) = request {
                self.started.get_or_init(|| self.start());
            }
            self.dispatch(request, client);
            return None;
        };
        let mut members = self.members.lock();
        // Without a reply, the client waits for the pod's end and then starts another.
        if members.is_closing {
            return None;
        }
        let checked = self.size.check(demand);
        client.reply(checked.as_ref());
        checked.ok()?;
        members.add(name.clone(), id);
        drop(members);
        self.resizer.lock().update(&name, demand);
        Some((name, client))
    }

    fn start(&self) -> Result<(), String> {
        let vm = self.boot.lock().start().map_err(|error| format!("{error:#}"))?;
        *self.vm.write() = Some(vm);
        Ok(())
    }

    /// Gives the VM the size that its containers need now.
    pub(super) fn fit(&self) -> Result<()> {
        let Ok(vm) = self.vm() else { return Ok(()) };
        self.resizer.lock().fit(&vm)
    }

    /// The VM grows before a limit rises, and shrinks only once a limit has fallen.
    fn update_and_fit(&self, name: &str, limits: Vec<(String, String)>, new: Demand) -> Result<()> {
        self.size.check(new)?;
        let larger = self.resizer.lock().demand(name).max(new);
        self.resizer.lock().update(name, larger);
        self.fit()?;
        self.update(name, limits)?;
        self.resizer.lock().update(name, new);
        self.fit()
    }

    fn dispatch(&'static self, request: Request, client: Channel) {
        if self.started.get().is_none() {
            return self.handle(request, client);
        }
        let (sender, receiver) = mpsc::channel();
        let spawned = threads::spawn("request", move || {
            if let Ok((request, client)) = receiver.recv() {
                self.handle(request, client);
            }
        });
        match (spawned, &request) {
            (Ok(()), _) => drop(sender.send((request, client))),
            // At a thread limit `kill` must still work. Only these two would block this thread for long.
            (Err(error), Request::Launch(..) | Request::WatchOomKills(_)) => {
                client.reply::<()>(Err(&error))
            }
            (Err(_), _) => self.handle(request, client),
        }
    }

    fn handle(&'static self, request: Request, client: Channel) {
        let result = match request {
            Request::Join { .. } => return,
            Request::Leave { name, is_forced } => {
                return self.leave(&name, is_forced, Some(&client));
            }
            Request::Launch(name, launch) => return self.launch(&name, *launch, client),
            Request::WatchOomKills(name) => return self.watch_oom_kills(&name, client),
            Request::Processes(name) => return client.reply(self.processes(&name).as_ref()),
            Request::ProcFiles(name) => {
                let files = self.vm().and_then(|vm| Ok(vm.cgroup(name).proc_files()?));
                return client.reply(files.as_ref());
            }
            Request::Stats(name) => return client.reply(self.stats(&name).as_ref()),
            Request::Connect(endpoint) => match self.connect(endpoint, &client) {
                Ok(()) => return,
                failed => failed,
            },
            Request::Signal { name, number, to_group } => self.signal(name, number, to_group),
            Request::Freeze(name, is_frozen) => self.freeze(&name, is_frozen),
            Request::Update { name, limits, demand } => self.update_and_fit(&name, limits, demand),
            Request::AddNic(nic) => {
                self.vm().and_then(|vm| Ok(_ = vm.add_device(nic.to_network())?))
            }
            Request::RemoveNic(tap) => self.vm().and_then(|vm| Ok(vm.remove_device(&tap)?)),
            Request::Forward(endpoint, port) => {
                self.vm().and_then(|vm| Ok(vm.forward(endpoint, port)?))
            }
        };
        client.reply(result.as_ref());
    }

    fn leave(&self, name: &str, is_forced: bool, client: Option<&Channel>) {
        let mut members = self.members.lock();
        let Some(remaining) = members.any_but(name) else {
            members.is_closing = true;
            drop(members);
            self.end(is_forced, client)
        };
        let init = members.remove(name);
        drop(members);
        if let Some(init) = init {
            init.signal(SIGKILL);
            let start = Instant::now();
            while !init.has_exited() && start.elapsed() < KILL_TIMEOUT {
                thread::sleep(EXIT_CHECK_INTERVAL);
            }
        }
        if let Some(client) = client {
            client.reply(Ok(Some(remaining)));
        }
        self.resizer.lock().remove(name);
        if let Err(error) = self.fit() {
            tracing::warn!("{error:#}");
        }
    }

    fn end(&self, is_forced: bool, client: Option<&Channel>) -> ! {
        if is_forced {
            process::exit(exit_status::KILLED.into());
        }
        // Keep the lock, so that a second caller doesn't exit while the guest writes its data back.
        let mut vm = self.vm.write();
        let result = vm.take().map_or(Ok(()), Vm::shutdown).map_err(anyhow::Error::from);
        if let Some(client) = client {
            client.reply(result.as_ref().map(|()| None::<String>));
        }
        process::exit(0)
    }

    fn signal(&'static self, name: String, number: i32, to_group: bool) -> Result<()> {
        let init = self.members.lock().init_of(&name)?;
        if number == SIGKILL {
            let timer = threads::spawn("kill-timeout", move || {
                thread::sleep(KILL_TIMEOUT);
                if self.members.lock().get(&name).is_ok() {
                    self.leave(&name, true, None);
                }
            });
            if let Err(error) = timer {
                tracing::warn!("SIGKILL has no timeout: {error:#}");
            }
        }
        if to_group {
            init.signal_group(number);
        } else {
            init.signal(number);
        }
        Ok(())
    }

    fn freeze(&self, name: &str, is_frozen: bool) -> Result<()> {
        let wanted = u8::from(is_frozen).to_string();
        self.vm()?.cgroup(name).write("cgroup.freeze", &wanted)?;
        let mut events = self.vm()?.cgroup(name).watch("cgroup.events")?;
        let done = events.find(|text| text.contains(&format!("frozen {wanted}")));
        done.map(drop).ok_or_else(|| anyhow!("container not running"))
    }

    fn update(&self, name: &str, mut limits: Vec<(String, String)>) -> Result<()> {
        let mut members = self.members.lock();
        let member = members.get(name)?;
        if member.init.is_none() {
            member.pending_limits.append(&mut limits);
        }
        drop(members);
        for (file, value) in limits {
            self.vm()?.cgroup(name).write(&file, &value)?;
        }
        Ok(())
    }

    fn stats(&self, name: &str) -> Result<Stats> {
        if self.members.lock().get(name)?.init.is_none() {
            return Ok(Stats::default());
        }
        Ok(Stats::new(self.vm()?.cgroup(name).read(&Stats::FILES)?))
    }

    fn processes(&self, name: &str) -> Result<Vec<GuestProcess>> {
        let convert = |process: crate::Process| GuestProcess {
            pid: process.id,
            uid: process.user,
            command: process.command,
        };
        Ok(self.vm()?.cgroup(name).processes()?.into_iter().map(convert).collect())
    }

    fn connect(&self, endpoint: Endpoint, client: &Channel) -> Result<()> {
        let stream = self.vm()?.connect(endpoint)?;
        client.send_with_fds(&Ok::<(), String>(()), &[stream.as_fd()])
    }
}
