//! Decodes FUSE requests, and encodes their replies.

use std::ffi::CStr;
use std::sync::Arc;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Readable, Writable};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::agent::AgentRequest;
use super::creation::Caller;
use super::files::must_sync;
use super::filter::Filter;
use super::moved_directories::IfMoved;
use super::protocol::{opcode::*, *};
use super::server::Server;
use super::xattrs;

/// Enough for a name and the target of a symbolic link.
const MAX_STRINGS: usize = 1024 + libc::PATH_MAX as usize + 2;

/// What to do with a request that can't be answered at once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ServeMode {
    /// Return a [`Delay`].
    NonBlocking,
    /// Serve a slow request all the same.
    Blocking,
    /// Fail a request that would wait for a lock, with this error.
    FailLockWait(Errno),
}

/// Why a request has no reply yet.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delay {
    /// The request may wait for a disk or for the agent, and hasn't been started.
    Slow,
    /// The request has succeeded, but this reply must wait for [`Server::finish_slow_part`].
    Unfinished(Reply),
    /// The request waits for a lock that another owner holds.
    Blocked,
    /// The request waits for a change to a file that the guest watches.
    NoEvents,
}

/// A request's arguments, in order.
#[derive(Clone, Copy)]
struct Arguments<'a>(Readable<'a>);

impl Arguments<'_> {
    fn take<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.0.take().ok_or(Errno::INVAL)
    }

    /// Copies the strings at the end of a request out of guest memory, so that the guest can't
    /// change them after they are checked.
    fn strings(self, buffer: &mut [u8]) -> Result<Strings<'_>> {
        let buffer = buffer.get_mut(..self.0.len()).ok_or(Errno::NAMETOOLONG)?;
        self.0.copy_to(buffer);
        Ok(Strings(buffer))
    }
}

struct Strings<'a>(&'a [u8]);

impl<'a> Strings<'a> {
    fn string(&mut self) -> Result<&'a CStr> {
        let string = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[string.count_bytes() + 1..];
        Ok(string)
    }

    /// The name of an entry that should exist.
    fn name(&mut self, filter: &Filter) -> Result<&'a CStr> {
        match self.string()? {
            name if !is_entry_name(name) => Err(Errno::INVAL),
            name if !filter.shows(name) => Err(Errno::NOENT),
            name => Ok(name),
        }
    }

    /// The name of an entry to make or replace.
    fn new_name(&mut self, filter: &Filter) -> Result<&'a CStr> {
        self.name(filter).map_err(|errno| if errno == Errno::NOENT { Errno::PERM } else { errno })
    }
}

/// Whether a name can only mean an entry of its directory.
pub(super) fn is_entry_name(name: &CStr) -> bool {
    !matches!(name.to_bytes(), b"" | b"." | b"..") && !name.to_bytes().contains(&b'/')
}

fn reply<T: Immutable + IntoBytes + ?Sized>(mut out: Writable, value: &T) -> Result<usize> {
    out.put(value).map(|()| size_of_val(value)).ok_or(Errno::INVAL)
}

fn is_slow(opcode: u32) -> bool {
    matches!(opcode, FSYNC | FSYNCDIR | SYNCFS | FALLOCATE | COPY_FILE_RANGE)
}

/// Writes the header of the reply to the request with the id `unique`. The body is already in
/// place.
fn write_reply_header(chain: &Chain, unique: u64, result: Result<usize>) -> Reply {
    let (len, error) = match result {
        Ok(len) => (size_of::<OutHeader>() + len, 0),
        Err(errno) => (size_of::<OutHeader>(), -errno.raw_os_error()),
    };
    chain.writable().copy_from(OutHeader { len: len as u32, error, unique }.as_bytes());
    Reply { len, is_failure: result.is_err_and(|errno| FAILURES.contains(&errno)) }
}

/// The errors that count as failures in the device's statistics. Others, such as ENOENT, are
/// ordinary answers.
const FAILURES: [Errno; 7] =
    [Errno::DQUOT, Errno::FAULT, Errno::IO, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOSPC];

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reply {
    pub(super) len: usize,
    pub(super) is_failure: bool,
}

impl Reply {
    pub(super) const MALFORMED: Self = Self { len: 0, is_failure: true };
}

