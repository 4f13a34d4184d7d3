//! Recognizes the file system of a root image by its superblock.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Where ext4 and EROFS have their superblocks.
const SUPERBLOCK: usize = 1024;
const EXT4_NEEDS_RECOVERY: u32 = 1 << 2;
const EXT4_INLINE_DATA: u32 = 1 << 15;

pub struct FileSystem {
    pub name: &'static str,
    /// Whether Linux would mount it with DAX.
    pub suits_dax: bool,
}

pub fn identify(image: &File) -> io::Result<FileSystem> {
    let mut start = [0; 2 * SUPERBLOCK];
    let unknown = || {
        io::Error::other(
            "it is no directory, nor a raw ext4, EROFS or SquashFS image without a partition table",
        )
    };
    image.read_exact_at(&mut start, 0).map_err(|_| unknown())?;
    let field =
        |offset| u32::from_le_bytes(std::array::from_fn(|byte| start[SUPERBLOCK + offset + byte]));
    if start.starts_with(b"hsqs") {
        Ok(FileSystem { name: "squashfs", suits_dax: false })
    } else if field(0) == 0xe0f5_e1e2 {
        let block_bits = field(12) as u8;
        Ok(FileSystem { name: "erofs", suits_dax: block_bits == 12 })
    } else if field(56) as u16 == 0xef53 {
        let block_size = 1024u64.wrapping_shl(field(24));
        let features = field(96);
        if features & EXT4_NEEDS_RECOVERY != 0 {
            return Err(io::Error::other("it is mounted, or wasn't unmounted; run e2fsck on it"));
        }
        let suits_dax = block_size == 4096 && features & EXT4_INLINE_DATA == 0;
        Ok(FileSystem { name: "ext4", suits_dax })
    } else {
        Err(unknown())
    }
}
