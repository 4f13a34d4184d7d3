//! Decodes FUSE requests and dispatches them.

use std::ffi::CStr;

use parking_lot::Mutex;
use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::{Errno, Result};
use slab::Slab;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::files::{self, OpenFile};
use super::nodes::{Nodes, Root};
use super::protocol::{opcode::*, *};
use super::{Access, Cache, Options, xattrs};

const MAX_PAGES: u16 = 256;
/// Room for a name and the target of a symbolic link.
const MAX_STRINGS: usize = 1024 + libc::PATH_MAX as usize + 2;

pub(super) struct Server {
    root: Root,
    pub(super) options: Options,
    pub(super) nodes: Nodes,
    pub(super) files: Slab<OpenFile>,
    /// Whether new files can be given to the guest user who makes them.
    pub(super) is_root: bool,
    /// Whether anything has changed since the file system was last synced.
    pub(super) dirty: bool,
    /// Whether the guest agreed to gather writes.
    pub(super) writeback: bool,
}

/// A request's arguments, in order.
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

    /// A name that can only mean an entry of its directory.
    fn name(&mut self) -> Result<&'a CStr> {
        let name = self.text()?;
        match name.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            _ => Ok(name),
        }
    }
}

fn reply<T: Immutable + IntoBytes + ?Sized>(mut room: Writable, value: &T) -> Result<usize> {
    room.put(value).map(|()| size_of_val(value)).ok_or(Errno::INVAL)
}

/// Serves one request, and returns the length of the reply.
pub(super) fn handle(server: &Mutex<Server>, mut request: Readable, room: Writable) -> usize {
    let Some(header) = request.take::<InHeader>() else { return 0 };
    let len = (header.len as usize).saturating_sub(size_of::<InHeader>());
    let arguments = Arguments(request.limit(len));
    if matches!(header.opcode, FORGET | BATCH_FORGET) {
        // These have no reply in which to report a malformed request.
        let _ = server.lock().forget(&header, arguments);
        return 0;
    }
    let Some((header_room, room)) = room.split_at(size_of::<OutHeader>()) else { return 0 };
    let (len, error) = match dispatch(server, &header, arguments, room) {
        Ok(len) => (size_of::<OutHeader>() + len, 0),
        Err(errno) => (size_of::<OutHeader>(), -errno.raw_os_error()),
    };
    header_room.copy_from(OutHeader { len: len as u32, error, unique: header.unique }.as_bytes());
    len
}

/// Requests that move data do so without the lock, so that queues work side by side.
fn dispatch(
    server: &Mutex<Server>,
    header: &InHeader,
    mut args: Arguments,
    room: Writable,
) -> Result<usize> {
    let file = |handle| server.lock().file(handle);
    match header.opcode {
        READ => {
            let read: IoIn = args.take()?;
            files::read(&*file(read.fh)?, &read, room)
        }
        WRITE => {
            let write: IoIn = args.take()?;
            let writeback = {
                let mut server = server.lock();
                server.begin_change().map(|()| server.writeback)?
            };
            reply(room, &files::write(&*file(write.fh)?, &write, args.0, writeback)?)
        }
        FSYNC | FSYNCDIR => {
            let sync: FsyncIn = args.take()?;
            files::fsync(&*file(sync.fh)?, &sync).map(|()| 0)
        }
        _ => server.lock().dispatch(header, args, room),
    }
}

impl Server {
    pub(super) fn new(root: Root, options: Options) -> Self {
        let view = match &options.access {
            Access::Partial(view) => Some(view.clone()),
            Access::ReadWrite | Access::ReadOnly => None,
        };
        Self {
            nodes: Nodes::new(&root, view),
            root,
            options,
            files: Slab::new(),
            is_root: rustix::process::geteuid().is_root(),
            dirty: false,
            writeback: false,
        }
    }

    /// The one gate for everything that changes the directory.
    pub(super) fn begin_change(&mut self) -> Result<()> {
        if !matches!(self.options.access, Access::ReadWrite) {
            return Err(Errno::ROFS);
        }
        self.dirty = true;
        Ok(())
    }

