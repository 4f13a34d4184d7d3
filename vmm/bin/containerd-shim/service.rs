//! The task API.

use std::collections::BTreeMap;
use std::sync::Arc;

use containerd_shim::api::{self, Empty, Status};
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::events::task::{TaskDelete, TaskExecAdded, TaskPaused, TaskResumed};
use containerd_shim::protos::ttrpc::{self, Code};
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{ExitSignal, TtrpcContext, TtrpcResult as Result, util};
use parking_lot::{Mutex, RwLock};
use ringlet::containers::Runtime;
use rustix::process::{Pid, Signal, kill_process};

use crate::events::Events;
use crate::helper::Helper;
use crate::metrics;
use crate::process::{Exit, Process};
use crate::stdio::Paths;
use crate::task::Task;

pub struct Service {
    helper: Helper,
    events: Events,
    exit: Arc<ExitSignal>,
    tasks: Mutex<BTreeMap<String, Arc<Task>>>,
    /// Shared while tasks are being created, so that a shutdown doesn't overlook them.
    creating: RwLock<()>,
}

fn status(code: Code, message: impl ToString) -> ttrpc::Error {
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, message))
}

fn failure(error: impl Into<anyhow::Error>) -> ttrpc::Error {
    let message = ringlet_program::log::explain(&error.into());
    // Clients take NOT_FOUND to mean that a process has finished.
    let has_finished = message.starts_with("container not running");
    status(if has_finished { Code::NOT_FOUND } else { Code::UNKNOWN }, message)
}

impl Service {
    pub fn new(helper: Helper, publisher: RemotePublisher, exit: Arc<ExitSignal>) -> Self {
        let events = Events::start(publisher, helper.namespace.clone());
        Self { helper, events, exit, tasks: Mutex::default(), creating: RwLock::new(()) }
    }

    fn runtime(&self) -> Result<Runtime> {
        self.helper.runtime().map_err(failure)
    }

    fn task(&self, id: &str) -> Result<Arc<Task>> {
        let task = self.tasks.lock().get(id).cloned();
        task.ok_or_else(|| status(Code::NOT_FOUND, format!("there is no task {id}")))
    }

    /// Without an `exec_id`, this is the init process.
    fn process(&self, id: &str, exec_id: &str) -> Result<(Arc<Task>, Arc<Process>)> {
        let task = self.task(id)?;
        let process = match exec_id {
            "" => Some(task.init.clone()),
            _ => task.execs.lock().get(exec_id).map(|(process, _)| process.clone()),
        };
        let missing = || status(Code::NOT_FOUND, format!("there is no exec {exec_id}"));
        Ok((task, process.ok_or_else(missing)?))
    }
}

impl containerd_shim::Task for Service {
    fn create(
        &self,
        _: &TtrpcContext,
        request: api::CreateTaskRequest,
    ) -> Result<api::CreateTaskResponse> {
        let _creating = self.creating.read();
        let id = request.id.clone();
        if self.task(&id).is_ok() {
            return Err(status(Code::ALREADY_EXISTS, format!("the task {id} exists already")));
        }
        let task = Task::create(request, &self.helper, &self.events).map_err(failure)?;
        let pid = task.init.pid();
        self.tasks.lock().insert(id, task.into());
        Ok(api::CreateTaskResponse { pid, ..Default::default() })
    }

    fn start(&self, _: &TtrpcContext, request: api::StartRequest) -> Result<api::StartResponse> {
        let (task, _) = self.process(&request.id, &request.exec_id)?;
        let started = match &*request.exec_id {
            "" => task.start(&self.helper, &self.events),
            exec_id => task.start_exec(exec_id, &self.helper, &self.events),
        };
        Ok(api::StartResponse { pid: started.map_err(failure)?, ..Default::default() })
    }

