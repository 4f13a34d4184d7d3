//! Requests about a file's attributes.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use rustix::fs::{
    self, Access, AtFlags, FileType, Gid, Mode, OFlags, Statx, StatxFlags, StatxTimestamp,
    Timespec, Uid,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::agent::AgentRequest;
use super::files::OpenFile;
use super::nodes::{HostFile, Location, Nodes, Tracking, stat};
use super::owners::{Ownership, privileges};
use super::protocol::*;
use super::server::Server;
use super::versions::Validity;

/// Changes the ids that are given. `u32::MAX` means "unchanged" too, as it does to `chown`.
pub(super) fn set_owner(fd: &OwnedFd, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
    let uid = uid.filter(|&id| id != u32::MAX).map(Uid::from_raw);
    let gid = gid.filter(|&id| id != u32::MAX).map(Gid::from_raw);
    fs::chownat(fd, c"", uid, gid, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn mode_of(stat: &Statx) -> Mode {
    Mode::from_raw_mode(stat.stx_mode.into())
}

fn set_times(fd: &OwnedFd, change: &SetattrIn) -> Result<()> {
    use setattr::*;
    let time = |given, now, tv_sec, nanoseconds: u32| match change.valid & (given | now) {
        bits if bits & given == 0 => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        bits if bits & now != 0 => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        _ => Timespec { tv_sec, tv_nsec: nanoseconds.into() },
    };
    let times = fs::Timestamps {
        last_access: time(ATIME, ATIME_NOW, change.atime, change.atimensec),
        last_modification: time(MTIME, MTIME_NOW, change.mtime, change.mtimensec),
    };
    fs::utimensat(fd, c"", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
}

impl Server {
    /// Without submounts, the guest has one device number for all of the host's file systems. So
    /// the device is mixed into the inode number, or programs could take two files for the same
    /// one.
    fn inode_number(&self, stat: &Statx) -> u64 {
        let device = |stat: &Statx| u64::from(stat.stx_dev_major << 12 ^ stat.stx_dev_minor);
        if self.has_feature(init::SUBMOUNTS) {
            stat.stx_ino
        } else {
            stat.stx_ino ^ (device(stat) ^ device(&self.root.stat)) << 40
        }
    }

    /// The attributes of the host's file, in the guest's ids.
    pub(super) fn real_attr(&self, stat: &Statx) -> Attr {
        Attr {
            ino: self.inode_number(stat),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: stat.stx_atime.tv_sec,
            mtime: stat.stx_mtime.tv_sec,
            ctime: stat.stx_ctime.tv_sec,
            atimensec: stat.stx_atime.tv_nsec,
            mtimensec: stat.stx_mtime.tv_nsec,
            ctimensec: stat.stx_ctime.tv_nsec,
            mode: stat.stx_mode.into(),
            nlink: stat.stx_nlink,
            uid: self.options.users.to_guest(stat.stx_uid),
            gid: self.options.groups.to_guest(stat.stx_gid),
            rdev: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor) as u32,
            // Linux can't sync a DAX file unless its block size is the guest's page size, which 0
            // stands for.
            blksize: if self.options.window_size().is_some() { 0 } else { stat.stx_blksize },
            flags: 0,
        }
    }

    pub(super) fn stat_node(&self, node: u64) -> Result<HostFile<'static>> {
        let mut nodes = self.nodes.lock();
        let parent = nodes.get(node)?.parent;
        let location = nodes.location(node)?;
        drop(nodes);
        if let Location::Entry(directory, name) = &location
            && let Ok(stat) = stat(directory, name)
            && self.nodes.lock().get(node)?.is_file(&stat)
        {
            return Ok(HostFile { stat, location, parent });
        }
        let fd = if let Location::Open(fd) = location { fd } else { self.fd(node)? };
        Ok(HostFile { stat: stat(&fd, c"")?, location: Location::Open(fd), parent })
    }

    /// Records the attributes that the guest is about to get. Returns how long they are valid,
    /// given the `validity` that was obtained for the node's directory.
    pub(super) fn record_attr(
        &self,
        nodes: &mut Nodes,
        id: u64,
        attr: Attr,
        validity: Validity,
    ) -> Result<Validity> {
        let node = nodes.get(id)?;
        let is_known = node.attr.ctime != 0;
        let is_file = node.file_id.kind() == FileType::RegularFile;
        if self.is_layer() && is_known && !is_file && node.attr.differs_from(&attr) {
            self.agent.send(AgentRequest::DropCaches);
        }
        let is_watched = nodes.record_attr(id, attr, validity.version().is_some())?;
        Ok(if validity.version().is_some() && !is_watched { Validity::NONE } else { validity })
    }

    /// A node's attributes, how long they are valid, and the file's birth time if that is known.
    fn current_attr(&self, id: u64) -> Result<(Validity, Attr, Option<StatxTimestamp>)> {
        let nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        let tracking = nodes.tracking;
        let directory = if node.file_id.kind() == FileType::Directory { id } else { node.parent };
        let last_seen = node.attr;
        drop(nodes);
        let validity = self.validity(directory);
        let host_file = match (self.stat_node(id), tracking) {
            // A process holds a file that the host has deleted, and `fstat` must still work.
            (Err(Errno::STALE | Errno::NOENT), Tracking::Exact) => {
                return Ok((Validity::NONE, Attr { nlink: 0, ..last_seen }, None));
            }
            (Err(Errno::NOENT), Tracking::ByName) => {
                self.agent.send(AgentRequest::DropCaches);
                return Ok((validity, last_seen, None));
            }
            (host_file, _) => host_file?,
        };
        let mut attr = self.attr_of_node(&host_file, Some(id));
        let mut nodes = self.nodes.lock();
        if self.needs_dax(nodes.get(id)?) {
            attr.flags |= ATTR_DAX;
        }
        let has_birth = host_file.stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        let validity = self.record_attr(&mut nodes, id, attr, validity)?;
        Ok((validity, attr, has_birth.then_some(host_file.stat.stx_btime)))
    }

    pub(super) fn getattr(&self, node: u64) -> Result<AttrOut> {
        let (Validity(attr_valid, attr_valid_nsec), attr, _) = self.current_attr(node)?;
        Ok(AttrOut { attr_valid, attr_valid_nsec, attr, padding: 0 })
    }

    pub(super) fn statx(&self, node: u64) -> Result<StatxOut> {
        let (Validity(attr_valid, attr_valid_nsec), attr, birth_time) = self.current_attr(node)?;
        let Attr { ino, size, blocks, nlink, uid, gid, blksize, .. } = attr;
        let time = |seconds, nanoseconds| StatxTime { seconds, nanoseconds, padding: 0 };
        Ok(StatxOut {
            attr_valid,
            attr_valid_nsec,
            mask: StatxFlags::BASIC_STATS.bits()
                | birth_time.map_or(0, |_| StatxFlags::BTIME.bits()),
            mode: attr.mode as u16,
            rdev_major: fs::major(attr.rdev.into()),
            rdev_minor: fs::minor(attr.rdev.into()),
            ino,
            size,
            blocks,
            nlink,
            uid,
            gid,
            blksize,
            atime: time(attr.atime, attr.atimensec),
            btime: birth_time
                .map(|birth_time| time(birth_time.tv_sec, birth_time.tv_nsec))
                .unwrap_or_default(),
            ctime: time(attr.ctime, attr.ctimensec),
            mtime: time(attr.mtime, attr.mtimensec),
            ..Default::default()
        })
    }

    pub(super) fn set_mode(&self, fd: &OwnedFd, mode: Mode) -> Result<()> {
        fs::chmodat(&self.root.fd_directory, DecInt::from_fd(fd), mode, AtFlags::empty())
    }

    /// Translates the guest's ids, where given, to the host's.
    pub(super) fn host_ids(
        &self,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<(Option<u32>, Option<u32>)> {
        let uid = uid.map(|uid| self.options.users.to_host(uid).ok_or(Errno::INVAL));
        let gid = gid.map(|gid| self.options.groups.to_host(gid).ok_or(Errno::INVAL));
        Ok((uid.transpose()?, gid.transpose()?))
    }

    pub(super) fn set_ownership(&self, node: u64, change: Ownership) -> Result<()> {
        let fd = self.fd(node)?;
        let nodes = self.nodes.lock();
        let parent = nodes.get(node)?.parent;
        let kind = nodes.kind(node)?;
        drop(nodes);
        if change.mode.is_some() && kind == FileType::Symlink {
            return Err(Errno::OPNOTSUPP);
        }
        if self.has_virtual_owners() {
            return self.set_virtual_ownership(&fd, parent, change);
        }
        // Change the owner first, since `chown` clears the setuid bit.
        if change.uid.is_some() || change.gid.is_some() {
            let (uid, gid) = self.host_ids(change.uid, change.gid)?;
            set_owner(&fd, uid, gid)?;
        }
        if let Some(mode) = change.mode {
            self.set_mode(&fd, Mode::from_raw_mode(mode))?;
        }
        Ok(())
    }

    /// Clears the setuid and setgid bits, as a change by an unprivileged user must. The host's
    /// kernel doesn't clear them if the server is privileged, or if the bits are virtual.
    pub(super) fn drop_privileges(&self, node: u64) -> Result<()> {
        if !self.is_root() && !self.has_virtual_owners() {
            return Ok(());
        }
        let host_file = self.stat_node(node)?;
        let mode = self.attr_of_node(&host_file, Some(node)).mode;
        let may_change_mode = self.is_root() || host_file.stat.stx_uid == self.uid;
        if may_change_mode && mode & libc::S_IFMT == libc::S_IFREG && privileges(mode) != 0 {
            let mode = Some(mode & !privileges(mode));
            self.set_ownership(node, Ownership { mode, ..Ownership::default() })?;
        }
        Ok(())
    }

    pub(super) fn setattr(&self, node: u64, change: &SetattrIn) -> Result<AttrOut> {
        self.change_attributes(node, change)?;
        // Otherwise the inotify events of this change would invalidate its own reply.
        self.sync_version_table();
        self.getattr(node)
    }

    fn change_attributes(&self, node: u64, change: &SetattrIn) -> Result<()> {
        use setattr::*;
        let has = |bits| change.valid & bits != 0;
        if has(UID | GID | MODE) || has(ATIME) && !has(ATIME_NOW) || has(MTIME) && !has(MTIME_NOW) {
            self.check_owner(node)?;
        } else if has(ATIME | MTIME) {
            self.check_access(node, Access::WRITE_OK)?;
        }
        if has(UID | GID | MODE) {
            let uid = has(UID).then_some(change.uid);
            let gid = has(GID).then_some(change.gid);
            let mode = has(MODE).then_some(change.mode);
            self.set_ownership(node, Ownership { uid, gid, mode, device: None })?;
        }
        // Before `fallocate` or a DAX write, Linux sends an empty `SETATTR` to have the bits
        // cleared.
        let is_empty = !has(MODE | UID | GID | SIZE | ATIME | MTIME | CTIME);
        if is_empty || has(SIZE) && has(KILL_SUIDGID) {
            self.drop_privileges(node)?;
        }
        if has(SIZE) {
            let file = if has(FH) {
                self.file(change.fh)?
            } else {
                OpenFile::new(self.open_node(node, OFlags::WRONLY)?, node, OFlags::WRONLY)
            };
            self.before_write(&file)?;
            self.zero_range(&file, change.size..u64::MAX, || fs::ftruncate(&file.fd, change.size))?;
            if let Some(watcher) = self.size_watcher() {
                watcher.resized_by_guest(node, |_| change.size);
            }
        }
        if has(ATIME | MTIME) { set_times(&*self.fd(node)?, change) } else { Ok(()) }
    }

    pub(super) fn statfs(&self, node: u64) -> Result<StatfsOut> {
        let host = fs::fstatvfs(self.fd(node)?)?;
        Ok(StatfsOut {
            blocks: host.f_blocks,
            bfree: host.f_bfree,
            bavail: host.f_bavail,
            files: host.f_files,
            ffree: host.f_ffree,
            bsize: host.f_bsize as u32,
            namelen: host.f_namemax as u32,
            frsize: host.f_frsize as u32,
            ..Default::default()
        })
    }

    pub(super) fn readlink(&self, node: u64) -> Result<CString> {
        fs::readlinkat(self.fd(node)?, c"", Vec::new())
    }
}
