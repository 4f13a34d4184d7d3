//! Decodes FUSE requests, and encodes their replies.

use std::ffi::CStr;
use std::sync::Arc;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Readable, Writable};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::creation::Caller;
use super::files::must_sync;
use super::moved_directories::IfMoved;
use super::protocol::{opcode::*, *};
use super::server::Server;
use super::{AgentRequest, xattrs};

/// Room for a name and the target of a symbolic link.
const MAX_STRINGS: usize = 1024 + libc::PATH_MAX as usize + 2;

/// What becomes of a request that can't be answered at once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// It is left undone.
    None,
    /// A slow one is done.
    Ample,
    /// It fails with this.
    Spent(Errno),
}

/// Why a request was left undone.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delay {
    /// It may wait for a disk.
    Slow,
    /// It has been done and has this reply, which must wait for [`Server::finish_slow_part`].
    Unfinished(Reply),
    /// Somebody else has the lock.
    Blocked,
}

/// A request's arguments, in order.
#[derive(Clone, Copy)]
struct Arguments<'a>(Readable<'a>);

impl Arguments<'_> {
    fn take<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.0.take().ok_or(Errno::INVAL)
    }

    /// Copies out the strings that end a request, so that the guest can't change them once checked.
    fn strings(self, buffer: &mut [u8]) -> Result<Strings<'_>> {
        let buffer = buffer.get_mut(..self.0.len()).ok_or(Errno::NAMETOOLONG)?;
        self.0.copy_to(buffer);
        Ok(Strings(buffer))
    }
}

struct Strings<'a>(&'a [u8]);

impl<'a> Strings<'a> {
    fn text(&mut self) -> Result<&'a CStr> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[text.count_bytes() + 1..];
        Ok(text)
    }

    fn name(&mut self) -> Result<&'a CStr> {
        Some(self.text()?).filter(|name| is_entry_name(name)).ok_or(Errno::INVAL)
    }
}

/// Whether a name can only mean an entry of its directory.
pub(super) fn is_entry_name(name: &CStr) -> bool {
    !matches!(name.to_bytes(), b"" | b"." | b"..") && !name.to_bytes().contains(&b'/')
}

fn reply<T: Immutable + IntoBytes + ?Sized>(mut room: Writable, value: &T) -> Result<usize> {
    room.put(value).map(|()| size_of_val(value)).ok_or(Errno::INVAL)
}

fn is_slow(opcode: u32) -> bool {
    matches!(opcode, FSYNC | FSYNCDIR | SYNCFS | FALLOCATE | COPY_FILE_RANGE)
}

/// Writes the header of the reply to request number `unique`, whose body is in place.
fn finish(chain: &Chain, unique: u64, outcome: Result<usize>) -> Reply {
    let (len, error) = match outcome {
        Ok(len) => (size_of::<OutHeader>() + len, 0),
        Err(errno) => (size_of::<OutHeader>(), -errno.raw_os_error()),
    };
    chain.writable().copy_from(OutHeader { len: len as u32, error, unique }.as_bytes());
    Reply { len, is_failure: outcome.is_err_and(|errno| FAILURES.contains(&errno)) }
}

/// The errors that tell of trouble. The others are ordinary answers, such as that a name is free.
const FAILURES: [Errno; 7] =
    [Errno::DQUOT, Errno::FAULT, Errno::IO, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOSPC];

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reply {
    pub(super) len: usize,
    pub(super) is_failure: bool,
}

impl Reply {
    pub(super) const IMPOSSIBLE: Self = Self { len: 0, is_failure: true };
}

impl Server {
    /// Serves one request.
    pub(super) fn serve(
        &self,
        chain: &Chain,
        patience: Patience,
    ) -> std::result::Result<Reply, Delay> {
        let mut request = chain.readable();
        let Some(header) = request.take::<InHeader>() else { return Ok(Reply::IMPOSSIBLE) };
        let len = (header.len as usize).saturating_sub(size_of::<InHeader>());
        let args = Arguments(request.limit(len));
        if matches!(header.opcode, FORGET | BATCH_FORGET | INTERRUPT) {
            // These have no reply in which to report a malformed request.
            return Ok(Reply { len: 0, is_failure: self.take_note(&header, args).is_err() });
        }
        let Some((_, room)) = chain.writable().split_at(size_of::<OutHeader>()) else {
            return Ok(Reply::IMPOSSIBLE);
        };
        if patience == Patience::None && is_slow(header.opcode) {
            return Err(Delay::Slow);
        }
        let outcome = match (self.dispatch(&header, args, room, patience), header.opcode, patience)
        {
            (Err(Errno::AGAIN), SETLKW, _) if self.locks.is_interrupted(header.unique) => {
                Err(Errno::INTR)
            }
            (Err(Errno::AGAIN), SETLKW, Patience::None) => return Err(Delay::Blocked),
            (Err(Errno::AGAIN), SETLKW, Patience::Spent(errno)) => Err(errno),
            (Err(Errno::AGAIN), LOOKUP, Patience::None) => return Err(Delay::Slow),
            (outcome, ..) => outcome,
        };
        if outcome == Err(Errno::MFILE) {
            warn_limited!("a share has run out of descriptors; raise the limit with `ulimit -n`");
        }
        let reply = finish(chain, header.unique, outcome);
        if outcome.is_ok() && self.has_slow_part(&header, args) {
            return Err(Delay::Unfinished(reply));
        }
        Ok(reply)
    }

