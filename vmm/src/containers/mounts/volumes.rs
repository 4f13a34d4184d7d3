//! Volumes that a pod's containers have in common.
//!
//! A Unix socket or a FIFO connects two containers only if the guest has one mount for both. So a directory
//! of the host is shared with the VM once, and a tmpfs that engines make for a pod lives in the guest.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statvfs, statx};

/// The kubelet keeps an emptyDir at `POD/volumes/kubernetes.io~empty-dir/VOLUME`.
const EMPTY_DIRS: &str = "volumes/kubernetes.io~empty-dir";
/// It binds a subPath at `POD/volume-subpaths/VOLUME/CONTAINER/NUMBER`.
const SUBPATHS: &str = "volume-subpaths";

/// A directory of the host that another container may have too.
pub struct Volume {
    /// The same for all mounts that show the same files.
    pub name: String,
    /// The device and inode numbers.
    pub identity: (u64, u64),
    /// A detached bind mount, unless this container may not give the VM write access.
    pub writable_mount: Option<OwnedFd>,
}

impl Volume {
    pub fn new(directory: &Metadata, is_recursive: bool, is_private: bool) -> Self {
        let identity = (directory.dev(), directory.ino());
        let flags = [is_recursive, is_private].map(u8::from);
        let name = format!("volume-{}-{}-{}{}", identity.0, identity.1, flags[0], flags[1]);
        Self { name, identity, writable_mount: None }
    }
}

/// A tmpfs in the guest that stands for one of the host.
pub struct SharedTmpfs {
    /// A name, and then a path within the tmpfs.
    pub source: PathBuf,
    pub options: Vec<String>,
}

pub fn is_empty_dir(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.ends_with(EMPTY_DIRS))
}

fn is_tmpfs(path: &Path) -> io::Result<bool> {
    Ok(statfs(path)?.f_type == libc::TMPFS_MAGIC)
}

/// An emptyDir in memory is a tmpfs of its own, unlike one on a node that keeps everything in a tmpfs.
fn is_empty_dir_in_memory(path: &Path) -> io::Result<bool> {
    Ok(is_empty_dir(path)
        && path.exists()
        && is_tmpfs(path)?
        && path.metadata()?.dev() != path.join("..").metadata()?.dev())
}

/// Decodes the octal escapes of /proc/self/mountinfo.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// The path within its file system of what is bound at `path`.
fn root_of_mount(path: &Path) -> io::Result<PathBuf> {
    let id = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id.to_string();
    for line in fs::read("/proc/self/mountinfo")?.split(|&byte| byte == b'\n') {
        if let [first, _, _, root, ..] = Vec::from_iter(line.split(|&byte| byte == b' '))[..]
            && first == id.as_bytes()
        {
            return Ok(unescape(root).iter().skip(1).collect());
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

impl SharedTmpfs {
    /// Recognizes the sources that are shared memory: /dev/shm, and an emptyDir in memory or a part of one.
    pub fn find(source: &Path, target: &Path) -> io::Result<Option<Self>> {
        if is_empty_dir_in_memory(source)? || target == "/dev/shm" && is_tmpfs(source)? {
            return Self::like(source).map(Some);
        }
        if let [_, _, volume, subpaths, pod, ..] = Vec::from_iter(source.ancestors())[..]
            && subpaths.ends_with(SUBPATHS)
            && let whole = pod.join(EMPTY_DIRS).join(volume.file_name().unwrap_or_default())
            && is_empty_dir_in_memory(&whole)?
        {
            let mut tmpfs = Self::like(&whole)?;
            tmpfs.source.push(root_of_mount(source)?);
            return Ok(Some(tmpfs));
        }
        Ok(None)
    }

    fn like(path: &Path) -> io::Result<Self> {
        let file_system = statvfs(path)?;
        let root = path.metadata()?;
        let mut options = vec![format!("mode={:o}", root.mode() & 0o7777)];
        // With fsGroup, the kubelet gives an emptyDir another group.
        if is_empty_dir(path) {
            options.push(format!("gid={}", root.gid()));
        }
        let size = file_system.f_blocks * file_system.f_frsize;
        if size > 0 {
            options.push(format!("size={size}"));
        }
        // Linux reuses device numbers, but gives each tmpfs a random ID.
        let source = format!("{:x}-{}-{}", file_system.f_fsid, root.dev(), root.ino()).into();
        Ok(Self { source, options })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn mountinfo_escapes_are_decoded() {
        assert_eq!(super::unescape(br"/a\040b\134/c\012").as_os_str(), "/a b\\/c\n");
    }
}
