//! Makes the shared directory the root of the virtio-fs daemon, as a second defence behind the FUSE
//! server's own checks.

use std::io::{self, PipeWriter, Read, Write};
use std::path::Path;
use std::{fs, mem};

use anyhow::{Context, Result};
use ringlet_devices::fs::{MountTable, open_mount_table};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{self, Pid, WaitOptions};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use super::Endpoint;

/// The path of `/proc/self/fd` inside the sandbox, where it is the working directory.
pub const FD_DIRECTORY: &str = ".";

/// How the daemon is confined.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// New mount and network namespaces, and a user namespace unless run as root
    Namespace,
    /// chroot, for root in a container that can't create namespaces
    Chroot,
    /// Only seccomp and Landlock
    None,
}

/// A child process that stays outside the sandbox, and removes the daemon's socket when this is
/// dropped.
pub struct SocketRemover {
    pid: Option<Pid>,
    pipe_writer: PipeWriter,
}

/// Runs `task` in a child process, which exits with the status that `task` returns.
#[allow(unsafe_code)]
fn fork(task: impl FnOnce() -> i32) -> io::Result<Option<Pid>> {
    if ringlet_sys::threads::count_running()? > 1 {
        return Err(io::Error::other("the daemon has started threads, so it can't fork"));
    }
    // SAFETY: this is the only thread, as was just checked, so the child may do anything.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: this ends the process, and leaves the parent's buffers unflushed.
        0 => unsafe { libc::_exit(task()) },
        pid => Ok(Pid::from_raw(pid)),
    }
}

impl SocketRemover {
    fn start(endpoint: &mut Endpoint) -> io::Result<Self> {
        let (mut pipe_reader, pipe_writer) = io::pipe()?;
        let mut pipe_writer = Some(pipe_writer);
        let pid = fork(|| {
            pipe_writer = None;
            // If the daemon crashes, leave the path alone: a restarted daemon may already listen there.
            if pipe_reader.read_exact(&mut [0]).is_ok() {
                endpoint.file = None;
            }
            0
        })?;
        // Inside the sandbox the socket's path would name a file of the share, so the parent must
        // never remove it.
        mem::forget(endpoint.file.take());
        Ok(Self { pid, pipe_writer: pipe_writer.expect("only the child has closed it") })
    }
}

impl Drop for SocketRemover {
    fn drop(&mut self) {
        let _ = self.pipe_writer.write_all(b"!");
        let _ = process::waitpid(self.pid, WaitOptions::empty());
    }
}

/// The strongest confinement that needs no option. Where an ordinary user gets no user namespace, as
/// on Ubuntu 24.04, Landlock alone keeps the daemon in its directory.
pub fn default_kind(directory: &Path) -> Result<Kind> {
    if process::geteuid().is_root() || !ringlet_sandbox::has_landlock() {
        return Ok(Kind::Namespace);
    }
    // Only a child can try. Ubuntu grants the namespace, which can't be left, and refuses to set it up.
    let child = fork(|| enter_namespaces(directory).is_err().into());
    let ended = process::waitpid(child.context("can't start a process")?, WaitOptions::empty())?;
    if ended.is_some_and(|(_, status)| status.exit_status() == Some(0)) {
        return Ok(Kind::Namespace);
    }
    tracing::info!(
        "this user gets no user namespace, so only seccomp and Landlock confine the daemon"
    );
    Ok(Kind::None)
}

/// Makes `directory` the root, unless `kind` is `None`. This fails if the process has other
/// threads. Also returns the mount table, which can't be opened from inside.
pub fn enter(
    kind: Kind,
    directory: &Path,
    endpoint: &mut Endpoint,
) -> Result<Option<(SocketRemover, MountTable)>> {
    let (confine, remedy): (fn(&Path) -> io::Result<MountTable>, _) = match kind {
        Kind::Namespace => (enter_namespaces, "use --sandbox chroot as root, or --sandbox none"),
        Kind::Chroot => (change_root, "run as root, or use --sandbox namespace"),
        Kind::None => return Ok(None),
    };
    let remover = SocketRemover::start(endpoint).context("can't start a process")?;
    let mount_table = (confine(directory).and_then(|table| drop_privileges().map(|()| table)))
        .with_context(|| format!("can't enter the sandbox ({remedy})"))?;
    Ok(Some((remover, mount_table)))
}

#[allow(unsafe_code)]
fn enter_namespaces(directory: &Path) -> io::Result<MountTable> {
    let uid = process::geteuid();
    let gid = process::getegid();
    let mut namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    namespaces.set(UnshareFlags::NEWUSER, !uid.is_root());
    // SAFETY: the call is unsafe only with `UnshareFlags::FILES`, which is not set.
    unsafe { thread::unshare_unsafe(namespaces) }?;
    if !uid.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
    }
    // Make every mount a slave: the host's later mounts propagate here, and ours don't propagate
    // back.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // In a detached mount of its own, the directory has no `..` that leads to the rest of /proc.
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let fd_directory = mount::open_tree(CWD, "/proc/self/fd", clone)?;
    let mount_table = open_mount_table()?;
    let directory = directory.canonicalize()?;
    if directory.parent().is_some() {
        mount::mount_bind_recursive(&directory, &directory)?;
        process::chdir(&directory)?;
        process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
    }
    process::fchdir(fd_directory)?;
    Ok(mount_table)
}

fn change_root(directory: &Path) -> io::Result<MountTable> {
    let fd_directory = rustix::fs::open("/proc/self/fd", OFlags::PATH, Mode::empty())?;
    let mount_table = open_mount_table()?;
    process::chroot(directory)?;
    process::fchdir(fd_directory)?;
    Ok(mount_table)
}

/// Keeps only the capabilities that are needed to own and change files for the guest's users.
fn drop_privileges() -> io::Result<()> {
    let for_files = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID
        | CapabilitySet::MKNOD
        | CapabilitySet::SETFCAP;
    let kept = thread::capabilities(None)?.permitted & for_files;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets)?;
    Ok(thread::set_no_new_privs(true)?)
}
