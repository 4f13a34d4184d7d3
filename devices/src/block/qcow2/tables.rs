//! The L1 and L2 tables, which map the disk's clusters to the image's.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use zerocopy::IntoBytes;

use super::clusters::{Clusters, Contents, EXCLUSIVE, MAX_TABLE_LEN, Table};
use super::damaged;
use super::header::{Header, Root};
use super::refcounts::Refcounts;

/// The most bytes of L2 tables in memory. With the default cluster size, they map 256 GiB.
const CACHE_SIZE: u64 = 32 << 20;
/// A guest that never flushes mustn't make the image grow for ever.
const MAX_RELEASED_CLUSTERS: usize = 1 << 14;

/// The tables as the guest sees them, which may be ahead of the image's header.
pub struct Tables {
    clusters: Clusters,
    root: Root,
    l1: Table,
    l1_place: Range<u64>,
    /// By their index in the L1 table.
    l2_cache: BTreeMap<usize, Table>,
    changed_l2s: BTreeSet<usize>,
    /// `None` for a read-only image.
    refcounts: Option<Refcounts>,
    /// Whether anything has changed since the last [`stage`](Self::stage).
    has_changed: bool,
    /// Whether the header has yet to lead to the staged tables.
    is_staged: bool,
    /// A request has a clone of this for as long as it uses an offset from these tables.
    pub hold: Arc<()>,
}

fn writable(refcounts: &mut Option<Refcounts>) -> io::Result<&mut Refcounts> {
    refcounts.as_mut().ok_or(io::ErrorKind::ReadOnlyFilesystem.into())
}

/// How many L1 entries a disk of `size` bytes needs.
fn l1_len_for(size: u64, clusters: &Clusters) -> u64 {
    size.div_ceil(clusters.size() * clusters.table_len() as u64)
}

impl Tables {
    pub fn load(clusters: Clusters, header: &Header) -> io::Result<Self> {
        let root = header.root;
        let l1_len = u64::from(root.l1_len.get());
        if l1_len < l1_len_for(root.size.get(), &clusters) {
            return Err(damaged("its L1 table is too small for its size"));
        }
        let l1_offset = if l1_len == 0 { 0 } else { root.l1_offset.get() };
        let l1 = clusters.read_table(l1_offset, l1_len)?;
        let l1_place = clusters.touched_by(l1_offset..l1_offset + l1.as_bytes().len() as u64);
        let mut refcounts = None;
        if !clusters.file.0.is_read_only() {
            let loaded = refcounts.insert(Refcounts::load(clusters.clone(), header)?);
            loaded.check_in_use(l1_place.clone())?;
            loaded.check_targets_in_use(&l1)?;
        }
        Ok(Self {
            clusters,
            root,
            l1,
            l1_place,
            l2_cache: BTreeMap::new(),
            changed_l2s: BTreeSet::new(),
            refcounts,
            has_changed: false,
            is_staged: false,
            hold: Arc::default(),
        })
    }

    pub fn size(&self) -> u64 {
        self.root.size.get()
    }

    pub fn refcounts(&mut self) -> io::Result<&mut Refcounts> {
        self.has_changed = true;
        writable(&mut self.refcounts)
    }

    /// The indices of the L1 entry and the L2 entry for an offset in the disk.
    #[inline]
    fn indices(&self, offset: u64) -> (usize, usize) {
        let cluster = (offset >> self.clusters.bits) as usize;
        (cluster / self.clusters.table_len(), cluster % self.clusters.table_len())
    }

    /// Like [`look_up`](Self::look_up), unless that would read the image or fail.
    #[inline]
    pub fn look_up_cached(&self, offset: u64) -> Option<Contents> {
        let (l1_index, l2_index) = self.indices(offset);
        match self.l2_cache.get(&l1_index) {
            Some(table) => self.clusters.decode(table[l2_index].get()).ok(),
            None => (*self.l1.get(l1_index)? == 0).then_some(Contents::Unallocated),
        }
    }

