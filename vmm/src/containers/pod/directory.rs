//! A pod's directory, beside those of containers. Other processes find and reach the pod through it.
//!
//! It has the socket, the directories of the VM's shares, and small files with the pod's state.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, Pid, sched_setaffinity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::requests::Request;
use super::size::parse_cpu_list;
use crate::containers::channel::Channel;
use crate::containers::namespaces::NetworkMode;
use crate::containers::pidfd::PidFd;
use crate::containers::spec::{IdMapping, Spec};
use crate::containers::state::unique_name;

/// No container's ID has an `@`.
const PREFIX: &str = "@pod-";
const SOCKET: &str = "socket";
const RECORD: &str = "pod.json";
const REDIRECTED: &str = "redirected";
const CPUS_PREFIX: &str = "cpus-";
/// Longer than the pod waits for a container that it has killed.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, Serialize)]
struct Record {
    pid: i32,
    /// The user and the group mappings, which the shares apply.
    id_mappings: [Vec<IdMapping>; 2],
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Pod {
    pub path: PathBuf,
}

/// Where a new container belongs.
pub struct Search {
    pub pod: Pod,
    /// If the pod runs already, the connection that keeps the container in it.
    pub membership: Option<Channel>,
    /// Keeps another container from starting a second pod in the same network namespace.
    lock: Option<File>,
}

/// The name of an empty file in the directory of the pod that has this network.
fn key(spec: &Spec, network_namespace: Option<&File>) -> io::Result<Option<String>> {
    Ok(match network_namespace {
        Some(namespace) => Some(format!("net-{}", namespace.metadata()?.ino())),
        None => spec.sandbox_id().map(|id| format!("sandbox-{id}")),
    })
}

impl Search {
    /// Joins the pod that has the container's network, or else chooses a path in `root` for a new pod.
    pub fn new(root: &Path, spec: &Spec, network: &NetworkMode, join: &Request) -> Result<Self> {
        let pod = Pod { path: root.join(format!("{PREFIX}{}", unique_name()?)) };
        let mut search = Self { pod, membership: None, lock: None };
        match network {
            NetworkMode::New => return Ok(search),
            NetworkMode::Host => {}
            NetworkMode::Existing(path) => {
                let namespace = File::open(path).with_context(|| {
                    format!("can't join the network namespace {}", path.display())
                })?;
                search.lock.insert(namespace).lock()?;
            }
        }
        let Some(key) = key(spec, search.lock.as_ref())? else { return Ok(search) };
        for entry in fs::read_dir(root)? {
            let entry = entry?;
            let pod = Pod { path: entry.path() };
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && pod.path.join(&key).exists()
                && let Some(membership) = pod.join_running(spec, join)?
            {
                search.pod = pod;
                search.membership = Some(membership);
                break;
            }
        }
        Ok(search)
    }

    /// Call this once others can find the pod. Forked processes share the lock, so closing it isn't enough.
    pub fn unlock(&mut self) {
        if let Some(lock) = self.lock.take() {
            let _ = lock.unlock();
        }
    }
}

impl Pod {
    /// Creates the directory, and returns the listener for the pod's process.
    pub(super) fn create(&self) -> Result<UnixListener> {
        DirBuilder::new().mode(0o700).create(&self.path)?;
        Ok(UnixListener::bind(Self::short_path(&self.open()?, SOCKET))?)
    }

    /// Lets other containers find the pod. The caller must be in the pod's network namespace.
    pub(super) fn announce(&self, pid: i32, spec: &Spec, has_own_network: bool) -> Result<()> {
        let record = Record { pid, id_mappings: spec.id_mappings() };
        fs::write(self.path.join(RECORD), serde_json::to_vec(&record)?)?;
        let namespace = has_own_network.then(|| File::open("/proc/self/ns/net")).transpose()?;
        if let Some(key) = key(spec, namespace.as_ref())? {
            File::create(self.path.join(key))?;
        }
        Ok(())
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(&self.path)
    }

    /// Goes through /proc, so that the path fits in a `sockaddr_un`.
    pub fn short_path(directory: &File, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into()
    }

    fn record(&self) -> Result<Record> {
        Ok(serde_json::from_slice(&fs::read(self.path.join(RECORD))?)?)
    }

    pub fn pid(&self) -> Result<i32> {
        Ok(self.record()?.pid)
    }

    /// Returns `None` once the pod's process has exited, since the PID may have been reused by then.
    pub fn open_process(&self) -> Option<PidFd> {
        let process = PidFd::open(self.pid().ok()?).ok()?;
        self.connect().is_ok().then_some(process)
    }

    pub fn connect(&self) -> Result<Channel> {
        let connect = || UnixStream::connect(Self::short_path(&self.open()?, SOCKET));
        // Engines look for runc's words "container not running".
        connect().map(Channel::new).ok().context("container not running: its VM has ended")
    }