impl Server {
    /// Serves one request.
    pub(super) fn serve(
        &self,
        chain: &Chain,
        serve_mode: ServeMode,
    ) -> std::result::Result<Reply, Delay> {
        let mut request = chain.readable();
        let Some(header) = request.take::<InHeader>() else { return Ok(Reply::MALFORMED) };
        let len = (header.len as usize).saturating_sub(size_of::<InHeader>());
        let args = Arguments(request.limit(len));
        if matches!(header.opcode, FORGET | BATCH_FORGET | INTERRUPT) {
            // These requests have no reply in which to report that they are malformed.
            return Ok(Reply {
                len: 0,
                is_failure: self.dispatch_without_reply(&header, args).is_err(),
            });
        }
        let Some((_, out)) = chain.writable().split_at(size_of::<OutHeader>()) else {
            return Ok(Reply::MALFORMED);
        };
        if serve_mode == ServeMode::NonBlocking && is_slow(header.opcode) {
            return Err(Delay::Slow);
        }
        let dispatch = || self.dispatch(&header, args, out, serve_mode);
        let result = match (self.without_echo(&header, args.0, dispatch), header.opcode, serve_mode)
        {
            (Err(Errno::AGAIN), WAIT_EVENTS, ServeMode::NonBlocking) => {
                return Err(Delay::NoEvents);
            }
            (Err(Errno::AGAIN), SETLKW, _) if self.locks.is_interrupted(header.unique) => {
                Err(Errno::INTR)
            }
            (Err(Errno::AGAIN), SETLKW, ServeMode::NonBlocking) => return Err(Delay::Blocked),
            (Err(Errno::AGAIN), SETLKW, ServeMode::FailLockWait(errno)) => Err(errno),
            (Err(Errno::AGAIN), LOOKUP, ServeMode::NonBlocking) => return Err(Delay::Slow),
            (result, ..) => result,
        };
        if result == Err(Errno::MFILE) {
            warn_limited!(
                "a share has run out of file descriptors; raise the limit with `ulimit -n`"
            );
        }
        let reply = write_reply_header(chain, header.unique, result);
        if result.is_ok() && self.has_slow_part(&header, args) {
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
        let Some(header) = request.take::<InHeader>() else { return Reply::MALFORMED };
        if header.opcode != WRITE {
            if let Some(watcher) = self.size_watcher() {
                watcher.refresh(header.nodeid);
            }
            return reply;
        }
        let Some(write) = request.take::<IoIn>() else { return Reply::MALFORMED };
        match self.fsync(&FsyncIn { fh: write.fh, ..Default::default() }) {
            Ok(()) => reply,
            Err(error) => write_reply_header(chain, header.unique, Err(error)),
        }
    }

    /// Has the agent find out whether the thread behind a [`Delay::Blocked`] request has a signal
    /// pending.
    pub(super) fn check_for_signal(self: &Arc<Self>, chain: &Chain) {
        // Only Ringlet's kernel has this flag, and that kernel sends `INTERRUPT` itself.
        if !self.has_feature(init::FLOCK_DIRS)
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

    fn dispatch_without_reply(&self, header: &InHeader, mut args: Arguments) -> Result<()> {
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
        out: Writable,
        serve_mode: ServeMode,
    ) -> Result<usize> {
        if let SETATTR | SYMLINK | MKNOD | MKDIR | UNLINK | RMDIR | RENAME | RENAME2 | LINK
        | CREATE | TMPFILE | WRITE | FALLOCATE | COPY_FILE_RANGE | SETXATTR | REMOVEXATTR =
            header.opcode
        {
            self.begin_change()?;
            if header.nodeid == ROOT_ID && matches!(self.options.filter, Filter::Only(_)) {
                return Err(Errno::PERM);
            }
        }
        let node = header.nodeid;
        let no_body = |()| 0;
        match header.opcode {
            INIT => reply(out, &self.init(args.take()?, args.take().unwrap_or(0))?),
            DESTROY => {
                self.forget_all();
                Ok(0)
            }

            GETATTR => reply(out, &self.getattr(node)?),
            STATX => reply(out, &self.statx(node)?),
            SETATTR => reply(out, &self.setattr(node, &args.take()?)?),
            STATFS => reply(out, &self.statfs(node)?),
            READLINK => reply(out, self.readlink(node)?.to_bytes()),

            OPEN | OPENDIR => {
                let flags = OFlags::from_bits_retain(args.take::<OpenIn>()?.flags);
                reply(out, &self.open(node, flags)?)
            }
            RELEASE | RELEASEDIR => self.release(args.take()?).map(no_body),
            READ => self.read(&args.take()?, out),
            WRITE => reply(out, &self.write(&args.take()?, args.0)?),
            FSYNC | FSYNCDIR => self.fsync(&args.take()?).map(no_body),
            SYNCFS => self.syncfs(node).map(no_body),
            FALLOCATE => self.fallocate(&args.take()?).map(no_body),
            LSEEK => reply(out, &self.lseek(&args.take()?)?),
            COPY_FILE_RANGE => reply(out, &self.copy_file_range(&args.take()?)?),
            READDIR => self.list(&args.take()?, false, out),
            READDIRPLUS => self.list(&args.take()?, true, out),

            FLUSH if self.has_feature(init::POSIX_LOCKS) => self.flush(&args.take()?).map(no_body),
            GETLK => reply(out, &self.test_lock(&args.take()?)?),
            SETLK | SETLKW => self.set_lock(&args.take()?).map(no_body),

            WATCH if self.has_feature(init::WATCHES) => self.watch_for_guest(node).map(no_body),
            WAIT_EVENTS => self.take_events(out),
            UNWATCH => {
                self.stop_watching();
                Ok(0)
            }

            SETUPMAPPING => self.set_up_mapping(node, &args.take()?).map(no_body),
            REMOVEMAPPING => {
                for _ in 0..args.take::<u32>()? {
                    self.remove_mapping(&args.take()?)?;
                }
                Ok(0)
            }

            LOOKUP => {
                let if_moved = match serve_mode {
                    ServeMode::NonBlocking => IfMoved::Defer,
                    _ => IfMoved::AskAgent { thread: header.pid },
                };
                let buffer = &mut [0; MAX_STRINGS];
                let name = args.strings(buffer)?.name(&self.options.filter)?;
                reply(out, &self.lookup(node, name, if_moved)?)
            }
            SYMLINK | MKNOD | MKDIR | CREATE | TMPFILE | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 => self.dispatch_named(header, args, out),
            GETXATTR | SETXATTR | LISTXATTR | REMOVEXATTR if self.options.xattr => {
                self.dispatch_xattr(header, args, out)
            }
            // Linux stops sending the opcode, and either does without it or handles it locally.
            _ => Err(Errno::NOSYS),
        }
    }

    fn dispatch_named(
        &self,
        header: &InHeader,
        mut args: Arguments,
        out: Writable,
    ) -> Result<usize> {
        let InHeader { nodeid: parent, uid, gid, .. } = *header;
        let caller = |mode, umask| Caller { parent, uid, gid, mode, umask };
        let buffer = &mut [0; MAX_STRINGS];
        let filter = &self.options.filter;
        match header.opcode {
            SYMLINK => {
                let mut strings = args.strings(buffer)?;
                reply(
                    out,
                    &self.symlink(caller(0, 0), strings.new_name(filter)?, strings.string()?)?,
                )
            }
            MKNOD => {
                let MknodIn { mode, rdev, umask, .. } = args.take()?;
                reply(
                    out,
                    &self.mknod(
                        caller(mode, umask),
                        args.strings(buffer)?.new_name(filter)?,
                        rdev,
                    )?,
                )
            }
            MKDIR => {
                let MkdirIn { mode, umask } = args.take()?;
                reply(
                    out,
                    &self.mkdir(caller(mode, umask), args.strings(buffer)?.new_name(filter)?)?,
                )
            }
            CREATE | TMPFILE => {
                let CreateIn { flags, mode, umask, .. } = args.take()?;
                let name = if header.opcode == CREATE {
                    Some(args.strings(buffer)?.new_name(filter)?)
                } else {
                    None
                };
                let flags = OFlags::from_bits_retain(flags);
                reply(out, &self.create(caller(mode, umask), name, flags)?)
            }
            LINK => {
                let file = args.take()?;
                reply(out, &self.link(file, parent, args.strings(buffer)?.new_name(filter)?)?)
            }
            UNLINK | RMDIR => {
                let flags =
                    if header.opcode == RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                self.remove(parent, args.strings(buffer)?.name(filter)?, flags).map(|()| 0)
            }
            _ => {
                let rename = match header.opcode {
                    RENAME => Rename2In { newdir: args.take()?, ..Default::default() },
                    _ => args.take()?,
                };
                let mut strings = args.strings(buffer)?;
                self.rename(parent, strings.name(filter)?, &rename, strings.new_name(filter)?)
                    .map(|()| 0)
            }
        }
    }

    fn dispatch_xattr(
        &self,
        header: &InHeader,
        mut args: Arguments,
        out: Writable,
    ) -> Result<usize> {
        let node = header.nodeid;
        let XattrIn { size, flags } =
            if header.opcode == REMOVEXATTR { XattrIn::default() } else { args.take()? };
        let is_extended = header.opcode == SETXATTR && self.has_feature(init::SETXATTR_EXT);
        let [more_flags, _]: [u32; 2] = if is_extended { args.take()? } else { [0; 2] };
        let mut buffer = vec![0; args.0.len().min(xattrs::MAX_REQUEST)];
        let mut strings = args.strings(&mut buffer)?;
        let value = match header.opcode {
            GETXATTR => self.get_xattr(node, strings.string()?)?,
            LISTXATTR => self.list_xattrs(node)?,
            REMOVEXATTR => return self.remove_xattr(node, strings.string()?).map(|()| 0),
            _ => {
                let name = strings.string()?;
                let value = strings.0.get(..size as usize);
                let value = value.ok_or(Errno::INVAL)?.into();
                let kills_setgid = more_flags & SETXATTR_ACL_KILL_SGID != 0;
                return self.set_xattr(node, name, value, flags, kills_setgid).map(|()| 0);
            }
        };
        match size as usize {
            0 => reply(out, &XattrOut { size: value.len() as u32, padding: 0 }),
            size if size < value.len() => Err(Errno::RANGE),
            _ => reply(out, &value[..]),
        }
    }
}
