//! Runs the processes of a pod's containers, and watches them for OOM kills.

use std::io::ErrorKind;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, ensure};

use super::requests::{CannotExecute, Launch, SharedDisk};
use super::server::Server;
use crate::containers::channel::Channel;
use crate::containers::exit_status::{self, CANNOT_EXECUTE, NOT_FOUND};
use crate::containers::signals::ProcessEvent;
use crate::containers::{console, stats, threads};
use crate::{Child, Disk};

impl Server {
    /// Serves [`Request::Launch`](super::Request::Launch).
    pub(super) fn launch(&'static self, name: &str, launch: Launch, mut client: Channel) {
        let is_init = launch.container.is_some();
        let spawned = self.spawn(name, launch, &mut client);
        let mut child = match spawned {
            Ok(Ok(child)) => child,
            Ok(Err(failure)) => return client.reply(Ok(Some(failure))),
            Err(error) => return client.reply::<()>(Err(&error)),
        };
        // Closes once each watcher has reported the last OOM kill.
        let (watching, watchers_done) = mpsc::channel::<()>();
        let finish_start = || {
            forward_events(&child, client.try_clone()?)?;
            if is_init {
                self.adopt_init(name, &child, client.try_clone()?, &watching)?;
            }
            anyhow::Ok(None::<CannotExecute>)
        };
        let started = finish_start();
        client.reply(started.as_ref());
        if started.is_err() {
            child.kill();
        }
        // The first container is the sandbox, and the second has the workload.
        if is_init
            && self.inits.fetch_add(1, Relaxed) == 1
            && self.boot.lock().has_small_pages
            && let Err(error) = self.turn_to_huge_pages()
        {
            tracing::warn!("{error:#}");
        }
        let status = child.wait().map(exit_status::from_wait_status);
        drop(watching);
        let _ = watchers_done.recv();
        client.reply(status.map_err(Into::into).as_ref());
    }

    fn wait_until_ready(&self) -> Result<()> {
        self.started.wait().clone().map_err(anyhow::Error::msg)?;
        let set_up = || self.boot.lock().set_up_network().map_err(|error| format!("{error:#}"));
        self.ready.get_or_init(set_up).clone().map_err(anyhow::Error::msg)
    }

    fn spawn(
        &self,
        name: &str,
        Launch { process, container, disks }: Launch,
        client: &mut Channel,
    ) -> Result<Result<Child, CannotExecute>> {
        let mut fds = client.take_fds().into_iter();
        let mut next_fd = || fds.next().context("the command's files didn't arrive");
        let [stdin, stdout, stderr] = [next_fd()?, next_fd()?, next_fd()?];
        self.wait_until_ready()?;
        if container.is_some() {
            self.fit()?;
        }
        for disk in disks {
            let context = || format!("can't give the VM the block device {}", disk.serial);
            self.add_disk(&disk, next_fd()?).with_context(context)?;
        }

        let mut command = process.to_command()?;
        if process.terminal {
            let (rows, columns) = console::window_size(&stdout);
            command.terminal(rows, columns);
        }
        match container {
            Some(mut container) => {
                for (file, value) in mem::take(&mut self.members.lock().get(name)?.pending_limits) {
                    container = container.limit(file, value);
                }
                command.in_new_container(container)
            }
            None => command.in_container(name),
        };
        let error = match command.stdin(stdin).stdout(stdout).stderr(stderr).spawn(&*self.vm()?) {
            Ok(child) => return Ok(Ok(child)),
            Err(error) => error,
        };
        let status = match &error {
            crate::Error::Spawn { source, .. } if source.kind() == ErrorKind::NotFound => NOT_FOUND,
            crate::Error::Spawn { .. } => CANNOT_EXECUTE,
            _ => return Err(error.into()),
        };
        Ok(Err((status, format!("{:#}", anyhow!(error)))))
    }

    /// A disk stays until the pod ends, and its containers share it.
    fn add_disk(&self, SharedDisk { serial, is_writable }: &SharedDisk, fd: OwnedFd) -> Result<()> {
        let mut disks = self.disks.lock();
        if let Some(&can_write) = disks.get(serial) {
            ensure!(can_write || !is_writable, "an earlier container of the pod has it read-only");
            return Ok(());
        }
        let disk = Disk::from_fd(fd).serial(serial).read_only(!is_writable);
        self.vm()?.add_permanent_disk(disk.direct(true).force_raw(true))?;
        disks.insert(serial.clone(), *is_writable);
        Ok(())
    }

    fn adopt_init(
        &'static self,
        name: &str,
        init: &Child,
        monitor: Channel,
        watching: &mpsc::Sender<()>,
    ) -> Result<()> {
        let mut members = self.members.lock();
        let member = members.get(name)?;
        member.init = Some((init.remote(), monitor));
        let limits = mem::take(&mut member.pending_limits);
        let watchers = mem::take(&mut member.pending_watchers);
        drop(members);
        // These came while the process was starting.
        for (file, value) in limits {
            self.vm()?.cgroup(name).write(&file, &value)?;
        }
        for client in watchers {
            let name = name.to_owned();
            let watching = watching.clone();
            threads::spawn("oom-kills", move || {
                self.report_oom_kills(&name, &client);
                drop(watching);
            })?;
        }
        Ok(())
    }

    /// Serves [`Request::WatchOomKills`](super::Request::WatchOomKills).
    pub(super) fn watch_oom_kills(&self, name: &str, client: Channel) {
        let mut members = self.members.lock();
        let member = members.get(name);
        client.reply(member.as_ref().map(drop));
        match member {
            Ok(member) if member.init.is_none() => member.pending_watchers.push(client),
            Ok(_) => {
                drop(members);
                self.report_oom_kills(name, &client);
            }
            Err(_) => {}
        }
    }

    fn report_oom_kills(&self, name: &str, client: &Channel) {
        let Ok(changes) = self.vm().and_then(|vm| Ok(vm.cgroup(name).watch("memory.events")?))
        else {
            return;
        };
        let mut reported = 0;
        for text in changes {
            let kills = stats::field(&text, "oom_kill").unwrap_or(0);
            if kills > reported && client.send(&kills).is_err() {
                return;
            }
            reported = reported.max(kills);
        }
    }
}

/// Passes the client's signals and resizes on to the process, and kills that when the client goes.
fn forward_events(child: &Child, mut client: Channel) -> Result<()> {
    let remote = child.remote();
    threads::spawn("events", move || {
        while let Some(event) = client.receive::<ProcessEvent>() {
            event.deliver(&remote);
        }
        remote.signal(libc::SIGKILL);
    })
}
