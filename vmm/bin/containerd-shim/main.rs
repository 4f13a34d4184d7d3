//! `containerd-shim-ringlet-v2`: containerd's task API for [`ringlet::containers`], with one shim for each pod.

mod events;
mod helper;
mod metrics;
mod process;
mod service;
mod stdio;
mod task;

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, DeleteResponse, ExitSignal, Flags, StartOpts, util};
use helper::{Helper, Job};
use service::Service;

const RUNTIME: &str = "io.containerd.ringlet.v2";
/// Containers with the same value share a shim.
const SANDBOX_ANNOTATION: &str = "io.kubernetes.cri.sandbox-id";
/// containerd reads this FIFO, in the bundle of the shim's first container.
const LOG: &str = "log";
const KILLED: u32 = 128 + libc::SIGKILL as u32;

struct Shim {
    id: String,
    bundle: PathBuf,
    helper: Helper,
    exit: Arc<ExitSignal>,
}

/// The `config.json` in `bundle`.
fn read_spec(bundle: &Path) -> anyhow::Result<serde_json::Value> {
    Ok(serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?)
}

fn shim_error(error: anyhow::Error) -> containerd_shim::Error {
    containerd_shim::Error::Other(format!("{error:#}"))
}

impl containerd_shim::Shim for Shim {
    type T = Service;

    fn new(_runtime: &str, flags: &Flags, config: &mut Config) -> Self {
        config.no_setup_logger = true;
        // Only the server has no action. Its standard error is the log, which the helpers inherit.
        if flags.action.is_empty()
            && let Ok(log) = stdio::open_log(LOG.as_ref())
        {
            let _ = rustix::stdio::dup2_stderr(log);
        }
        helper::start_log(std::io::stderr);
        let bundle = if flags.bundle.is_empty() { "." } else { &flags.bundle };
        Self {
            id: flags.id.clone(),
            bundle: bundle.into(),
            helper: Helper::new(&flags.namespace),
            exit: Arc::default(),
        }
    }

    fn start_shim(&mut self, options: StartOpts) -> containerd_shim::Result<String> {
        let spec = read_spec(&self.bundle).map_err(shim_error)?;
        let group = spec["annotations"][SANDBOX_ANNOTATION].as_str().unwrap_or(&self.id);
        let mut address =
            containerd_shim::socket_address(&options.address, &options.namespace, group);
        if UnixStream::connect(socket_path(&address)).is_err() {
            // The file of a shim that was killed would delay the new one by a second.
            let _ = fs::remove_file(socket_path(&address));
            let pid;
            (pid, address) = containerd_shim::spawn(options, group, Vec::new())?;
            // As with runc's shim, the OOM killer takes containers first, and containerd last.
            containerd_shim::cgroup::adjust_oom_score(pid)?;
        }
        util::write_address(&address)?;
        Ok(address)
    }

    /// containerd runs this after each task, and for each task of a shim that has died.
    fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        let job = Job::Delete { id: self.id.clone(), bundle: self.bundle.clone() };
        self.helper.run(&job, None).map_err(shim_error)?;
        if let Ok(address) = fs::read_to_string(self.bundle.join("address"))
            && UnixStream::connect(socket_path(&address)).is_err()
        {
            let _ = fs::remove_file(socket_path(&address));
        }
        let exited_at = Some(util::timestamp()?).into();
        Ok(DeleteResponse { exit_status: KILLED, exited_at, ..Default::default() })
    }

    fn wait(&mut self) {
        self.exit.wait();
    }

    fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        Service::new(self.helper.clone(), publisher, self.exit.clone())
    }
}

fn socket_path(address: &str) -> &str {
    address.trim_start_matches("unix://")
}

fn main() -> ExitCode {
    let program = "containerd-shim-ringlet-v2";
    ringlet_program::handle_faults(program, 1, || ());
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [flag, job] if flag == helper::FLAG => return helper::main(job),
        [flag] if ["-v", "-version", "--version"].contains(&&**flag) => {
            println!("{program} {}", env!("CARGO_PKG_VERSION"))
        }
        // Without a namespace, no containerd is calling.
        words if !words.iter().any(|word| word.contains("-namespace")) => {
            eprintln!("{program}: containerd runs this program for the runtime {RUNTIME}");
            return ExitCode::from(2);
        }
        _ => containerd_shim::run::<Shim>(RUNTIME, None),
    }
    ExitCode::SUCCESS
}
