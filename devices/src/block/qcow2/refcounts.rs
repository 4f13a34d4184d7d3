//! The refcounts of an image's clusters, and the allocation of free ones.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use rangemap::RangeSet;
use zerocopy::IntoBytes;

use super::clusters::{Clusters, Table};
use super::damaged;
use super::header::{Header, Root};
use crate::block::format::Format;

/// The image is lengthened in steps of this many bytes, which stay holes until they are used.
const GROWTH: u64 = 1 << 20;

/// Clusters go by their indices here.
pub struct Refcounts {
    clusters: Clusters,
    order: u32,
    /// The offset of each refcount block.
    table: Table,
    table_place: Range<u64>,
    /// Every refcount block, by its index in the table. They take 32 KiB for each GiB, by default.
    blocks: BTreeMap<usize, Vec<u8>>,
    changed_blocks: BTreeSet<usize>,
    free: RangeSet<u64>,
    /// No cluster from here on has ever been used.
    end: u64,
    // A cluster whose refcount falls to 0 passes through these three before it is free. The image's header
    // leads to it until the next commit, and a request in flight may use it for longer.
    released: Vec<u64>,
    superseded: Vec<u64>,
    quarantine: VecDeque<(Arc<()>, Vec<u64>)>,
}

pub struct Allocation {
    pub offset: u64,
    /// Otherwise it may have old data.
    pub reads_as_zeroes: bool,
}

fn get(block: &[u8], index: usize, order: u32) -> u64 {
    let bit = index << order;
    match 1usize << order {
        width @ ..8 => u64::from(block[bit / 8] >> (bit % 8)) & ((1 << width) - 1),
        width => {
            let bytes = block[bit / 8..][..width / 8].iter();
            bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
        }
    }
}

fn set(block: &mut [u8], index: usize, order: u32, value: u64) {
    let bit = index << order;
    match 1usize << order {
        width @ ..8 => {
            let mask = ((1u8 << width) - 1) << (bit % 8);
            block[bit / 8] = block[bit / 8] & !mask | (value as u8) << (bit % 8);
        }
        width => {
            block[bit / 8..][..width / 8].copy_from_slice(&value.to_be_bytes()[8 - width / 8..])
        }
    }
}

impl Refcounts {
    pub fn load(clusters: Clusters, header: &Header) -> io::Result<Self> {
        let offset = header.root.refcount_table_offset.get();
        let count = u64::from(header.root.refcount_table_clusters.get());
        let table = clusters.read_table(offset, count.max(1) * clusters.table_len() as u64)?;
        let first = offset >> clusters.bits;
        let mut refcounts = Self {
            order: header.refcount_order,
            table,
            table_place: first..first + count,
            blocks: BTreeMap::new(),
            changed_blocks: BTreeSet::new(),
            free: RangeSet::new(),
            end: clusters.touched_by(0..clusters.file.size()).end,
            released: Vec::new(),
            superseded: Vec::new(),
            quarantine: VecDeque::new(),
            clusters,
        };
        refcounts.load_blocks()?;
        refcounts.check_in_use(0..1)?;
        refcounts.check_in_use(refcounts.table_place.clone())?;
        refcounts.check_targets_in_use(&refcounts.table)?;
        Ok(refcounts)
    }

    fn load_blocks(&mut self) -> io::Result<()> {
        let per_block = self.per_block();
        // A writer that crashed may have counted clusters that it never wrote.
        let last_possible = self.end / per_block + 1;
        let mut used = RangeSet::new();
        for (index, entry) in self.table.iter().enumerate() {
            let Some(offset) = self.clusters.offset_in(entry.get())? else { continue };
            if index as u64 > last_possible {
                return Err(damaged("it is cut short"));
            }
            self.clusters.check(offset)?;
            let mut block = vec![0; self.clusters.size() as usize];
            self.clusters.file.read_bytes(offset, &mut block)?;
            let first = index as u64 * per_block;
            let is_used =
                |within: u64| within < per_block && get(&block, within as usize, self.order) > 0;
            let mut run_start = 0;
            for within in (0..=per_block).filter(|&within| !is_used(within)) {
                if run_start < within {
                    used.insert(first + run_start..first + within);
                }
                run_start = within + 1;
            }
            self.blocks.insert(index, block);
        }
        self.end = self.end.max(used.last().map_or(0, |run| run.end));
        self.free = used.gaps(&(0..self.end)).collect();
        Ok(())
    }

    /// Fails if these clusters, which hold a table, could be allocated and overwritten.
    pub fn check_in_use(&self, clusters: Range<u64>) -> io::Result<()> {
        if clusters.end > self.end || !clusters.is_empty() && self.free.overlaps(&clusters) {
            return Err(damaged("a table's cluster is counted as free"));
        }
        Ok(())
    }

    /// The same, for each cluster that `table` points to.
    pub fn check_targets_in_use(&self, table: &Table) -> io::Result<()> {
        for entry in table {
            if let Some(offset) = self.clusters.offset_in(entry.get())? {
                self.check_in_use(self.clusters.touched_by(offset..offset + 1))?;
            }
        }
        Ok(())
    }

