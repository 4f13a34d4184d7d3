//! Decompresses and verifies layers on one thread, while another writes the file system.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::digest::{Digest, Hasher, Inspect};
use crate::error::{Context, fail};
use crate::limits::MAX_BYTES;
use crate::progress::{Counter, Progress, Report};
use crate::rootfs::Builder;
use crate::source::{Slice, decompress};

const CHUNK_LEN: usize = 256 << 10;
const CHUNKS_IN_FLIGHT: usize = 8;

/// Reads what [`send`] sends.
struct Chunks {
    current: Cursor<Vec<u8>>,
    next: Receiver<io::Result<Vec<u8>>>,
    hasher: Hasher,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            let chunk = self.next.recv().unwrap_or(Ok(Vec::new()))?;
            self.hasher.update(&chunk);
            self.current = Cursor::new(chunk);
        }
        self.current.read(buffer)
    }
}

/// Takes the decompressed bytes from `budget`. It stops early if the receiver has gone.
fn send(
    layer: impl Read,
    budget: &mut u64,
    chunks: &SyncSender<io::Result<Vec<u8>>>,
) -> io::Result<()> {
    let mut tar = decompress(layer)?;
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_LEN);
        let len =
            (&mut tar).take(CHUNK_LEN as u64).read_to_end(&mut chunk).context("it is damaged")?;
        let Some(rest) = budget.checked_sub(len as u64) else {
            fail!("the image's layers are larger than the limit of {} GiB", MAX_BYTES >> 30);
        };
        *budget = rest;
        if len == 0 || chunks.send(Ok(chunk)).is_err() {
            return Ok(());
        }
    }
}

/// Writes the file system of the `layers`, whose uncompressed bytes must have the digests `diff_ids`.
/// An image's ID covers those digests, so no image can pose as another in the store.
pub fn convert(
    layers: Vec<Slice>,
    diff_ids: &[Digest],
    output: &File,
    report: Report,
) -> io::Result<()> {
    let total = layers.iter().map(|layer| layer.len).sum();
    let counter = Counter::default();
    let mut budget = MAX_BYTES;
    let mut builder = Builder::new(output)?;
    for (index, (layer, diff_id)) in layers.into_iter().zip(diff_ids).enumerate() {
        let inspect =
            |bytes: &[u8]| report(Progress::Converting { done: counter.add(bytes.len()), total });
        let budget = &mut budget;
        let added = thread::scope(|scope| {
            let (sender, next) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
            thread::Builder::new().spawn_scoped(scope, move || {
                if let Err(error) = send(Inspect { reader: layer, inspect }, budget, &sender) {
                    let _ = sender.send(Err(error));
                }
            })?;
            let mut tar = Chunks { current: Cursor::default(), next, hasher: Hasher::default() };
            builder.add_layer(&mut tar)?;
            io::copy(&mut tar, &mut io::sink())?;
            diff_id.verify(&tar.hasher.finish())
        });
        added.context(format_args!("layer {} of {}", index + 1, diff_ids.len()))?;
    }
    builder.finish()
}
