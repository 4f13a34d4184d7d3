//! Gathers an append that takes several requests, so that no other writer's data lands in the
//! middle. Only Ringlet's kernel says that more requests of the same append follow.

use std::collections::HashMap;
use std::io::{self, IoSlice};

use parking_lot::Mutex;
use ringlet_virtqueue::Readable;
use rustix::io::{ReadWriteFlags, pwritev2};

use super::files::OpenFile;
use super::protocol::{IoIn, WRITE_CONTINUED, WRITE_MORE};

/// How many bytes a server buffers in all. A longer append is written in parts of this size.
const MAX_BUFFERED: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Appends {
    /// The data that has come so far, by file handle.
    buffers: Mutex<HashMap<u64, Vec<u8>>>,
}

fn append_all(file: &OpenFile, mut data: &[u8]) -> io::Result<()> {
    // After a short write, the next write returns the error.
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
        let mut buffers = self.buffers.lock();
        // Data that is buffered when a first request comes belongs to an append that the guest gave
        // up.
        let earlier = buffers.remove(&write.fh).filter(|_| write.io_flags & WRITE_CONTINUED != 0);
        let mut gathered = earlier.unwrap_or_default();
        data.append(&mut gathered);
        let total = gathered.len() + buffers.values().map(Vec::len).sum::<usize>();
        if write.io_flags & WRITE_MORE != 0 && total <= MAX_BUFFERED {
            buffers.insert(write.fh, gathered);
        } else {
            drop(buffers);
            append_all(file, &gathered)?;
        }
        Ok(data.len())
    }

    pub(super) fn forget(&self, handle: u64) {
        self.buffers.lock().remove(&handle);
    }

    /// The buffered data, for a snapshot.
    pub(super) fn save(&self) -> Vec<(u64, serde_bytes::ByteBuf)> {
        self.buffers.lock().iter().map(|(&handle, data)| (handle, data.clone().into())).collect()
    }

    pub(super) fn load(&self, saved: Vec<(u64, serde_bytes::ByteBuf)>) {
        *self.buffers.lock() =
            saved.into_iter().map(|(handle, data)| (handle, data.into_vec())).collect();
    }
}