    /// How many refcounts a block has.
    fn per_block(&self) -> u64 {
        (8 * self.clusters.size()) >> self.order
    }

    /// The block that counts `cluster`, which is about to change, and the cluster's index in it.
    fn block_for(&mut self, cluster: u64) -> (&mut [u8], usize) {
        let per_block = self.per_block();
        let index = (cluster / per_block) as usize;
        self.changed_blocks.insert(index);
        let block =
            self.blocks.entry(index).or_insert_with(|| vec![0; self.clusters.size() as usize]);
        (block, (cluster % per_block) as usize)
    }

    /// Takes `count` clusters in a row.
    pub fn allocate(&mut self, count: u64) -> io::Result<Allocation> {
        while let Some((_, clusters)) =
            self.quarantine.pop_front_if(|(hold, _)| Arc::get_mut(hold).is_some())
        {
            self.free.extend(clusters.into_iter().map(|cluster| cluster..cluster + 1));
        }
        let reused = self.free.iter().find(|run| run.end - run.start >= count).map(|run| run.start);
        let first = reused.unwrap_or(self.end);
        let needed_len = (first + count) << self.clusters.bits;
        if needed_len > self.clusters.file.size() {
            self.clusters.file.grow(needed_len.next_multiple_of(GROWTH))?;
        }
        self.free.remove(first..first + count);
        self.end = self.end.max(first + count);
        let order = self.order;
        for cluster in first..first + count {
            let (block, index) = self.block_for(cluster);
            set(block, index, order, 1);
        }
        Ok(Allocation { offset: first << self.clusters.bits, reads_as_zeroes: reused.is_none() })
    }

    /// Drops a reference to each of the `clusters`.
    pub fn release(&mut self, clusters: Range<u64>) -> io::Result<()> {
        let order = self.order;
        for cluster in clusters {
            let uncounted = || damaged("a cluster that is in use is counted as free");
            if cluster == 0 || cluster >= self.end {
                return Err(uncounted());
            }
            let (block, index) = self.block_for(cluster);
            let count = get(block, index, order).checked_sub(1).ok_or_else(uncounted)?;
            set(block, index, order, count);
            if count == 0 {
                self.released.push(cluster);
            }
        }
        Ok(())
    }

    /// How many clusters only a commit can make free.
    pub fn released_count(&self) -> usize {
        self.released.len()
    }

    /// Gives the table at `old`, if there is one, a new cluster. Returns that cluster's offset.
    pub fn relocate(&mut self, old: u64) -> io::Result<u64> {
        let old = self.clusters.offset_in(old)?;
        let new = self.allocate(1)?.offset;
        self.release(old.map_or(0..0, |offset| self.clusters.touched_by(offset..offset + 1)))?;
        Ok(new)
    }

    /// Like [`relocate`](Self::relocate), for a table of `len` entries that may take several clusters.
    pub fn relocate_large(&mut self, old: Range<u64>, len: usize) -> io::Result<Range<u64>> {
        let count = len.div_ceil(self.clusters.table_len()).max(1) as u64;
        let first = self.allocate(count)?.offset >> self.clusters.bits;
        self.release(old)?;
        Ok(first..first + count)
    }

    /// Writes the changed blocks and the table to new clusters, and has `root` lead to them. This comes
    /// after all other allocations of a commit.
    pub fn stage(&mut self, root: &mut Root) -> io::Result<()> {
        // Moving a block changes refcounts, perhaps in a block that must then move too.
        let mut moved = BTreeSet::new();
        let mut moved_table_len = 0;
        loop {
            let needed_len = self.blocks.last_key_value().map_or(0, |(index, _)| index + 1);
            let len = needed_len.max(self.table.len()).next_multiple_of(self.clusters.table_len());
            self.table.resize(len, 0.into());
            let unmoved = Vec::from_iter(self.changed_blocks.difference(&moved).copied());
            if moved_table_len < len {
                self.table_place = self.relocate_large(self.table_place.clone(), len)?;
                moved_table_len = len;
            } else if unmoved.is_empty() {
                break;
            }
            for index in unmoved {
                self.table[index] = self.relocate(self.table[index].get())?.into();
                moved.insert(index);
            }
        }
        for index in moved {
            self.clusters.write(self.table[index].get(), &self.blocks[&index])?;
        }
        let offset = self.table_place.start << self.clusters.bits;
        self.clusters.write(offset, self.table.as_bytes())?;
        root.refcount_table_offset.set(offset);
        root.refcount_table_clusters.set((self.table_place.end - self.table_place.start) as u32);
        self.changed_blocks.clear();
        self.superseded.append(&mut self.released);
        Ok(())
    }

    /// Call this once the staged tables are durable. The clusters that they no longer need become free when
    /// every clone of `hold`, and of earlier holds, has gone.
    pub fn finish_commit(&mut self, hold: Arc<()>) {
        self.quarantine.push_back((hold, mem::take(&mut self.superseded)));
    }
}
