//! A task: containerd's word for a container that has been created, with its processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::{CreateTaskRequest, Status};
use containerd_shim::mount::mount_rootfs;
use containerd_shim::protos::events::task::{
    TaskCreate, TaskExecStarted, TaskIO, TaskOOM, TaskStart,
};
use parking_lot::Mutex;

use crate::events::Events;
use crate::helper::{Helper, Job};
use crate::process::Process;
use crate::stdio::Paths;

pub struct Task {
    pub bundle: PathBuf,
    pub init: Arc<Process>,
    /// The init process's status until it exits.
    pub status: Mutex<Status>,
    /// By ID.
    pub execs: Mutex<BTreeMap<String, Exec>>,
}

/// A process, and its JSON in the form of `config.json`'s `process`.
type Exec = (Arc<Process>, Vec<u8>);

impl Task {
    pub fn create(request: CreateTaskRequest, helper: &Helper, events: &Events) -> Result<Self> {
        let CreateTaskRequest { id, bundle, rootfs, terminal, stdin, stdout, stderr, .. } = request;
        ensure!(request.checkpoint.is_empty(), "Ringlet can't restore a container's checkpoint");
        let io = TaskIO { stdin, stdout, stderr, terminal, ..Default::default() };
        let TaskIO { stdin, stdout, stderr, .. } = io.clone();
        let task = Self {
            bundle: bundle.clone().into(),
            init: Process::new(&id, &id, Paths { stdin, stdout, stderr, terminal }),
            status: Mutex::new(Status::CREATED),
            execs: Mutex::default(),
        };
        let create = || {
            let _starting = task.init.starting.lock();
            let root = task.bundle.join("rootfs");
            for mount in &rootfs {
                let target = root.join(mount.target.trim_start_matches('/'));
                fs::create_dir_all(&target)?;
                mount_rootfs(Some(&mount.type_), Some(&mount.source), &mount.options, target)
                    .context("can't mount the container's root")?;
            }
            let pid = task.init.spawn(helper, events, |_, handover| {
                Ok(Job::Create { id: id.clone(), bundle: task.bundle.clone(), handover })
            })?;
            task.report_oom_kills(helper, events)?;
            let io = Some(io).into();
            events.send(TaskCreate {
                container_id: id.clone(),
                bundle,
                rootfs,
                io,
                pid,
                ..Default::default()
            });
            anyhow::Ok(())
        };
        if let Err(error) = create() {
            task.delete(helper)?;
            return Err(error);
        }
        Ok(task)
    }

    fn id(&self) -> String {
        self.init.id.clone()
    }

    fn report_oom_kills(&self, helper: &Helper, events: &Events) -> Result<()> {
        let kills = helper.runtime()?.oom_kills(&self.id())?;
        let event = TaskOOM { container_id: self.id(), ..Default::default() };
        let events = events.clone();
        let watcher =
            thread::Builder::new().spawn(move || kills.for_each(|_| events.send(event.clone())))?;
        self.init.companions.lock().push(watcher);
        Ok(())
    }

    pub fn start(&self, helper: &Helper, events: &Events) -> Result<u32> {
        let _starting = self.init.starting.lock();
        helper.run(&Job::Start { id: self.id() }, None)?;
        *self.status.lock() = Status::RUNNING;
        let pid = self.init.pid();
        events.send(TaskStart { container_id: self.id(), pid, ..Default::default() });
        Ok(pid)
    }

    pub fn start_exec(&self, exec_id: &str, helper: &Helper, events: &Events) -> Result<u32> {
        let (process, spec) =
            self.execs.lock().get(exec_id).cloned().context("it has been deleted")?;
        let _starting = process.starting.lock();
        ensure!(process.pid.get().is_none(), "the exec {exec_id} has started already");
        let spawned = process.spawn(helper, events, |directory, handover| {
            let process_file = directory.join("process.json");
            fs::write(&process_file, spec)?;
            Ok(Job::Exec { id: self.id(), process_file, handover })
        });
        let pid = spawned.inspect_err(|_| process.abandon())?;
        let exec_id = exec_id.into();
        events.send(TaskExecStarted {
            container_id: self.id(),
            exec_id,
            pid,
            ..Default::default()
        });
        Ok(pid)
    }

    pub fn status_of(&self, process: &Process) -> Status {
        let is_init = std::ptr::eq(process, &*self.init);
        match *self.status.lock() {
            _ if process.exit.get().is_some() => Status::STOPPED,
            _ if process.pid.get().is_none() => Status::CREATED,
            status if is_init || status == Status::PAUSED => status,
            _ => Status::RUNNING,
        }
    }

    /// Kills whatever still runs.
    pub fn delete(&self, helper: &Helper) -> Result<()> {
        helper.run(&Job::Delete { id: self.id(), bundle: self.bundle.clone() }, None)?;
        self.execs.lock().values().for_each(|(process, _)| process.abandon());
        Ok(())
    }
}
