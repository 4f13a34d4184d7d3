//! Gathers an append that takes several requests, so that nobody else's lands in the middle.

use std::collections::HashMap;
use std::io::{self, IoSlice};

use parking_lot::Mutex;
use ringlet_virtqueue::Readable;
use rustix::io::{ReadWriteFlags, pwritev2};

use super::files::OpenFile;
use super::protocol::{IoIn, WRITE_CONTINUED, WRITE_MORE};

/// What a server holds in all. A longer append is written in parts of this size.
const MAX_HELD: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Appends {
    /// By handle.
    held: Mutex<HashMap<u64, Vec<u8>>>,
}

fn append_all(file: &OpenFile, mut data: &[u8]) -> io::Result<()> {
    // After a short write, the next one gives the cause.
    while !data.is_empty() {
        match pwritev2(&file.fd, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => data = &data[written..],
        }
    }
    Ok(())
}

impl Appends {
    pub(super) fn write(&self, file: &OpenFile, write: &IoIn, data: Readable) -> io::Result<usize> {
        if write.io_flags & (WRITE_MORE | WRITE_CONTINUED) == 0 {
            return data.append_to(&file.fd);
        }
        let mut all = self.held.lock();
        // What is held before a first piece is of an append that the guest gave up.
        let earlier = all.remove(&write.fh).filter(|_| write.io_flags & WRITE_CONTINUED != 0);
        let mut gathered = earlier.unwrap_or_default();
        data.append(&mut gathered);
        let total = gathered.len() + all.values().map(Vec::len).sum::<usize>();
        if write.io_flags & WRITE_MORE != 0 && total <= MAX_HELD {
            all.insert(write.fh, gathered);
        } else {
            drop(all);
            append_all(file, &gathered)?;
        }
        Ok(data.len())
    }

    pub(super) fn forget(&self, handle: u64) {
        self.held.lock().remove(&handle);
    }

    /// What a snapshot has to keep.
    pub(super) fn save(&self) -> Vec<(u64, serde_bytes::ByteBuf)> {
        self.held.lock().iter().map(|(&handle, data)| (handle, data.clone().into())).collect()
    }

    pub(super) fn load(&self, saved: Vec<(u64, serde_bytes::ByteBuf)>) {
        *self.held.lock() =
            saved.into_iter().map(|(handle, data)| (handle, data.into_vec())).collect();
    }
}
