//! Compressed clusters, which are only ever read.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use flate2::bufread::DeflateDecoder;
use parking_lot::Mutex;
use zstd::zstd_safe;

use super::clusters::Clusters;
use super::damaged;
use crate::block::format::Format;

/// A guest often reads one cluster in several requests.
const CACHED_CLUSTERS: usize = 8;

pub struct Decompressor {
    has_zstd: bool,
    /// Each cluster with the offset of its compressed bytes, newest first.
    recent: Mutex<VecDeque<(u64, Arc<Vec<u8>>)>>,
}

/// Other bytes may follow the frame, since the image gives its length only in sectors.
fn decompress_zstd(input: &[u8], cluster: &mut [u8]) -> io::Result<()> {
    let len = zstd_safe::find_frame_compressed_size(input);
    match len.and_then(|len| zstd_safe::decompress(cluster, &input[..len])) {
        Ok(len) if len == cluster.len() => Ok(()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

impl Decompressor {
    pub fn new(has_zstd: bool) -> Self {
        Self { has_zstd, recent: Mutex::default() }
    }

    pub fn clear(&self) {
        self.recent.lock().clear();
    }

    pub fn read(&self, clusters: &Clusters, bytes: Range<u64>) -> io::Result<Arc<Vec<u8>>> {
        if let Some((_, cluster)) = self.recent.lock().iter().find(|(at, _)| *at == bytes.start) {
            return Ok(cluster.clone());
        }
        let mut input = vec![0; (bytes.end - bytes.start) as usize];
        clusters.file.read_bytes(bytes.start, &mut input)?;
        let mut cluster = vec![0; clusters.size() as usize];
        let decoded = if self.has_zstd {
            decompress_zstd(&input, &mut cluster)
        } else {
            DeflateDecoder::new(&input[..]).read_exact(&mut cluster)
        };
        decoded.map_err(|_| damaged("a compressed cluster can't be decompressed"))?;

        let cluster = Arc::new(cluster);
        let mut recent = self.recent.lock();
        recent.truncate(CACHED_CLUSTERS - 1);
        recent.push_front((bytes.start, cluster.clone()));
        Ok(cluster)
    }
}
