//! The file system that takes the guest's writes, and the overlays whose upper layers lie on it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use ringlet_agent::protocol::{Mount, UPPER_DIRECTORY, WORK_DIRECTORY};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::mounts::{self, mount, mount_new};

/// Where the file system is mounted in the initramfs. Once the root has been switched, only
/// [`SCRATCH`] leads to it.
const MOUNT_POINT: &str = "/changes";
/// `redirect_dir` lets a lower directory be renamed, and `xino` gives all files one `st_dev`. An `index`
/// would refuse a lower layer that has changed since the last boot.
const OPTIONS: &str = "redirect_dir=on,xino=on,index=off";
/// Exists on a lasting disk once the first boot has set the root up.
const SET_UP_MARK: &str = "set-up";
/// A directory that shows that a container engine is installed, and where the engine keeps images.
const ENGINE_STORES: [(&str, &str); 3] = [
    ("/etc/containers", "/var/lib/containers/storage"),
    ("/etc/docker", "/var/lib/docker"),
    ("/etc/containerd", "/var/lib/containerd"),
];

static SCRATCH: OnceLock<File> = OnceLock::new();
/// Each overlay on a share: the share's id, and the merged view without the mounts inside it.
static SHARES: Mutex<Vec<(String, OwnedFd)>> = Mutex::new(Vec::new());

fn path_of(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

fn in_scratch(name: impl AsRef<Path>) -> PathBuf {
    SCRATCH.get().map(path_of).unwrap_or_default().join(name)
}

fn share_directory(id: &str) -> PathBuf {
    in_scratch(format!("share-{id}"))
}

/// Lays the scratch `disk`, or else a tmpfs, over `lower`.
pub fn mount_root(disk: Option<&Mount>, lower: &str, target: &str) -> io::Result<()> {
    let [upper, work] =
        [UPPER_DIRECTORY, WORK_DIRECTORY].map(|name| format!("{MOUNT_POINT}/{name}"));
    match disk {
        Some(disk) => mount(disk, MOUNT_POINT)?,
        None => {
            mount_new("tmpfs", "", MOUNT_POINT)?;
            fs::create_dir(&upper)?;
            fs::create_dir(&work)?;
        }
    }
    let _ = SCRATCH.set(File::open(MOUNT_POINT)?);
    mount_new(
        "overlay",
        &format!("lowerdir={lower},upperdir={upper},workdir={work},{OPTIONS}"),
        target,
    )
}

/// Runs `set_up` unless an earlier boot from this disk has finished that.
pub fn set_up_once(set_up: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    if in_scratch(SET_UP_MARK).exists() {
        return Ok(());
    }
    set_up()?;
    // After a crash, the mark must not be there without the files' contents.
    rustix::fs::syncfs(File::open(in_scratch(""))?)?;
    File::create(in_scratch(SET_UP_MARK))?.sync_all()
}

/// Container engines stack overlays of their own, whose upper layers can't be on an overlay.
pub fn mount_engine_stores() -> io::Result<()> {
    let own = |path: &str| in_scratch(path.replace('/', "-").trim_start_matches('-'));
    let bind = |path: &str| {
        fs::create_dir_all(own(path))?;
        mounts::bind(&own(path), path.as_ref())
    };
    if fs::create_dir("/var/lib").is_ok() || own("/var/lib").exists() {
        return bind("/var/lib");
    }
    for (installed, store) in ENGINE_STORES {
        let has_files = || fs::read_dir(store).is_ok_and(|mut entries| entries.next().is_some());
        if Path::new(installed).is_dir() && !has_files() {
            fs::create_dir_all(store)?;
            bind(store)?;
        }
    }
    Ok(())
}

/// Mounts the share `id`, which is at `lower`, so that the guest's changes stay in the guest.
pub fn mount_share(id: &str, lower: &Path, target: &Path) -> io::Result<()> {
    let [upper, work] =
        [UPPER_DIRECTORY, WORK_DIRECTORY].map(|name| share_directory(id).join(name));
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;
    // The upper directory gives the overlay's root its owner and mode.
    let root = lower.metadata()?;
    chown(&upper, Some(root.uid()), Some(root.gid()))?;
    fs::set_permissions(&upper, root.permissions())?;

    // An id may have the characters that separate overlayfs's options.
    let layers = [File::open(upper)?, File::open(work)?];
    let [upper, work] = layers.each_ref().map(path_of);
    let [lower, upper, work] = [lower, &upper, &work].map(Path::display);
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},{OPTIONS}");
    mount_new("overlay", &options, target)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    SHARES.lock().push((id.into(), open_tree(CWD, target, flags)?));
    Ok(())
}

/// The upper layer and the merged view of the overlay on the share `id`.
pub fn open_share(id: &str) -> io::Result<[File; 2]> {
    let shares = SHARES.lock();
    let (_, merged) =
        shares.iter().find(|(other, _)| other == id).ok_or(io::ErrorKind::NotFound)?;
    Ok([File::open(share_directory(id).join(UPPER_DIRECTORY))?, File::open(path_of(merged))?])
}

/// Whether hardly a block or an inode is left for the guest's writes.
pub fn is_full() -> bool {
    let space = SCRATCH.get().and_then(|scratch| rustix::fs::fstatvfs(scratch).ok());
    space.is_some_and(|space| space.f_bavail <= space.f_blocks / 100 || space.f_favail == 0)
}
