//! Runs the operations that fork or run hooks, each in a new process of this program.
//!
//! The runtime forks only a process with one thread, and the shim's reaper would take a hook's status.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use command_fds::{CommandFdExt, FdMapping};
use ringlet::containers::{ExecOptions, ProcessOptions, Runtime, RuntimeOptions};
use ringlet_sys::{inherited_fd, keep_fds_from_children};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use serde::{Deserialize, Serialize};
use tracing_subscriber::fmt::MakeWriter;

/// The helper's first argument. The second is its namespace and its [`Job`], in JSON.
pub const FLAG: &str = "--helper";
const STATE_DIRECTORY: &str = "/run/containerd/ringlet";
/// The helper's standard streams are the container's, so it gets these two beside them.
const REPLY_FD: i32 = 3;
const LOG_FD: i32 = 4;

/// How the shim gets a process's terminal and PID.
#[derive(Deserialize, Serialize)]
pub struct Handover {
    pub console_socket: Option<PathBuf>,
    pub pid_file: PathBuf,
}

#[derive(Deserialize, Serialize)]
pub enum Job {
    Create {
        id: String,
        bundle: PathBuf,
        handover: Handover,
    },
    Start {
        id: String,
    },
    Exec {
        id: String,
        process_file: PathBuf,
        handover: Handover,
    },
    /// Replies with a PID for each of the container's processes.
    Proxies {
        id: String,
    },
    /// Also unmounts the root. A missing container is no error.
    Delete {
        id: String,
        bundle: PathBuf,
    },
}

#[derive(Clone)]
pub struct Helper {
    pub namespace: String,
}

/// containerd copies the lines to its own log.
pub fn start_log(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    tracing_subscriber::fmt().log_internal_errors(false).with_writer(writer).init();
}

fn options(namespace: &str) -> RuntimeOptions {
    let mut options = RuntimeOptions::default();
    options.root = Some(Path::new(STATE_DIRECTORY).join(namespace));
    options.kernel = env::var_os("RINGLET_OCI_KERNEL").map(Into::into);
    options.one_cgroup_per_vm = true;
    options.start_checks_program = true;
    options.monitor_setup = ringlet_program::raise_fd_limit;
    // A container's standard error is where its user looks.
    options.report_error = |error| {
        let text = ringlet_program::log::explain(&error.into());
        tracing::error!("{text}");
        let _ = writeln!(io::stderr(), "ringlet: {text}");
    };
    options
}

impl Helper {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into() }
    }

    /// For the operations that need no helper.
    pub fn runtime(&self) -> Result<Runtime> {
        Ok(Runtime::new(options(&self.namespace))?)
    }

    /// The shim's reaper waits for the helper.
    pub fn run(&self, job: &Job, stdio: Option<[Stdio; 3]>) -> Result<()> {
        self.ask(job, stdio).map(drop)
    }

    pub fn proxies(&self, id: String) -> Result<Vec<i32>> {
        self.ask(&Job::Proxies { id }, None)
    }

    fn ask(&self, job: &Job, stdio: Option<[Stdio; 3]>) -> Result<Vec<i32>> {
        let (replies, reply_writer) = io::pipe()?;
        let log = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0)?;
        let [stdin, stdout, stderr] = stdio.unwrap_or_else(|| [(); 3].map(|()| Stdio::null()));
        Command::new("/proc/self/exe")
            .args([FLAG, &serde_json::to_string(&(&self.namespace, job))?])
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr)
            .fd_mappings(vec![
                FdMapping { parent_fd: reply_writer.into(), child_fd: REPLY_FD },
                FdMapping { parent_fd: log, child_fd: LOG_FD },
            ])?
            .spawn()
            .context("can't start a process")?;
        // The processes that the helper leaves behind keep the pipe open.
        let mut line = String::new();
        BufReader::new(replies).read_line(&mut line)?;
        let reply: Result<_, String> = serde_json::from_str(&line).context("a helper has died")?;
        reply.map_err(|message| anyhow!(message))
    }
}

impl From<Handover> for ProcessOptions {
    fn from(Handover { console_socket, pid_file }: Handover) -> Self {
        let mut options = Self::default();
        options.console_socket = console_socket;
        options.pid_file = Some(pid_file);
        options.detach = true;
        options
    }
}

fn carry_out(namespace: &str, job: Job) -> Result<Vec<i32>> {
    let mut options = options(namespace);
    if let Job::Create { bundle, .. } = &job {
        // The CRI plugin gives systemd's form, slice:prefix:name, if the kubelet uses that driver.
        let spec = crate::read_spec(bundle)?;
        let path = spec["linux"]["cgroupsPath"].as_str().unwrap_or_default();
        options.systemd_cgroup = !path.starts_with('/') && path.split(':').count() == 3;
    }
    let runtime = Runtime::new(options)?;
    match job {
        Job::Create { id, bundle, handover } => runtime.create(&id, &bundle, &handover.into())?,
        Job::Start { id } => runtime.start(&id)?,
        Job::Exec { id, process_file, handover } => {
            let mut exec = ExecOptions::default();
            exec.process_file = Some(process_file);
            runtime.exec(&id, &exec, &handover.into())?;
        }
        Job::Proxies { id } => return Ok(runtime.proxies(&id)?),
        Job::Delete { id, bundle } => {
            runtime.delete(&id, true)?;
            // A root may have several mounts, or none.
            loop {
                match unmount(bundle.join("rootfs"), UnmountFlags::DETACH) {
                    Ok(()) => {}
                    Err(Errno::INVAL | Errno::NOENT) => break,
                    Err(errno) => return Err(errno).context("can't unmount the container's root"),
                }
            }
        }
    }
    Ok(Vec::new())
}

/// The helper's main function.
pub fn main(argument: &str) -> ExitCode {
    let run = || {
        let mut reply = File::from(inherited_fd(REPLY_FD)?);
        start_log(File::from(inherited_fd(LOG_FD)?));
        keep_fds_from_children();
        let (namespace, job): (String, Job) = serde_json::from_str(argument)?;
        let result =
            carry_out(&namespace, job).map_err(|error| ringlet_program::log::explain(&error));
        anyhow::Ok(reply.write_all((serde_json::to_string(&result)? + "\n").as_bytes())?)
    };
    if run().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
