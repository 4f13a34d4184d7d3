//! Requests about a file's attributes.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Statx, Timespec, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::Cache;
use super::nodes::stat;
use super::protocol::{Attr, AttrOut, EntryOut, SetattrIn, StatfsOut, setattr};
use super::server::Server;

fn attr(stat: &Statx) -> Attr {
    let (major, minor) = (stat.stx_rdev_major, stat.stx_rdev_minor);
    Attr {
        ino: stat.stx_ino,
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
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        rdev: fs::makedev(major, minor) as u32,
        blksize: stat.stx_blksize,
        flags: 0,
    }
}

/// Changes the ids that are given. To `chown`, all ones means "unchanged" as well.
pub(super) fn set_owner(fd: &OwnedFd, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
    let uid = uid.filter(|&id| id != u32::MAX).map(Uid::from_raw);
    let gid = gid.filter(|&id| id != u32::MAX).map(Gid::from_raw);
    fs::chownat(fd, c"", uid, gid, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
}

impl Server {
    fn seconds_valid(&self) -> u64 {
        match self.options.cache {
            Cache::Never => 0,
            Cache::Auto => 1,
            Cache::Always => u32::MAX.into(),
        }
    }

    pub(super) fn entry(&self, nodeid: u64, stat: &Statx) -> EntryOut {
        let valid = self.seconds_valid();
        EntryOut {
            nodeid,
            entry_valid: valid,
            attr_valid: valid,
            attr: attr(stat),
            ..Default::default()
        }
    }

    pub(super) fn getattr(&mut self, node: u64) -> Result<AttrOut> {
        let attr = attr(&stat(self.nodes.fd(node)?, c"")?);
        Ok(AttrOut { attr_valid: self.seconds_valid(), attr, ..Default::default() })
    }

    pub(super) fn setattr(&mut self, node: u64, change: &SetattrIn) -> Result<AttrOut> {
        let fd = self.nodes.fd(node)?;
        let has = |bits| change.valid & bits != 0;
        // The owner comes first, since changing it clears the setuid bit.
        if has(setattr::UID | setattr::GID) {
            let (uid, gid) = (has(setattr::UID), has(setattr::GID));
            set_owner(&fd, uid.then_some(change.uid), gid.then_some(change.gid))?;
        }
        if has(setattr::MODE) {
            if self.nodes.kind(node)? == FileType::Symlink {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmod(self.path_of(&fd), Mode::from_raw_mode(change.mode))?;
        }
        if has(setattr::SIZE) && has(setattr::FH) {
            fs::ftruncate(self.file(change.fh)?, change.size)?;
        } else if has(setattr::SIZE) {
            fs::ftruncate(self.open_node(node, OFlags::WRONLY)?, change.size)?;
        }
        if has(setattr::ATIME | setattr::MTIME) {
            let time = |given, now, tv_sec, nanoseconds: u32| match (has(given), has(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                (true, false) => Timespec { tv_sec, tv_nsec: nanoseconds.into() },
            };
            let times = Timestamps {
                last_access: time(
                    setattr::ATIME,
                    setattr::ATIME_NOW,
                    change.atime,
                    change.atimensec,
                ),
                last_modification: time(
                    setattr::MTIME,
                    setattr::MTIME_NOW,
                    change.mtime,
                    change.mtimensec,
                ),
            };
            fs::utimensat(&fd, c"", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        }
        self.getattr(node)
    }

    pub(super) fn statfs(&mut self, node: u64) -> Result<StatfsOut> {
        let host = fs::fstatvfs(self.nodes.fd(node)?)?;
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

    pub(super) fn readlink(&mut self, node: u64) -> Result<CString> {
        fs::readlinkat(self.nodes.fd(node)?, c"", Vec::new())
    }
}
