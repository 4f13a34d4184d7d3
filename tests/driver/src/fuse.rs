//! A FUSE client on a virtio-fs device. Each error is the errno of a reply.

use ringlet_devices::fs::protocol::{opcode::*, *};
use zerocopy::{FromBytes, IntoBytes};

use crate::Driver;

/// The high-priority queue, for requests that have no reply.
pub const PRIORITY: usize = 0;
/// The first queue for all other requests.
pub const REQUESTS: usize = 1;

/// A mounted file system.
pub struct Mount {
    /// The device.
    pub driver: Driver,
    /// The flags of `INIT` that the server has agreed to.
    pub flags: u64,
    /// The UID and the GID of the following requests.
    pub caller: [u32; 2],
    /// The `unique` id of the last request.
    pub unique: u64,
}

/// Encodes a name for a request, with a terminating NUL.
pub fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), b"\0"].concat()
}

impl Mount {
    /// Mounts the file system, offering these flags in `INIT`.
    pub fn new(driver: Driver, flags: u64) -> Self {
        let mut mount = Self { driver, flags: 0, caller: [0; 2], unique: 0 };
        let request = InitIn { major: MAJOR, minor: MINOR, max_readahead: 0, flags: flags as u32 };
        let more = [(flags >> 32) as u32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let reply: InitOut = mount.get(INIT, 0, &[request.as_bytes(), more.as_bytes()]).unwrap();
        Self { flags: u64::from(reply.flags) | u64::from(reply.flags2) << 32, ..mount }
    }

    /// The header of the next request.
    pub fn header(&mut self, opcode: u32, nodeid: u64, arguments: usize) -> InHeader {
        self.unique += 2;
        let (len, [uid, gid]) = ((size_of::<InHeader>() + arguments) as u32, self.caller);
        InHeader { len, opcode, nodeid, unique: self.unique, uid, gid, ..Default::default() }
    }

    /// Sends a request without waiting, and returns its `unique` id.
    pub fn send(&mut self, opcode: u32, node: u64, arguments: &[&[u8]]) -> u64 {
        let header = self.header(opcode, node, arguments.concat().len());
        self.driver.submit(REQUESTS, &[&[header.as_bytes()], arguments].concat(), &[16, 8192]);
        header.unique
    }

    /// Waits for the next reply, which must belong to the request `unique`.
    #[track_caller]
    pub fn receive(&mut self, unique: u64) -> Result<Vec<u8>, i32> {
        let reply = self.driver.wait(REQUESTS).data;
        let Ok((header, body)) = OutHeader::read_from_prefix(&reply) else { return Ok(reply) };
        assert_eq!((header.len as usize, header.unique), (reply.len(), unique));
        if header.error == 0 { Ok(body.into()) } else { Err(-header.error) }
    }

    /// Makes a request, and waits for its reply.
    #[track_caller]
    pub fn call(&mut self, opcode: u32, node: u64, arguments: &[&[u8]]) -> Result<Vec<u8>, i32> {
        let unique = self.send(opcode, node, arguments);
        self.receive(unique)
    }

    /// Like [`call`](Self::call), and parses the start of the reply as a `T`.
    #[track_caller]
    pub fn get<T: FromBytes>(
        &mut self,
        opcode: u32,
        node: u64,
        arguments: &[&[u8]],
    ) -> Result<T, i32> {
        Ok(T::read_from_prefix(&self.call(opcode, node, arguments)?).ok().unwrap().0)
    }

    /// Makes a request that has no reply, and waits until the server has taken it.
    pub fn tell(&mut self, opcode: u32, node: u64, argument: &[u8]) {
        let header = self.header(opcode, node, argument.len());
        self.driver.request(PRIORITY, &[header.as_bytes(), argument], &[]);
    }

    /// Makes a request that creates or looks up a file, and returns the file's node id.
    pub fn entry(&mut self, opcode: u32, parent: u64, arguments: &[&[u8]]) -> Result<u64, i32> {
        // Node 0 is a negative entry: a missing name that the guest may cache.
        let node = self.get::<EntryOut>(opcode, parent, arguments)?.nodeid;
        if node == 0 { Err(rustix::io::Errno::NOENT.raw_os_error()) } else { Ok(node) }
    }

    /// Looks up a path from the root, and returns its node id.
    pub fn lookup(&mut self, path: &str) -> Result<u64, i32> {
        path.split('/').try_fold(ROOT_ID, |parent, name| self.entry(LOOKUP, parent, &[&text(name)]))
    }

    /// Opens a node, and returns the file handle.
    pub fn open(&mut self, node: u64, flags: i32) -> Result<u64, i32> {
        let request = OpenIn { flags: flags as u32, open_flags: 0 };
        Ok(self.get::<OpenOut>(OPEN, node, &[request.as_bytes()])?.fh)
    }

    /// Closes a handle.
    pub fn release(&mut self, handle: u64) {
        self.call(RELEASE, 0, &[[handle, 0, 0].as_bytes()]).unwrap();
    }

    /// The contents of a small file.
    pub fn read(&mut self, node: u64) -> Result<Vec<u8>, i32> {
        let fh = self.open(node, 0)?;
        let contents =
            self.call(READ, node, &[IoIn { fh, size: 99, ..Default::default() }.as_bytes()]);
        self.release(fh);
        contents
    }

    /// Lists a directory, sorted and without `.` and `..`. With `READDIRPLUS` as the `opcode`, each
    /// name comes with its node id, and otherwise with 0.
    pub fn list(&mut self, node: u64, opcode: u32) -> Vec<(String, u64)> {
        let mut request =
            IoIn { fh: self.open(node, 0).unwrap(), size: 4096, ..Default::default() };
        let mut entries = Vec::new();
        while let reply = self.call(opcode, node, &[request.as_bytes()]).unwrap()
            && !reply.is_empty()
        {
            let mut rest = &reply[..];
            while !rest.is_empty() {
                let mut found = EntryOut::default();
                if opcode == READDIRPLUS {
                    (found, rest) = EntryOut::read_from_prefix(rest).unwrap();
                }
                let (entry, name) = Dirent::read_from_prefix(rest).unwrap();
                request.offset = entry.off;
                rest = &name[entry.namelen.next_multiple_of(8) as usize..];
                entries.push((
                    String::from_utf8_lossy(&name[..entry.namelen as usize]).into(),
                    found.nodeid,
                ));
            }
        }
        self.release(request.fh);
        entries.retain(|(name, _): &(String, _)| name != "." && name != "..");
        entries.sort();
        entries
    }
}
