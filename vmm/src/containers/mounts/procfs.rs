//! A /proc for the view that lists the container's processes in the guest. It is a FUSE file system, so
//! that the guest is asked only when somebody looks.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEntry, ReplyOpen, Request, Session,
    SessionACL,
};
use parking_lot::Mutex;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use super::fd;
use super::view::UNTRUSTED;
use crate::ProcFiles;
use crate::containers::namespaces::Namespaces;
use crate::containers::{sys, threads};

/// The files of a process's directory. The first three are the guest's.
const FILES: [&str; 5] = ["stat", "status", "cmdline", "uid_map", "gid_map"];
/// The guest's IDs are the container's already.
const SAME_IDS: &str = "0 0 4294967295\n";

#[derive(Clone, Copy)]
enum Node {
    Root,
    /// `/proc/stat`
    Totals,
    Process(u32),
    /// `/proc/PID/ns`
    Namespaces(u32),
    /// `/proc/PID/ns/pid`
    PidNamespace(u32),
    /// One of the [`FILES`].
    File(u32, u8),
}

impl Node {
    /// The PID is above the lowest byte.
    fn number(self) -> INodeNo {
        let (pid, low) = match self {
            Self::Root => (0, 1),
            Self::Totals => (0, 2),
            Self::Process(pid) => (pid, 3),
            Self::Namespaces(pid) => (pid, 4),
            Self::PidNamespace(pid) => (pid, 5),
            Self::File(pid, index) => (pid, 6 + index),
        };
        INodeNo(u64::from(pid) << 8 | u64::from(low))
    }

    fn of(INodeNo(number): INodeNo) -> Self {
        let pid = (number >> 8) as u32;
        match number as u8 {
            0 | 1 => Self::Root,
            2 => Self::Totals,
            3 => Self::Process(pid),
            4 => Self::Namespaces(pid),
            5 => Self::PidNamespace(pid),
            low => Self::File(pid, low - 6),
        }
    }

    fn attributes(self) -> FileAttr {
        let (kind, perm) = match self {
            Self::Root | Self::Process(_) | Self::Namespaces(_) => (FileType::Directory, 0o555),
            Self::Totals | Self::File(..) => (FileType::RegularFile, 0o444),
            Self::PidNamespace(_) => (FileType::Symlink, 0o777),
        };
        FileAttr {
            ino: self.number(),
            size: 0,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            rdev: 0,
            flags: 0,
            blksize: 512,
        }
    }
}

/// podman trusts the form of these files, and crashes if they lack a field.
fn is_well_formed(pid: u32, [stat, status, _]: &[String; 3]) -> bool {
    let after_name = stat.strip_prefix(&format!("{pid} (")).and_then(|rest| rest.rsplit_once(')'));
    let has_ids = |key| {
        let mut lines = status.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        lines.any(|words| words.len() == 5 && words[0] == key)
    };
    after_name.is_some_and(|(_, fields)| fields.split_whitespace().count() > 21)
        && has_ids("Uid:")
        && has_ids("Gid:")
}

struct Procfs<Fetch> {
    fetch: Fetch,
    /// As of the last listing of the root.
    files: Mutex<ProcFiles>,
    /// What the proxy's `ns/pid` reads.
    pid_namespace: String,
}

impl<Fetch> Procfs<Fetch> {
    fn children(&self, directory: Node) -> Vec<(String, Node)> {
        match directory {
            Node::Root => {
                let files = self.files.lock();
                let processes =
                    files.processes.keys().map(|&pid| (pid.to_string(), Node::Process(pid)));
                processes.chain([("stat".into(), Node::Totals)]).collect()
            }
            Node::Process(pid) => {
                let files =
                    (0..).zip(FILES).map(|(index, name)| (name.into(), Node::File(pid, index)));
                files.chain([("ns".into(), Node::Namespaces(pid))]).collect()
            }
            Node::Namespaces(pid) => vec![("pid".into(), Node::PidNamespace(pid))],
            _ => Vec::new(),
        }
    }