    fn dispatch(
        &mut self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
    ) -> Result<usize> {
        if let SETATTR | SYMLINK | MKNOD | MKDIR | UNLINK | RMDIR | RENAME | RENAME2 | LINK
        | CREATE | FALLOCATE | SETXATTR | REMOVEXATTR = header.opcode
        {
            self.begin_change()?;
        }
        let node = header.nodeid;
        match header.opcode {
            INIT => reply(room, &self.init(args.take()?)?),
            DESTROY => {
                self.forget_all();
                Ok(0)
            }

            GETATTR => reply(room, &self.getattr(node)?),
            SETATTR => reply(room, &self.setattr(node, &args.take()?)?),
            STATFS => reply(room, &self.statfs(node)?),
            READLINK => reply(room, self.readlink(node)?.to_bytes()),

            OPEN | OPENDIR => {
                let flags = OFlags::from_bits_retain(args.take::<OpenIn>()?.flags);
                reply(room, &self.open(node, flags)?)
            }
            RELEASE | RELEASEDIR => self.release(args.take()?).map(|()| 0),
            SYNCFS => self.syncfs().map(|()| 0),
            FALLOCATE => self.fallocate(&args.take()?).map(|()| 0),
            LSEEK => reply(room, &self.lseek(&args.take()?)?),
            READDIR => self.list(&args.take()?, false, room),
            READDIRPLUS => self.list(&args.take()?, true, room),

            LOOKUP | SYMLINK | MKNOD | MKDIR | CREATE | LINK | UNLINK | RMDIR | RENAME
            | RENAME2 => self.dispatch_named(header, args, room),
            GETXATTR | SETXATTR | LISTXATTR | REMOVEXATTR if self.options.xattr => {
                self.dispatch_xattr(header, args, room)
            }
            // Linux stops asking, and does without or does it locally.
            _ => Err(Errno::NOSYS),
        }
    }

    fn dispatch_named(
        &mut self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
    ) -> Result<usize> {
        let parent = header.nodeid;
        let buffer = &mut [0; MAX_STRINGS];
        match header.opcode {
            LOOKUP => reply(room, &self.lookup(parent, args.strings(buffer)?.name()?)?),
            SYMLINK => {
                let mut strings = args.strings(buffer)?;
                reply(room, &self.symlink(header, strings.name()?, strings.text()?)?)
            }
            MKNOD => {
                let MknodIn { mode, .. } = args.take()?;
                reply(room, &self.mknod(header, args.strings(buffer)?.name()?, mode)?)
            }
            MKDIR => {
                let MkdirIn { mode, .. } = args.take()?;
                reply(room, &self.mkdir(header, args.strings(buffer)?.name()?, mode)?)
            }
            CREATE => {
                let create = args.take()?;
                reply(room, &self.create(header, args.strings(buffer)?.name()?, &create)?)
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
        &mut self,
        header: &InHeader,
        mut args: Arguments,
        room: Writable,
    ) -> Result<usize> {
        let node = header.nodeid;
        let XattrIn { size, flags } =
            if header.opcode == REMOVEXATTR { XattrIn::default() } else { args.take()? };
        let mut buffer = vec![0; args.0.len().min(xattrs::MAX_REQUEST)];
        let mut strings = args.strings(&mut buffer)?;
        let found = match header.opcode {
            GETXATTR => self.get_xattr(node, strings.text()?)?,
            LISTXATTR => self.list_xattrs(node)?,
            REMOVEXATTR => return self.remove_xattr(node, strings.text()?).map(|()| 0),
            _ => {
                let (name, value) = (strings.text()?, strings.0.get(..size as usize));
                return self.set_xattr(node, name, value.ok_or(Errno::INVAL)?, flags).map(|()| 0);
            }
        };
        match size as usize {
            0 => reply(room, &XattrOut { size: found.len() as u32, padding: 0 }),
            size if size < found.len() => Err(Errno::RANGE),
            _ => reply(room, &found[..]),
        }
    }

    fn init(&mut self, guest: InitIn) -> Result<InitOut> {
        if guest.major != MAJOR || guest.minor < OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.forget_all();
        let always = init::ASYNC_READ
            | init::BIG_WRITES
            | init::DO_READDIRPLUS
            | init::READDIRPLUS_AUTO
            | init::ASYNC_DIO
            | init::PARALLEL_DIROPS
            | init::MAX_PAGES;
        let caching = match self.options.cache {
            Cache::Never | Cache::Auto => init::AUTO_INVAL_DATA,
            Cache::Always => init::CACHE_SYMLINKS,
        };
        self.writeback = self.options.writeback && guest.flags & init::WRITEBACK_CACHE != 0;
        let writeback = if self.writeback { init::WRITEBACK_CACHE } else { 0 };
        Ok(InitOut {
            major: MAJOR,
            minor: MINOR,
            max_readahead: guest.max_readahead,
            flags: guest.flags & (always | caching | writeback),
            max_background: 64,
            congestion_threshold: 48,
            max_write: u32::from(MAX_PAGES) * 4096,
            time_gran: 1,
            max_pages: MAX_PAGES,
            ..Default::default()
        })
    }

    fn forget_all(&mut self) {
        *self = Self { dirty: self.dirty, ..Self::new(self.root.clone(), self.options.clone()) };
    }

    fn forget(&mut self, header: &InHeader, mut args: Arguments) -> Result<()> {
        if header.opcode == FORGET {
            self.nodes.forget(header.nodeid, args.take()?);
            return Ok(());
        }
        for _ in 0..args.take::<BatchForgetIn>()?.count {
            let ForgetOne { nodeid, nlookup } = args.take()?;
            self.nodes.forget(nodeid, nlookup);
        }
        Ok(())
    }
}
