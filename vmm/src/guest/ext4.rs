//! Makes the empty ext4 of a scratch disk.
//!
//! Each start does this, so there is no time to run `mke2fs`. The file is sparse and reads as zeroes,
//! and Linux sets up a block group on first use, so a dozen blocks are all that must be written.
//! Field names are those of Linux's `Documentation/filesystems/ext4`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::UNIX_EPOCH;

use ringlet_agent::protocol::{UPPER_DIRECTORY, WORK_DIRECTORY};

use crate::random;

const BLOCK: usize = 4096;
const BLOCKS_PER_GROUP: u32 = 8 * BLOCK as u32;
const INODES_PER_GROUP: u32 = 8192;
const INODE_SIZE: usize = 256;
const EXTRA_INODE_SIZE: u16 = 32;
const DESCRIPTOR_SIZE: usize = 32;
/// A group's two bitmaps and its inode table.
const GROUP_OVERHEAD: u32 = 2 + INODES_PER_GROUP / (BLOCK / INODE_SIZE) as u32;
const SUPERBLOCK_OFFSET: usize = 1024;

const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
const FIRST_INODE: u32 = 11;
/// The root's entries, which have the inodes from [`FIRST_INODE`] on.
const DIRECTORIES: [&str; 3] = ["lost+found", UPPER_DIRECTORY, WORK_DIRECTORY];
const USED_INODES: u32 = FIRST_INODE - 1 + DIRECTORIES.len() as u32;