    fn text(&self, node: Node) -> Option<String> {
        let files = self.files.lock();
        match node {
            Node::Totals => Some(format!("btime {}\n", files.boot_time)),
            Node::File(pid, index) => {
                let own = files.processes.get(&pid)?.get(usize::from(index));
                Some(own.map_or(SAME_IDS, String::as_str).into())
            }
            _ => None,
        }
    }
}

impl<Fetch: Fn() -> Result<ProcFiles> + Send + Sync + 'static> Filesystem for Procfs<Fetch> {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.children(Node::of(parent)).into_iter().find(|(other, _)| **other == *name) {
            Some((_, node)) => reply.entry(&Duration::ZERO, &node.attributes(), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &Node::of(node).attributes());
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        // podman finds a process's host PID through this link, and only the init process has one.
        match Node::of(node) {
            Node::PidNamespace(1) => reply.data(self.pid_namespace.as_bytes()),
            _ => reply.data(b"pid:[0]"),
        }
    }

    fn opendir(&self, _: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if node == INodeNo::ROOT {
            let Ok(mut files) = (self.fetch)() else { return reply.error(Errno::EIO) };
            files.processes.retain(|&pid, texts| is_well_formed(pid, texts));
            *self.files.lock() = files;
        }
        reply.opened(FileHandle(0), FopenFlags::empty());
    }

    fn readdir(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        for (next, (name, child)) in (1..).zip(self.children(Node::of(node))).skip(offset as usize)
        {
            let is_full = reply.add(child.number(), next, child.attributes().kind, name);
            if is_full {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // As in a real /proc, files have no size.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(text) = self.text(Node::of(node)) else { return reply.error(Errno::ESRCH) };
        let rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
    }
}

/// Moves the calling thread into the proxy's mount namespace, and mounts the `device` at /proc there.
fn mount_in_view(device: &File, proxy_pid: i32) -> Result<()> {
    let context = mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [
        ("fd", device.as_raw_fd().to_string()),
        ("rootmode", format!("{:o}", libc::S_IFDIR)),
        ("user_id", geteuid().as_raw().to_string()),
        ("group_id", getegid().as_raw().to_string()),
    ] {
        mount::fsconfig_set_string(&context, key, value)?;
    }
    let mut namespaces = Namespaces::of(proxy_pid)?;
    mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::from_bits_retain((UNTRUSTED | libc::MOUNT_ATTR_RDONLY) as u32);
    let mount = mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    sys::unshare(UnshareFlags::FS)?;
    namespaces.join("mount")?;
    let target = fd::resolve(Path::new("/"), Path::new("proc"), None)?;
    // `fd::attach` would ask the file system for its root's type, before anything can answer.
    let flags = mount::MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH
        | mount::MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, "", &target.fd, "", flags)?)
}

/// Covers the /proc of the proxy with what `fetch` returns, and serves that on a thread.
pub fn serve_proc(
    proxy_pid: i32,
    fetch: impl Fn() -> Result<ProcFiles> + Send + Sync + 'static,
) -> Result<()> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.context("can't open /dev/fuse")?;
    let pid_namespace = fs::read_link(format!("/proc/{proxy_pid}/ns/pid"))?.display().to_string();
    let procfs = Procfs { fetch, files: Mutex::default(), pid_namespace };
    // `fetch` needs the host's files, so a thread of its own enters the view.
    thread::scope(|scope| {
        let mount =
            thread::Builder::new().spawn_scoped(scope, || mount_in_view(&device, proxy_pid))?;
        mount.join().expect("a panic exits").context("can't mount a FUSE file system")
    })?;
    let session = Session::from_fd(procfs, device.into(), SessionACL::All, Default::default())?;
    threads::spawn("procfs", move || drop(session.run()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_files_reach_the_engine() {
        let pid = std::process::id();
        let own =
            ProcFiles::NAMES.map(|name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap());
        assert!(is_well_formed(pid, &own));
        assert!(!is_well_formed(pid + 1, &own));
        for (index, text) in
            [(0, format!("{pid} (a) S 1")), (0, own[0].clone() + ")"), (1, "Uid: 0".into())]
        {
            let mut damaged = own.clone();
            damaged[index] = text;
            assert!(!is_well_formed(pid, &damaged), "{damaged:?}");
        }
    }
}
