//! Confines the file system daemon to its directory, as a second line behind the server's checks.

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

/// In a sandbox the shared directory is the root, and the descriptors are the working directory.
pub const DESCRIPTOR_DIRECTORY: &str = ".";

/// How the daemon is confined.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// New mount and network namespaces, and a user namespace unless run as root
    Namespace,
    /// A changed root, for root in a container that can't make namespaces
    Chroot,
    /// Not at all, which leaves seccomp and Landlock
    None,
}

/// A process that stays outside the sandbox, and removes the socket when this is dropped.
pub struct Janitor {
    pid: Option<Pid>,
    orders: PipeWriter,
}

impl Janitor {
    #[allow(unsafe_code)]
    fn start(endpoint: &mut Endpoint) -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() > 1 {
            return Err(io::Error::other("the daemon has started threads, so it can't fork"));
        }
        let ((mut inbox, orders), file) = (io::pipe()?, endpoint.file.take());
        // SAFETY: this is the only thread, as was just checked, so the child may do anything.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                drop(orders);
                // After a crash the socket stays, since it may be a successor's by now.
                if inbox.read_exact(&mut [0]).is_ok() {
                    drop(file);
                }
                // SAFETY: this ends the process, and leaves the parent's buffers unflushed.
                unsafe { libc::_exit(0) }
            }
            pid => {
                // In the sandbox, its path would name some shared file.
                mem::forget(file);
                Ok(Self { pid: Pid::from_raw(pid), orders })
            }
        }
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.orders.write_all(b"!");
        let _ = process::waitpid(self.pid, WaitOptions::empty());
    }
}

/// Makes `directory` the root, unless `kind` is `None`. This fails in a process with threads.
/// The mount table can't be opened from within, so that is returned too.
pub fn enter(
    kind: Kind,
    directory: &Path,
    endpoint: &mut Endpoint,
) -> Result<Option<(Janitor, MountTable)>> {
    let (confine, remedy): (fn(&Path) -> io::Result<MountTable>, _) = match kind {
        Kind::Namespace => (enter_namespaces, "use --sandbox chroot as root, or --sandbox none"),
        Kind::Chroot => (change_root, "run as root, or use --sandbox namespace"),
        Kind::None => return Ok(None),
    };
    let janitor = Janitor::start(endpoint).context("can't start a process")?;
    let mount_table = (confine(directory).and_then(|table| drop_privileges().map(|()| table)))
        .with_context(|| format!("can't enter the sandbox ({remedy})"))?;
    Ok(Some((janitor, mount_table)))
}

#[allow(unsafe_code)]
fn enter_namespaces(directory: &Path) -> io::Result<MountTable> {
    let (uid, gid) = (process::geteuid(), process::getegid());
    let mut namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    namespaces.set(UnshareFlags::NEWUSER, !uid.is_root());
    // SAFETY: the descriptor table, which is what makes this call unsafe, stays as it is.
    unsafe { thread::unshare_unsafe(namespaces) }?;
    if !uid.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
    }
    // The host's later mounts show here, and ours don't there.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // As a mount of its own, this has no `..` that leads to the rest of /proc.
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", clone)?;
    let mount_table = open_mount_table()?;
    let directory = directory.canonicalize()?;
    if directory.parent().is_some() {
        mount::mount_bind_recursive(&directory, &directory)?;
        process::chdir(&directory)?;
        process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
    }
    process::fchdir(descriptors)?;
    Ok(mount_table)
}

fn change_root(directory: &Path) -> io::Result<MountTable> {
    let descriptors = rustix::fs::open("/proc/self/fd", OFlags::PATH, Mode::empty())?;
    let mount_table = open_mount_table()?;
    process::chroot(directory)?;
    process::fchdir(descriptors)?;
    Ok(mount_table)
}

/// Keeps only what it takes to own and change files for the guest's users.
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