    /// Whether a request that has succeeded needs [`finish_slow_part`](Self::finish_slow_part).
    fn has_slow_part(&self, header: &InHeader, mut args: Arguments) -> bool {
        match header.opcode {
            // Only the sync goes to the thread pool, so that appends keep their order.
            WRITE => args.take().is_ok_and(|write| must_sync(&write)),
            // The lock's new holder must see what its last holder has appended.
            SETLK | SETLKW => {
                self.size_watcher().is_some_and(|watcher| watcher.is_outdated(header.nodeid))
            }
            _ => false,
        }
    }

    /// Finishes a request that was [`Delay::Unfinished`] with `reply`: syncs a write, or has the guest
    /// fetch the size of a file that it has locked.
    pub(super) fn finish_slow_part(&self, chain: &Chain, reply: Reply) -> Reply {
        let mut request = chain.readable();
        let Some(header) = request.take::<InHeader>() else { return Reply::IMPOSSIBLE };
        if header.opcode != WRITE {
            if let Some(watcher) = self.size_watcher() {
                watcher.refresh(header.nodeid);
            }
            return reply;
        }
        let Some(write) = request.take::<IoIn>() else { return Reply::IMPOSSIBLE };
        match self.fsync(&FsyncIn { fh: write.fh, ..Default::default() }) {
            Ok(()) => reply,
            Err(error) => finish(chain, header.unique, Err(error)),
        }
    }

    /// Has the agent find out whether the sender of a [`Delay::Blocked`] request has got a signal.
    pub(super) fn check_for_signal(self: &Arc<Self>, chain: &Chain) {
        // A kernel with this flag is Ringlet's, and sends `INTERRUPT`.
        if !self.has(init::FLOCK_DIRS)
            && let Some(InHeader { pid: thread, unique, .. }) = chain.readable().take()
        {
            let server = Arc::downgrade(self);
            let on_signal = Box::new(move || {
                if let Some(server) = server.upgrade() {
                    server.locks.interrupt(unique);
                }
            });
            self.agent.send(AgentRequest::CheckSignal { thread, on_signal });
        }
    }

    fn take_note(&self, header: &InHeader, mut args: Arguments) -> Result<()> {
        match header.opcode {
            FORGET => self.forget(header.nodeid, args.take()?),
            INTERRUPT => self.locks.interrupt(args.take()?),
            _ => {
                for _ in 0..args.take::<BatchForgetIn>()?.count {
                    let ForgetOne { nodeid, nlookup } = args.take()?;
                    self.forget(nodeid, nlookup);
                }
            }
        }
        Ok(())
    }

    fn dispatch(
        &self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
        patience: Patience,
    ) -> Result<usize> {
        if let SETATTR | SYMLINK | MKNOD | MKDIR | UNLINK | RMDIR | RENAME | RENAME2 | LINK
        | CREATE | TMPFILE | WRITE | FALLOCATE | COPY_FILE_RANGE | SETXATTR | REMOVEXATTR =
            header.opcode
        {
            self.begin_change()?;
        }
        let (node, empty) = (header.nodeid, |()| 0);
        match header.opcode {
            INIT => reply(room, &self.init(args.take()?, args.take().unwrap_or(0))?),
            DESTROY => {
                self.forget_all();
                Ok(0)
            }

            GETATTR => reply(room, &self.getattr(node)?),
            STATX => reply(room, &self.statx(node)?),
            SETATTR => reply(room, &self.setattr(node, &args.take()?)?),
            STATFS => reply(room, &self.statfs(node)?),
            READLINK => reply(room, self.readlink(node)?.to_bytes()),

            OPEN | OPENDIR => {
                let flags = OFlags::from_bits_retain(args.take::<OpenIn>()?.flags);
                reply(room, &self.open(node, flags)?)
            }
            RELEASE | RELEASEDIR => self.release(args.take()?).map(empty),
            READ => self.read(&args.take()?, room),
            WRITE => reply(room, &self.write(&args.take()?, args.0)?),
            FSYNC | FSYNCDIR => self.fsync(&args.take()?).map(empty),
            SYNCFS => self.syncfs(node).map(empty),
            FALLOCATE => self.fallocate(&args.take()?).map(empty),
            LSEEK => reply(room, &self.lseek(&args.take()?)?),
            COPY_FILE_RANGE => reply(room, &self.copy_file_range(&args.take()?)?),
            READDIR => self.list(&args.take()?, false, room),
            READDIRPLUS => self.list(&args.take()?, true, room),

            FLUSH if self.has(init::POSIX_LOCKS) => self.flush(&args.take()?).map(empty),
            GETLK => reply(room, &self.test_lock(&args.take()?)?),
            SETLK | SETLKW => self.set_lock(&args.take()?).map(empty),

            SETUPMAPPING => self.set_up_mapping(node, &args.take()?).map(empty),
            REMOVEMAPPING => (0..args.take::<u32>()?)
                .try_for_each(|_| self.remove_mapping(&args.take()?))
                .map(empty),

            LOOKUP => {
                let if_moved = match patience {
                    Patience::None => IfMoved::Defer,
                    _ => IfMoved::AskAgent { thread: header.pid },
                };
                let buffer = &mut [0; MAX_STRINGS];
                reply(room, &self.lookup(node, args.strings(buffer)?.name()?, if_moved)?)
            }
            SYMLINK | MKNOD | MKDIR | CREATE | TMPFILE | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 => self.dispatch_named(header, args, room),
            GETXATTR | SETXATTR | LISTXATTR | REMOVEXATTR if self.options.xattr => {
                self.dispatch_xattr(header, args, room)
            }
            // Linux stops asking, and does without or does it locally.
            _ => Err(Errno::NOSYS),
        }
    }

