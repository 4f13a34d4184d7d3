//! The kinds of FUSE request that are measured.

use ringlet_devices::fs::protocol::opcode::*;
use ringlet_devices::fs::protocol::*;
use ringlet_test_driver::Driver;
use zerocopy::{FromBytes, IntoBytes};

use super::requests::{Job, OUT_HEADER, RequestArea, call};
use crate::host::{FILES, PAGE, Random};
use crate::load::{DATA, readable, writable};

fn look_up(driver: &mut Driver, parent: u64, name: &str) -> u64 {
    let reply = call(driver, LOOKUP, parent, format!("{name}\0").as_bytes());
    EntryOut::read_from_bytes(&reply).unwrap().nodeid
}

/// Returns the node and the handle of an entry of the root.
fn open(driver: &mut Driver, opcode: u32, name: &str, flags: i32) -> (u64, u64) {
    let node = look_up(driver, ROOT_ID, name);
    let reply =
        call(driver, opcode, node, OpenIn { flags: flags as u32, open_flags: 0 }.as_bytes());
    (node, OpenOut::read_from_bytes(&reply).unwrap().fh)
}

pub struct Lookups {
    directory: u64,
    names: Vec<String>,
    random: Random,
}

impl Job for Lookups {
    fn begin(driver: &mut Driver) -> Self {
        let names = (0..FILES).map(|index| format!("{index:04}\0")).collect();
        Self { directory: look_up(driver, ROOT_ID, "many"), names, random: Random::default() }
    }

    fn next(&mut self, mut area: RequestArea) -> u64 {
        let name = &self.names[self.random.below(FILES) as usize];
        area.request_with_reply(LOOKUP, self.directory, name.as_bytes(), size_of::<EntryOut>())
    }
}

pub struct Attributes {
    nodes: Vec<u64>,
    random: Random,
}

impl Job for Attributes {
    fn begin(driver: &mut Driver) -> Self {
        let directory = look_up(driver, ROOT_ID, "many");
        let nodes = (0..FILES).map(|index| look_up(driver, directory, &format!("{index:04}")));
        Self { nodes: nodes.collect(), random: Random::default() }
    }

    fn next(&mut self, mut area: RequestArea) -> u64 {
        area.request_with_reply(
            GETATTR,
            self.nodes[self.random.below(FILES) as usize],
            &[0; 16],
            size_of::<AttrOut>(),
        )
    }
}

/// Each request area creates, releases, unlinks and forgets an empty file, over and over.
pub struct Creations {
    directory: u64,
    /// Numbers the files. It starts from the current time, because an earlier run may have left
    /// files behind.
    serial: u128,
}

impl Job for Creations {
    fn begin(driver: &mut Driver) -> Self {
        let serial = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos();
        Self { directory: look_up(driver, ROOT_ID, "new"), serial }
    }

    fn next(&mut self, mut area: RequestArea) -> u64 {
        const NAME: usize = DATA + 1024;
        // The later replies have no body, so the reply to CREATE is still there.
        let CreateOut { entry, open } = area.get(DATA + OUT_HEADER);
        match area.get::<InHeader>(0).opcode {
            CREATE => area.request_with_reply(RELEASE, entry.nodeid, [open.fh, 0, 0].as_bytes(), 0),
            RELEASE => {
                area.request_with_reply(UNLINK, self.directory, &area.get::<[u8; 17]>(NAME), 0)
            }
            UNLINK => {
                area.request(FORGET, entry.nodeid, 1u64.as_bytes(), 0);
                OUT_HEADER as u64
            }
            _ => {
                self.serial += 1;
                let name = format!("{:016x}\0", self.serial);
                area.bytes.offset(NAME).unwrap().copy_from(name.as_bytes());
                let flags = (libc::O_WRONLY | libc::O_CREAT) as u32;
                let how = CreateIn { flags, mode: libc::S_IFREG | 0o644, ..Default::default() };
                let argument = [how.as_bytes(), name.as_bytes()].concat();
                area.request_with_reply(CREATE, self.directory, &argument, size_of::<CreateOut>())
            }
        }
    }
}

/// Lists a directory over and over, a page at a time.
pub struct Listings {
    node: u64,
    /// Each request, and the length of its reply.
    pages: Vec<(IoIn, usize)>,
    turn: usize,
}

impl Job for Listings {
    const PAGES: usize = 2;

    fn begin(driver: &mut Driver) -> Self {
        /// An entry whose name has up to eight bytes.
        const ENTRY: usize = size_of::<EntryOut>() + size_of::<Dirent>() + 8;
        let (node, fh) = open(driver, OPENDIR, "many", libc::O_RDONLY);
        let mut request = IoIn { fh, size: PAGE, ..Default::default() };
        let mut pages = Vec::new();
        loop {
            let reply = call(driver, READDIRPLUS, node, request.as_bytes());
            let Some(last) = reply.chunks(ENTRY).last() else { break };
            pages.push((request, reply.len()));
            request.offset =
                Dirent::read_from_prefix(&last[size_of::<EntryOut>()..]).unwrap().0.off;
        }
        assert_eq!(pages.len(), (FILES as usize + 2).div_ceil(PAGE as usize / ENTRY));
        Self { node, pages, turn: 0 }
    }

    fn next(&mut self, mut area: RequestArea) -> u64 {
        let (request, len) = self.pages[self.turn % self.pages.len()];
        self.turn += 1;
        area.request_with_reply(READDIRPLUS, self.node, request.as_bytes(), PAGE as usize);
        (OUT_HEADER + len) as u64
    }
}

/// Reads or writes, with a descriptor for each page.
pub struct Transfers<const OPCODE: u32, const PAGES: usize> {
    node: u64,
    fh: u64,
    random: Random,
}

impl<const OPCODE: u32, const PAGES: usize> Job for Transfers<OPCODE, PAGES> {
    const PAGES: usize = PAGES + (OPCODE == WRITE) as usize;

    fn begin(driver: &mut Driver) -> Self {
        let (node, fh) = match OPCODE {
            READ => open(driver, OPEN, "data", libc::O_RDONLY),
            _ => open(driver, OPEN, "scratch", libc::O_RDWR),
        };
        Self { node, fh, random: Random::default() }
    }

    fn next(&mut self, mut area: RequestArea) -> u64 {
        const PAGE_LEN: usize = PAGE as usize;
        let len = PAGES * PAGE_LEN;
        let offset = self.random.offset() / len as u64 * len as u64;
        let request = IoIn { fh: self.fh, offset, size: len as u32, ..Default::default() };
        // Use the pages in reverse order. A guest's pages are seldom adjacent, and a server could
        // merge adjacent ones.
        let pages = (0..PAGES).map(|index| DATA + (PAGES - index) % PAGES * PAGE_LEN);
        if OPCODE == READ {
            area.request(READ, self.node, request.as_bytes(), 0);
            area.add([writable(128, OUT_HEADER)]);
            area.add(pages.map(|page| writable(page, PAGE_LEN)));
            return offset;
        }
        area.request(WRITE, self.node, request.as_bytes(), len);
        area.add(pages.map(|page| readable(page + PAGE_LEN, PAGE_LEN)));
        area.add_reply_buffers(size_of::<WriteOut>());
        (OUT_HEADER + size_of::<WriteOut>()) as u64
    }
}