    fn exec(&self, _: &TtrpcContext, request: api::ExecProcessRequest) -> Result<Empty> {
        let api::ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } =
            request;
        let task = self.task(&id)?;
        let mut execs = task.execs.lock();
        if execs.contains_key(&exec_id) {
            return Err(status(Code::ALREADY_EXISTS, format!("the exec {exec_id} exists already")));
        }
        let process = Process::new(&id, &exec_id, Paths { stdin, stdout, stderr, terminal });
        execs.insert(exec_id.clone(), (process, spec.unwrap_or_default().value));
        self.events.send(TaskExecAdded { container_id: id, exec_id, ..Default::default() });
        Ok(Empty::new())
    }

    fn state(&self, _: &TtrpcContext, request: api::StateRequest) -> Result<api::StateResponse> {
        let (task, process) = self.process(&request.id, &request.exec_id)?;
        let status = task.status_of(&process).into();
        let Paths { stdin, stdout, stderr, terminal } = process.paths.clone();
        let exit = process.exit.get().cloned();
        Ok(api::StateResponse {
            id: process.id.clone(),
            exec_id: request.exec_id,
            bundle: task.bundle.to_string_lossy().into(),
            pid: process.pid(),
            status,
            stdin,
            stdout,
            stderr,
            terminal,
            exit_status: exit.as_ref().map_or(0, |exit| exit.status),
            exited_at: exit.map(|exit| exit.time).into(),
            ..Default::default()
        })
    }

    fn wait(&self, _: &TtrpcContext, request: api::WaitRequest) -> Result<api::WaitResponse> {
        let (_, process) = self.process(&request.id, &request.exec_id)?;
        let Exit { status, time } = process.exit.wait().clone();
        Ok(api::WaitResponse {
            exit_status: status,
            exited_at: Some(time).into(),
            ..Default::default()
        })
    }

    fn kill(&self, _: &TtrpcContext, request: api::KillRequest) -> Result<Empty> {
        let (_, process) = self.process(&request.id, &request.exec_id)?;
        let signal = request.signal as i32;
        if process.exit.get().is_some() {
            return Err(status(Code::NOT_FOUND, "process already finished"));
        } else if request.exec_id.is_empty() {
            self.runtime()?.kill(&request.id, signal, request.all).map_err(failure)?;
            return Ok(Empty::new());
        }
        let pid = Pid::from_raw(process.pid() as i32);
        let pid =
            pid.ok_or_else(|| status(Code::FAILED_PRECONDITION, "the exec has yet to start"))?;
        let signal = Signal::from_named_raw(signal);
        let signal =
            signal.ok_or_else(|| status(Code::INVALID_ARGUMENT, "an exec takes no such signal"))?;
        kill_process(pid, signal)
            .map_err(|_| status(Code::NOT_FOUND, "process already finished"))?;
        Ok(Empty::new())
    }

    fn delete(&self, _: &TtrpcContext, request: api::DeleteRequest) -> Result<api::DeleteResponse> {
        let api::DeleteRequest { id, exec_id, .. } = request;
        let (task, process) = self.process(&id, &exec_id)?;
        if matches!(task.status_of(&process), Status::RUNNING | Status::PAUSED) {
            return Err(status(Code::FAILED_PRECONDITION, "the process still runs; kill it first"));
        }
        if exec_id.is_empty() {
            task.delete(&self.helper).map_err(failure)?;
        } else {
            task.execs.lock().remove(&exec_id);
            process.abandon();
        }
        let Exit { status: exit_status, time } = process.exit.wait().clone();
        let pid = process.pid();
        if exec_id.is_empty() && self.tasks.lock().remove(&id).is_some() {
            let exited_at = Some(time.clone()).into();
            self.events.send(TaskDelete {
                container_id: id,
                pid,
                exit_status,
                exited_at,
                ..Default::default()
            });
        }
        Ok(api::DeleteResponse {
            pid,
            exit_status,
            exited_at: Some(time).into(),
            ..Default::default()
        })
    }

    fn pids(&self, _: &TtrpcContext, request: api::PidsRequest) -> Result<api::PidsResponse> {
        self.task(&request.id)?;
        let pids = self.helper.proxies(request.id).map_err(failure)?;
        let describe = |pid: i32| ProcessInfo { pid: pid as u32, ..Default::default() };
        let processes = pids.into_iter().map(describe).collect();
        Ok(api::PidsResponse { processes, ..Default::default() })
    }

    fn pause(&self, _: &TtrpcContext, request: api::PauseRequest) -> Result<Empty> {
        let task = self.task(&request.id)?;
        self.runtime()?.pause(&request.id).map_err(failure)?;
        *task.status.lock() = Status::PAUSED;
        self.events.send(TaskPaused { container_id: request.id, ..Default::default() });
        Ok(Empty::new())
    }

    fn resume(&self, _: &TtrpcContext, request: api::ResumeRequest) -> Result<Empty> {
        let task = self.task(&request.id)?;
        self.runtime()?.resume(&request.id).map_err(failure)?;
        *task.status.lock() = Status::RUNNING;
        self.events.send(TaskResumed { container_id: request.id, ..Default::default() });
        Ok(Empty::new())
    }

    fn resize_pty(&self, _: &TtrpcContext, request: api::ResizePtyRequest) -> Result<Empty> {
        let (_, process) = self.process(&request.id, &request.exec_id)?;
        process.resize(request.height as u16, request.width as u16).map_err(failure)?;
        Ok(Empty::new())
    }

    fn close_io(&self, _: &TtrpcContext, request: api::CloseIORequest) -> Result<Empty> {
        let (_, process) = self.process(&request.id, &request.exec_id)?;
        if request.stdin {
            process.close_stdin();
        }
        Ok(Empty::new())
    }

    fn update(&self, _: &TtrpcContext, request: api::UpdateTaskRequest) -> Result<Empty> {
        self.task(&request.id)?;
        self.runtime()?.update(&request.id, &request.resources.value).map_err(failure)?;
        Ok(Empty::new())
    }

    fn stats(&self, _: &TtrpcContext, request: api::StatsRequest) -> Result<api::StatsResponse> {
        self.task(&request.id)?;
        let stats = self.runtime()?.stats(&request.id).map_err(failure)?;
        let stats = Some(util::convert_to_any(Box::new(metrics::of(&stats)))?).into();
        Ok(api::StatsResponse { stats, ..Default::default() })
    }

    fn connect(
        &self,
        _: &TtrpcContext,
        request: api::ConnectRequest,
    ) -> Result<api::ConnectResponse> {
        Ok(api::ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.task(&request.id).map_or(0, |task| task.init.pid()),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    fn shutdown(&self, _: &TtrpcContext, _: api::ShutdownRequest) -> Result<Empty> {
        if self.creating.try_write().is_some_and(|_| self.tasks.lock().is_empty()) {
            self.events.flush();
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}