    fn dispatch_named(
        &self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
    ) -> Result<usize> {
        let InHeader { nodeid: parent, uid, gid, .. } = *header;
        let caller = |mode, umask| Caller { parent, uid, gid, mode, umask };
        let buffer = &mut [0; MAX_STRINGS];
        match header.opcode {
            SYMLINK => {
                let mut strings = args.strings(buffer)?;
                reply(room, &self.symlink(caller(0, 0), strings.name()?, strings.text()?)?)
            }
            MKNOD => {
                let MknodIn { mode, rdev, umask, .. } = args.take()?;
                reply(room, &self.mknod(caller(mode, umask), args.strings(buffer)?.name()?, rdev)?)
            }
            MKDIR => {
                let MkdirIn { mode, umask } = args.take()?;
                reply(room, &self.mkdir(caller(mode, umask), args.strings(buffer)?.name()?)?)
            }
            CREATE | TMPFILE => {
                let CreateIn { flags, mode, umask, .. } = args.take()?;
                let name = (header.opcode == CREATE).then(|| args.strings(buffer)?.name());
                let flags = OFlags::from_bits_retain(flags);
                reply(room, &self.create(caller(mode, umask), name.transpose()?, flags)?)
            }
            LINK => {
                let file = args.take()?;
                reply(room, &self.link(file, parent, args.strings(buffer)?.name()?)?)
            }
            UNLINK | RMDIR => {
                let flags =
                    if header.opcode == RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                self.remove(parent, args.strings(buffer)?.name()?, flags).map(|()| 0)
            }
            _ => {
                let rename = match header.opcode {
                    RENAME => Rename2In { newdir: args.take()?, ..Default::default() },
                    _ => args.take()?,
                };
                let mut strings = args.strings(buffer)?;
                self.rename(parent, strings.name()?, &rename, strings.name()?).map(|()| 0)
            }
        }
    }

    fn dispatch_xattr(
        &self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
    ) -> Result<usize> {
        let node = header.nodeid;
        let XattrIn { size, flags } =
            if header.opcode == REMOVEXATTR { XattrIn::default() } else { args.take()? };
        let is_extended = header.opcode == SETXATTR && self.has(init::SETXATTR_EXT);
        let [more_flags, _]: [u32; 2] = if is_extended { args.take()? } else { [0; 2] };
        let mut buffer = vec![0; args.0.len().min(xattrs::MAX_REQUEST)];
        let mut strings = args.strings(&mut buffer)?;
        let found = match header.opcode {
            GETXATTR => self.get_xattr(node, strings.text()?)?,
            LISTXATTR => self.list_xattrs(node)?,
            REMOVEXATTR => return self.remove_xattr(node, strings.text()?).map(|()| 0),
            _ => {
                let (name, value) = (strings.text()?, strings.0.get(..size as usize));
                let value = value.ok_or(Errno::INVAL)?.into();
                let kills_setgid = more_flags & SETXATTR_ACL_KILL_SGID != 0;
                return self.set_xattr(node, name, value, flags, kills_setgid).map(|()| 0);
            }
        };
        match size as usize {
            0 => reply(room, &XattrOut { size: found.len() as u32, padding: 0 }),
            size if size < found.len() => Err(Errno::RANGE),
            _ => reply(room, &found[..]),
        }
    }
}