const HAS_JOURNAL: u32 = 0x4;
/// `ext_attr`, `dir_index` and `sparse_super2`, with which the superblock has no backups.
const COMPAT_FEATURES: u32 = 0x8 | 0x20 | 0x200;
/// `filetype`, `extent` and `ea_inode`.
const INCOMPAT_FEATURES: u32 = 0x2 | 0x40 | 0x400;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink` and `extra_isize`.
const RO_COMPAT_FEATURES: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;
const INODE_UNINIT: u16 = 0x1;
const BLOCK_UNINIT: u16 = 0x2;
const INODE_ZEROED: u16 = 0x4;

/// Writes little-endian fields into an on-disk structure.
struct Fields<'a>(&'a mut [u8]);

impl Fields<'_> {
    fn bytes(&mut self, offset: usize, value: &[u8]) {
        self.0[offset..][..value.len()].copy_from_slice(value);
    }

    fn u16(&mut self, offset: usize, value: u16) {
        self.bytes(offset, &value.to_le_bytes());
    }

    fn u32(&mut self, offset: usize, value: u32) {
        self.bytes(offset, &value.to_le_bytes());
    }
}

/// Group 0 has, in this order: the superblock, the group descriptors, what every group has, a block
/// for each directory, and the journal.
struct Layout {
    blocks: u32,
    groups: u32,
    journal_blocks: u32,
    uuid: [u8; 16],
    now: u32,
}

impl Layout {
    fn new(size: u64, has_journal: bool) -> io::Result<Self> {
        let mut blocks = u32::try_from(size / BLOCK as u64).map_err(io::Error::other)?;
        // A last group that has hardly room for its own tables is left out.
        if blocks % BLOCKS_PER_GROUP < 2 * GROUP_OVERHEAD {
            blocks -= blocks % BLOCKS_PER_GROUP;
        }
        Ok(Self {
            blocks,
            groups: blocks.div_ceil(BLOCKS_PER_GROUP),
            journal_blocks: if has_journal { (blocks / 64).clamp(2048, 16384) } else { 0 },
            uuid: random::bytes()?,
            now: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32,
        })
    }

    /// The inode bitmap and the inode table follow it.
    fn block_bitmap(&self, group: u32) -> u32 {
        match group {
            0 => 1 + (self.groups as usize * DESCRIPTOR_SIZE).div_ceil(BLOCK) as u32,
            _ => group * BLOCKS_PER_GROUP,
        }
    }

    fn root_block(&self) -> u32 {
        self.block_bitmap(0) + GROUP_OVERHEAD
    }

    fn journal_block(&self) -> u32 {
        self.root_block() + 1 + DIRECTORIES.len() as u32
    }

    fn blocks_in(&self, group: u32) -> u32 {
        BLOCKS_PER_GROUP.min(self.blocks - group * BLOCKS_PER_GROUP)
    }

    fn used_blocks(&self, group: u32) -> u32 {
        if group == 0 { self.journal_block() + self.journal_blocks } else { GROUP_OVERHEAD }
    }

    fn write_superblock(&self, mut out: Fields) {
        let used: u32 = (0..self.groups).map(|group| self.used_blocks(group)).sum();
        let inodes = self.groups * INODES_PER_GROUP;
        let has_journal = self.journal_blocks > 0;
        out.u32(0x00, inodes); // s_inodes_count
        out.u32(0x04, self.blocks); // s_blocks_count_lo
        out.u32(0x0c, self.blocks - used); // s_free_blocks_count_lo
        out.u32(0x10, inodes - USED_INODES); // s_free_inodes_count
        out.u32(0x18, BLOCK.ilog2() - 10); // s_log_block_size
        out.u32(0x1c, BLOCK.ilog2() - 10); // s_log_cluster_size
        out.u32(0x20, BLOCKS_PER_GROUP); // s_blocks_per_group
        out.u32(0x24, BLOCKS_PER_GROUP); // s_clusters_per_group
        out.u32(0x28, INODES_PER_GROUP); // s_inodes_per_group
        out.u16(0x36, u16::MAX); // s_max_mnt_count: none
        out.u16(0x38, 0xef53); // s_magic
        out.u16(0x3a, 1); // s_state: clean
        out.u16(0x3c, 2); // s_errors: remount read-only
        out.u32(0x40, self.now); // s_lastcheck
        out.u32(0x4c, 1); // s_rev_level
        out.u32(0x54, FIRST_INODE); // s_first_ino
        out.u16(0x58, INODE_SIZE as u16); // s_inode_size
        out.u32(0x5c, COMPAT_FEATURES | if has_journal { HAS_JOURNAL } else { 0 });
        out.u32(0x60, INCOMPAT_FEATURES);
        out.u32(0x64, RO_COMPAT_FEATURES);
        out.bytes(0x68, &self.uuid); // s_uuid
        out.u32(0xe0, if has_journal { JOURNAL_INODE } else { 0 }); // s_journal_inum
        out.bytes(0xec, &self.uuid); // s_hash_seed
        out.bytes(0xfc, &[1]); // s_def_hash_version: half MD4
        out.u32(0x100, 0xc); // s_default_mount_opts: user_xattr and acl
        out.u16(0x15c, EXTRA_INODE_SIZE); // s_min_extra_isize
        out.u16(0x15e, EXTRA_INODE_SIZE); // s_want_extra_isize
        out.u32(0x160, 1); // s_flags: signed directory hashes
    }

    fn write_descriptor(&self, group: u32, mut out: Fields) {
        let (used_inodes, directories, flags) = match group {
            0 => (USED_INODES, 1 + DIRECTORIES.len(), 0),
            _ if group == self.groups - 1 => (0, 0, INODE_UNINIT),
            _ => (0, 0, INODE_UNINIT | BLOCK_UNINIT),
        };
        let free_inodes = (INODES_PER_GROUP - used_inodes) as u16;
        out.u32(0x00, self.block_bitmap(group)); // bg_block_bitmap_lo
        out.u32(0x04, self.block_bitmap(group) + 1); // bg_inode_bitmap_lo
        out.u32(0x08, self.block_bitmap(group) + 2); // bg_inode_table_lo
        out.u16(0x0c, (self.blocks_in(group) - self.used_blocks(group)) as u16);
        out.u16(0x0e, free_inodes); // bg_free_inodes_count_lo
        out.u16(0x10, directories as u16); // bg_used_dirs_count_lo
        out.u16(0x12, flags | INODE_ZEROED); // bg_flags
        out.u16(0x1c, free_inodes); // bg_itable_unused_lo
        let checksum = [&self.uuid[..], &group.to_le_bytes(), &out.0[..0x1e]]
            .into_iter()
            .fold(u16::MAX, crc16);
        out.u16(0x1e, checksum); // bg_checksum
    }

    /// Writes the inode `number`, whose data are `len` blocks from `start`.
    fn write_inode(&self, table: &mut [u8], number: u32, mode: u32, start: u32, len: u32) {
        let links = match number {
            ROOT_INODE => 2 + DIRECTORIES.len() as u16,
            JOURNAL_INODE => 1,
            _ => 2,
        };
        let mut out = Fields(&mut table[(number as usize - 1) * INODE_SIZE..]);
        out.u16(0x00, mode as u16); // i_mode
        out.u32(0x04, len * BLOCK as u32); // i_size_lo
        for time in [0x08, 0x0c, 0x10] {
            out.u32(time, self.now); // i_atime, i_ctime and i_mtime
        }
        out.u16(0x1a, links); // i_links_count
        out.u32(0x1c, len * (BLOCK / 512) as u32); // i_blocks_lo
        out.u32(0x20, 0x80000); // i_flags: extents
        out.u16(0x28, 0xf30a); // eh_magic
        out.u16(0x2a, 1); // eh_entries
        out.u16(0x2c, 4); // eh_max
        out.u16(0x38, len as u16); // ee_len
        out.u32(0x3c, start); // ee_start_lo
        out.u16(0x80, EXTRA_INODE_SIZE); // i_extra_isize
    }

    fn write_journal_superblock(&self, mut out: Fields) {
        // The magic number, the block type and sequence, and then s_blocksize, s_maxlen, s_first and
        // s_sequence. The journal is big-endian.
        let start = [0xc03b_3998, 4, 0, BLOCK as u32, self.journal_blocks, 1, 1];
        out.bytes(0, start.map(u32::to_be_bytes).as_flattened());
        out.bytes(0x30, &self.uuid); // s_uuid
        out.bytes(0x40, &1u32.to_be_bytes()); // s_nr_users
    }
}

fn crc16(crc: u16, bytes: &[u8]) -> u16 {
    const TABLE: [u16; 256] = {
        let mut table = [0; 256];
        let mut step = 0;
        while step < 256 * 8 {
            let value = if step % 8 == 0 { step as u16 / 8 } else { table[step / 8] };
            table[step / 8] = (value >> 1) ^ if value & 1 == 1 { 0xa001 } else { 0 };
            step += 1;
        }
        table
    };
    bytes.iter().fold(crc, |crc, byte| (crc >> 8) ^ TABLE[usize::from(crc as u8 ^ byte)])
}

/// Sets the first `used` bits, and those past the `total` that exist. `total` is a multiple of 8.
fn write_bitmap(block: &mut [u8], used: u32, total: u32) {
    block[..used as usize / 8].fill(0xff);
    block[used as usize / 8] = (1 << (used % 8)) - 1;
    block[total as usize / 8..].fill(0xff);
}

fn write_directory(block: &mut [u8], inode: u32, children: &[(u32, &str)]) {
    const DIRECTORY_TYPE: u8 = 2;
    let entries = [&[(inode, "."), (ROOT_INODE, "..")], children].concat();
    let mut offset = 0;
    for (index, (inode, name)) in entries.iter().enumerate() {
        let is_last = index == entries.len() - 1;
        let len = if is_last { BLOCK - offset } else { (8 + name.len()).next_multiple_of(4) };
        let mut out = Fields(&mut block[offset..]);
        out.u32(0, *inode);
        out.u16(4, len as u16);
        out.bytes(6, &[name.len() as u8, DIRECTORY_TYPE]);
        out.bytes(8, name.as_bytes());
        offset += len;
    }
}

/// Makes the empty `file` a disk of `size` bytes, which are whole MiB and at least 64. With a
/// journal, the file system survives a crash.
pub fn format(file: &File, size: u64, has_journal: bool) -> io::Result<()> {
    let layout = Layout::new(size, has_journal)?;
    let write = |block: u32, data: &[u8]| file.write_all_at(data, u64::from(block) * BLOCK as u64);
    file.set_len(size)?;

    let mut head = vec![0; (layout.block_bitmap(0) as usize + 3) * BLOCK];
    let (tables, rest) = head.split_at_mut(layout.block_bitmap(0) as usize * BLOCK);
    layout.write_superblock(Fields(&mut tables[SUPERBLOCK_OFFSET..]));
    for (group, descriptor) in (0..layout.groups).zip(tables[BLOCK..].chunks_mut(DESCRIPTOR_SIZE)) {
        layout.write_descriptor(group, Fields(descriptor));
    }
    let (bitmaps, inodes) = rest.split_at_mut(2 * BLOCK);
    write_bitmap(&mut bitmaps[..BLOCK], layout.used_blocks(0), layout.blocks_in(0));
    write_bitmap(&mut bitmaps[BLOCK..], USED_INODES, INODES_PER_GROUP);

    let children = Vec::from_iter((FIRST_INODE..).zip(DIRECTORIES));
    let mut data = vec![0; (1 + children.len()) * BLOCK];
    let numbers = [ROOT_INODE].into_iter().chain(FIRST_INODE..);
    for ((number, block), start) in numbers.zip(data.chunks_mut(BLOCK)).zip(layout.root_block()..) {
        layout.write_inode(inodes, number, libc::S_IFDIR | 0o755, start, 1);
        write_directory(block, number, if number == ROOT_INODE { &children } else { &[] });
    }
    if has_journal {
        let mode = libc::S_IFREG | 0o600;
        let start = layout.journal_block();
        layout.write_inode(inodes, JOURNAL_INODE, mode, start, layout.journal_blocks);
        let end = data.len();
        data.resize(end + BLOCK, 0);
        layout.write_journal_superblock(Fields(&mut data[end..]));
    }
    write(0, &head)?;
    write(layout.root_block(), &data)?;

    // The last group must have a real block bitmap, since that marks where the disk ends.
    if let last @ 1.. = layout.groups - 1 {
        let bitmap = &mut head[..BLOCK];
        bitmap.fill(0);
        write_bitmap(bitmap, GROUP_OVERHEAD, layout.blocks_in(last));
        write(layout.block_bitmap(last), bitmap)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn e2fsck_accepts_every_size() {
        for mib in [64, 127, 128, 129, 132, 133, 1000, 16 << 10, (16 << 10) + 5, 1 << 20] {
            for has_journal in [false, true] {
                let file = tempfile::NamedTempFile::new().unwrap();
                format(file.as_file(), mib << 20, has_journal).unwrap();
                assert!(file.path().metadata().unwrap().blocks() * 512 < 512 << 10);
                let check = Command::new("/sbin/e2fsck").arg("-fn").arg(file.path()).output();
                let check = check.unwrap();
                let report = String::from_utf8_lossy(&check.stdout);
                // It asks a question for each flaw, but has status 0 after a small one.
                assert!(check.status.success() && !report.contains('?'), "{mib}: {report}");
            }
        }
    }
}
