//! The state directory. Each container has a subdirectory there, with a record, the monitor's socket
//! and the mount point of the staging directory.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::channel::Channel;
use super::error::Error;
use super::hooks::Hooks;
use super::namespaces;
use super::options::ProcessOptions;
use super::pidfd::PidFd;
use super::pod::{Pod, Request};
use super::spec::{OCI_VERSION, Process};
use super::state::{State, Status};

const RECORD: &str = "state.json";
const SOCKET: &str = "socket";
const STAGING: &str = "stage";

/// Checks the form of a container ID. Every operation does so too, since the ID becomes a file name.
pub fn check_id(id: &str) -> Result<(), Error> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_+-.".contains(letter);
    if id.chars().all(is_allowed) && (1..=255).contains(&id.len()) && !matches!(id, "." | "..") {
        return Ok(());
    }
    Err(Error::new(anyhow!("an id has 1 to 255 letters, digits and marks out of _+-.")))
}

/// What is kept of a container between operations.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    /// Valid only while the monitor and the proxy live. See [`Container::status`].
    pub status: Status,
    /// The PID of the init process's proxy, which engines take for the container's PID.
    pub pid: i32,
    pub monitor_pid: i32,
    pub bundle: String,
    pub annotations: BTreeMap<String, String>,
    pub process: Process,
    pub hooks: Hooks,
    #[serde(flatten)]
    pub cgroup: Cgroup,
    pub network_namespace: Option<PathBuf>,
    pub pod: Pod,
    /// The container's name in the pod. Unlike the ID, it is never used again.
    pub name: String,
    /// Whether the container has started its pod, and so has given the VM its limits on the host.
    pub is_first: bool,
}

#[derive(Debug)]
pub struct Store {
    pub root: PathBuf,
}

pub struct Container {
    pub id: String,
    pub record: Record,
    path: PathBuf,
    directory: File,
}

fn default_root() -> PathBuf {
    match env::var_os("XDG_RUNTIME_DIR") {
        Some(directory) if !directory.is_empty() && !namespaces::is_real_root() => {
            Path::new(&directory).join("ringlet-oci")
        }
        _ => "/run/ringlet-oci".into(),
    }
}

impl Store {
    pub fn new(root: Option<PathBuf>) -> Result<Self> {
        Ok(Self { root: std::path::absolute(root.unwrap_or_else(default_root))? })
    }

    fn path_of(&self, id: &str) -> Result<PathBuf> {
        check_id(id)?;
        Ok(self.root.join(id))
    }

    pub fn contains(&self, id: &str) -> Result<bool> {
        Ok(self.path_of(id)?.exists())
    }

    /// The listener is for the monitor. Once no process has it open, the container counts as stopped.
    pub fn add(&self, id: &str, record: Record) -> Result<(Container, UnixListener)> {
        let path = self.path_of(id)?;
        let create = |path: &Path, recursive| {
            DirBuilder::new().mode(0o700).recursive(recursive).create(path)
        };
        match create(&self.root, true).and_then(|()| create(&path, false)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => {
                bail!("container {id} exists already; delete it, or choose another id")
            }
            created => created.with_context(|| {
                format!("can't keep state in {}; choose another --root", self.root.display())
            })?,
        }
        let container = Container { id: id.into(), record, directory: File::open(&path)?, path };
        let listener = UnixListener::bind(container.socket_path())?;
        fs::create_dir(container.staging_dir())?;
        container.save()?;
        Ok((container, listener))
    }

    pub fn open(&self, id: &str) -> Result<Container> {
        let path = self.path_of(id)?;
        ensure!(path.exists(), "container {id} does not exist");
        let record = match fs::read(path.join(RECORD)) {
            // `create` has only just begun, or was interrupted.
            Err(error) if error.kind() == ErrorKind::NotFound => Record::default(),
            json => serde_json::from_slice(&json?)
                .with_context(|| format!("the state in {} is damaged", path.display()))?,
        };
        Ok(Container { id: id.into(), record, directory: File::open(&path)?, path })
    }
}

fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let temporary = path.with_added_extension("new");
    let write = || {
        fs::write(&temporary, text)?;
        fs::rename(&temporary, path)
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

pub fn write_pid_file(options: &ProcessOptions, pid: i32) -> Result<()> {
    match &options.pid_file {
        Some(path) => write_atomically(path, &pid.to_string()),
        None => Ok(()),
    }
}

impl Container {
    /// Goes through /proc, so that the path fits in a `sockaddr_un` however long the ID is.
    fn socket_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.directory.as_raw_fd()).into()
    }

    fn has_monitor(&self) -> bool {
        UnixStream::connect(self.socket_path()).is_ok()
    }

    /// An empty directory, except in the monitor's mount namespace.
    pub fn staging_dir(&self) -> PathBuf {
        self.path.join(STAGING)
    }

    pub fn save(&self) -> Result<()> {
        write_atomically(&self.path.join(RECORD), &serde_json::to_string(&self.record)?)
    }

    /// Opens a PID of the record. Returns `None` once the monitor has exited, since the PID may have
    /// been reused by then.
    pub fn open_process(&self, pid: i32) -> Option<PidFd> {
        let process = PidFd::open(pid).ok()?;
        self.has_monitor().then_some(process)
    }

    pub fn status(&self) -> Status {
        let is_running = |proxy: PidFd| matches!(proxy.has_exited(), Ok(false));
        let is_alive = match self.record.pid {
            0 => self.has_monitor(),
            // When the proxy is killed, the monitor outlives it by a moment.
            pid => self.open_process(pid).is_some_and(is_running),
        };
        if is_alive { self.record.status } else { Status::Stopped }
    }

    pub fn state(&self) -> State {
        let status = self.status();
        State {
            annotations: self.record.annotations.clone(),
            bundle: self.record.bundle.clone(),
            id: self.id.clone(),
            oci_version: OCI_VERSION,
            pid: if status == Status::Stopped { 0 } else { self.record.pid },
            status,
        }
    }

    /// Fails unless the container has one of the `expected` statuses.
    pub fn expect(&self, expected: &[Status]) -> Result<()> {
        let Self { id, record: Record { status, .. }, .. } = self;
        // Engines look for runc's words "container not running".
        ensure!(self.has_monitor(), "container not running: {id} has stopped");
        ensure!(
            expected.contains(status),
            "container {id} is {status}, and this is for one that is {}",
            expected[0]
        );
        Ok(())
    }

    pub fn connect_to_monitor(&self) -> Result<Channel> {
        Ok(Channel::new(UnixStream::connect(self.socket_path()).context("container not running")?))
    }

    /// Asks the container's pod. `request` gets the container's name.
    pub fn request<T: DeserializeOwned>(
        &self,
        expected: &[Status],
        request: impl FnOnce(String) -> Request,
    ) -> Result<T> {
        self.expect(expected)?;
        self.record.pod.request(&request(self.record.name.clone()))
    }

    /// Freezes or thaws the container, and records the change.
    pub fn set_paused(&mut self, is_paused: bool) -> Result<()> {
        let [from, to] = if is_paused {
            [Status::Running, Status::Paused]
        } else {
            [Status::Paused, Status::Running]
        };
        self.request::<()>(&[from], |name| Request::Freeze(name, is_paused))?;
        self.record.status = to;
        self.save()
    }

    /// Never recurses, so that no volume is deleted if the staging directory is still mounted.
    pub fn remove(self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path == self.staging_dir() {
                fs::remove_dir(path)?;
            } else {
                fs::remove_file(path)?;
            }
        }
        fs::remove_dir(self.path)
    }
}