    pub fn send(&self, request: &Request) -> Result<Channel> {
        let channel = self.connect()?;
        // If the pod has just ended, `receive_reply` gives the better message.
        let _ = channel.send(request);
        Ok(channel)
    }

    pub fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?.receive_reply()
    }

    /// Returns `None` if the pod has ended, or was about to.
    fn join_running(&self, spec: &Spec, join: &Request) -> Result<Option<Channel>> {
        let Some(process) = self.open_process() else { return Ok(None) };
        let mappings = self.record()?.id_mappings;
        if let Ok(mut membership) = self.send(join)
            && let Some(reply) = membership.receive::<Result<(), String>>()
        {
            reply.map_err(anyhow::Error::msg)?;
            ensure!(
                mappings == spec.id_mappings(),
                "containers that share a network share a VM, and so need the same linux.uidMappings \
                and gidMappings"
            );
            return Ok(Some(membership));
        }
        process.wait(None)?;
        Ok(None)
    }

    /// Takes a container out of the pod. Returns the ID of one that remains, or else waits for the pod's end.
    pub fn leave(&self, name: &str, is_forced: bool) -> Result<Option<String>> {
        let Some(process) = self.open_process() else { return Ok(None) };
        let mut reply = None;
        if let Ok(mut channel) = self.send(&Request::Leave { name: name.into(), is_forced }) {
            channel.socket().set_read_timeout(is_forced.then_some(LEAVE_TIMEOUT))?;
            reply = channel.receive::<Result<Option<String>, String>>();
        }
        if let Some(Ok(Some(remaining))) = reply {
            return Ok(Some(remaining));
        }
        // This fails if the process has exited already.
        let _ = process.signal(libc::SIGKILL);
        process.wait(None)?;
        reply.unwrap_or(Ok(None)).map_err(anyhow::Error::msg)
    }

    /// Notes that the host's namespace with this inode stands for that of the container `name`.
    pub fn add_namespace(&self, inode: u64, name: &str) -> io::Result<()> {
        fs::write(self.path.join(format!("ns-{inode}")), name)
    }

    /// The container whose namespace the host's one at `path` stands for.
    pub fn namespace_owner(&self, path: &Path) -> io::Result<Option<String>> {
        let inode = path.metadata()?.ino();
        Ok(fs::read_to_string(self.path.join(format!("ns-{inode}"))).ok())
    }

    /// Notes the interfaces whose traffic goes to the VM, so that they can be restored after any end.
    pub fn set_redirected(&self, interfaces: &[u32]) -> Result<()> {
        Ok(fs::write(self.path.join(REDIRECTED), serde_json::to_vec(interfaces)?)?)
    }

    pub fn redirected(&self) -> Vec<u32> {
        let json = fs::read(self.path.join(REDIRECTED)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    /// Sets or clears one container's cpuset, and keeps the VM to the CPUs that any container has named.
    pub fn set_cpus(&self, name: &str, list: Option<&str>) -> Result<()> {
        let own = self.path.join(format!("{CPUS_PREFIX}{name}"));
        match list {
            Some(list) => fs::write(own, list)?,
            None if fs::remove_file(own).is_err() => return Ok(()),
            None => {}
        }
        let mut cpus = CpuSet::new();
        for entry in fs::read_dir(&self.path)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(CPUS_PREFIX.as_bytes()) {
                parse_cpu_list(&fs::read_to_string(entry.path())?, &mut cpus)?;
            }
        }
        if cpus.count() == 0 {
            return Ok(());
        }
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid()?))? {
            let id = thread?.file_name().to_string_lossy().parse()?;
            match sched_setaffinity(Pid::from_raw(id), &cpus) {
                Err(rustix::io::Errno::SRCH) => {}
                result => result.context("can't keep to linux.resources.cpu.cpus")?,
            }
        }
        Ok(())
    }

    /// Removes the directory of a pod that has ended. It removes no file in a subdirectory, so that no volume
    /// is deleted if one is still mounted.
    pub fn remove(&self) -> io::Result<()> {
        let remove = || {
            for entry in fs::read_dir(&self.path)? {
                let path = entry?.path();
                match fs::read_dir(&path) {
                    Ok(mount_points) => {
                        for mount_point in mount_points {
                            ignore_missing(fs::remove_dir(mount_point?.path()))?;
                        }
                        ignore_missing(fs::remove_dir(path))?
                    }
                    Err(_) => ignore_missing(fs::remove_file(path))?,
                }
            }
            fs::remove_dir(&self.path)
        };
        ignore_missing(remove())
    }
}

/// The `delete` of another container may be removing the same files.
fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