    /// What the disk has at `offset`.
    pub fn look_up(&mut self, offset: u64) -> io::Result<Contents> {
        if let Some(contents) = self.look_up_cached(offset) {
            return Ok(contents);
        }
        let (l1_index, l2_index) = self.indices(offset);
        let entry = self.l2(l1_index)?[l2_index].get();
        self.clusters.decode(entry)
    }

    fn cache_capacity(&self) -> usize {
        (CACHE_SIZE >> self.clusters.bits) as usize
    }

    fn l2(&mut self, index: usize) -> io::Result<&mut Table> {
        if !self.l2_cache.contains_key(&index) {
            let len = self.clusters.table_len();
            let entry = self.l1.get(index).ok_or(io::ErrorKind::InvalidInput)?;
            let table = match self.clusters.offset_in(entry.get())? {
                Some(offset) => self.clusters.read_table(offset, len as u64)?,
                None => vec![0.into(); len],
            };
            // The next table in a circle goes, so that all of them take turns.
            let others = self.l2_cache.range(index..).chain(&self.l2_cache);
            let mut unchanged = others.filter(|(other, _)| !self.changed_l2s.contains(other));
            if self.l2_cache.len() >= self.cache_capacity()
                && let Some((&victim, _)) = unchanged.next()
            {
                self.l2_cache.remove(&victim);
            }
            self.l2_cache.insert(index, table);
        }
        Ok(self.l2_cache.get_mut(&index).expect("it was just loaded"))
    }

    /// Replaces the L2 entry for `offset`, and releases the clusters of the old one.
    pub fn set(&mut self, offset: u64, entry: u64) -> io::Result<()> {
        let old = self.look_up(offset)?;
        let (l1_index, l2_index) = self.indices(offset);
        self.l2(l1_index)?[l2_index].set(entry);
        self.changed_l2s.insert(l1_index);
        let held = self.clusters.held_by(&old);
        self.refcounts()?.release(held)
    }

    pub fn grow(&mut self, size: u64) -> io::Result<()> {
        let len = l1_len_for(size, &self.clusters);
        if len > MAX_TABLE_LEN {
            let why = "that is more than qcow2 can map with this image's cluster size";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        self.l1.resize(self.l1.len().max(len as usize), 0.into());
        self.root.size.set(size);
        self.has_changed = true;
        Ok(())
    }

    pub fn is_committed(&self) -> bool {
        !self.has_changed && !self.is_staged
    }

    /// Whether the changes hold so much memory or space that they should be committed.
    pub fn is_overdue(&self) -> bool {
        self.changed_l2s.len() > self.cache_capacity() / 2
            || self.refcounts.as_ref().map_or(0, Refcounts::released_count) > MAX_RELEASED_CLUSTERS
    }

    /// Writes each changed table to a free cluster. Returns the header's new fields, unless it needs none.
    /// After an error, this can be called again.
    pub fn stage(&mut self) -> io::Result<Option<Root>> {
        if self.has_changed {
            let refcounts = writable(&mut self.refcounts)?;
            for &index in &self.changed_l2s {
                let offset = refcounts.relocate(self.l1[index].get())?;
                self.l1[index].set(offset | EXCLUSIVE);
                self.clusters.write(offset, self.l2_cache[&index].as_bytes())?;
            }
            self.l1_place = refcounts.relocate_large(self.l1_place.clone(), self.l1.len())?;
            self.root.l1_offset.set(self.l1_place.start << self.clusters.bits);
            self.root.l1_len.set(self.l1.len() as u32);
            self.clusters.write(self.root.l1_offset.get(), self.l1.as_bytes())?;
            refcounts.stage(&mut self.root)?;
            self.changed_l2s.clear();
            self.has_changed = false;
            self.is_staged = true;
        }
        Ok(self.is_staged.then_some(self.root))
    }

    /// Call this once the header with the staged fields is durable.
    pub fn finish_commit(&mut self) -> io::Result<()> {
        self.is_staged = false;
        writable(&mut self.refcounts)?.finish_commit(mem::take(&mut self.hold));
        Ok(())
    }
}
