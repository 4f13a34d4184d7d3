//! The header of a qcow2 image.

use std::ffi::OsStr;
use std::io;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::damaged;
use crate::block::format::Format;
use crate::block::raw::Raw;

const MAGIC: [u8; 4] = *b"QFI\xfb";
const VERSION_2_LEN: usize = offset_of!(Fields, incompatible_features);
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;

// Incompatible features.
const DIRTY: u64 = 1 << 0;
const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const SUBCLUSTERS: u64 = 1 << 4;

/// The fields that lead to all tables. They lie in one sector, so one write replaces them all.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Root {
    pub size: U64,
    encryption: U32,
    pub l1_len: U32,
    pub l1_offset: U64,
    pub refcount_table_offset: U64,
    pub refcount_table_clusters: U32,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 4],
    version: U32,
    backing_name_offset: U64,
    backing_name_len: U32,
    cluster_bits: U32,
    root: Root,
    _snapshots: [u8; 12],
    // Version 3 adds the rest.
    incompatible_features: U64,
    _compatible_features: U64,
    autoclear_features: U64,
    refcount_order: U32,
    header_len: U32,
    compression_type: u8,
}

pub struct Header {
    pub root: Root,
    pub cluster_bits: u32,
    /// A refcount has 2 to the power of this many bits.
    pub refcount_order: u32,
    /// Whether an L2 entry can say that its cluster reads as zeroes.
    pub has_zero_flag: bool,
    pub has_zstd: bool,
    pub backing_name: Option<PathBuf>,
    pub backing_format: Option<Vec<u8>>,
}

fn unsupported(feature: &str) -> io::Error {
    let why = format!("it has {feature}; `qemu-img convert -O qcow2` makes a copy without");
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl Fields {
    fn check_features(&self, is_writable: bool) -> io::Result<()> {
        let features = self.incompatible_features.get();
        if self.root.encryption != 0 {
            Err(unsupported("encryption"))
        } else if features & EXTERNAL_DATA != 0 {
            Err(unsupported("an external data file"))
        } else if features & SUBCLUSTERS != 0 {
            Err(unsupported("extended L2 entries"))
        } else if features & !(DIRTY | CORRUPT | COMPRESSION_TYPE) != 0 {
            Err(unsupported("an unknown feature"))
        } else if features & COMPRESSION_TYPE != 0 && self.compression_type != 1 {
            Err(unsupported("an unknown kind of compression"))
        } else if is_writable && features & (DIRTY | CORRUPT) != 0 {
            Err(damaged("it is marked as dirty or corrupt"))
        } else if is_writable && self.autoclear_features != 0 {
            Err(unsupported("dirty bitmaps, which writes would outdate"))
        } else {
            Ok(())
        }
    }
}

/// The data of the header extension `wanted`.
fn find_extension(mut extensions: &[u8], wanted: u32) -> Option<&[u8]> {
    loop {
        let ([kind, len], rest) = <[U32; 2]>::read_from_prefix(extensions).ok()?;
        match kind.get() {
            0 => return None,
            kind if kind == wanted => return rest.get(..len.get() as usize),
            _ => extensions = rest.get((len.get() as usize).next_multiple_of(8)..)?,
        }
    }
}

impl Header {
    pub fn read(file: &Raw) -> io::Result<Self> {
        let mut bytes = [0; size_of::<Fields>()];
        file.read_bytes(0, &mut bytes)?;
        let mut fields: Fields = zerocopy::transmute!(bytes);
        if fields.magic != MAGIC {
            let why = "it is not a qcow2 image; if it is raw, give image_type=raw (--image-type raw \
                to the daemon, force_raw in the library)";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        match fields.version.get() {
            2 => {
                fields.as_mut_bytes()[VERSION_2_LEN..].fill(0);
                fields.refcount_order.set(4);
                fields.header_len.set(VERSION_2_LEN as u32);
            }
            3 => {}
            other => return Err(unsupported(&format!("version {other} of the format"))),
        }
        fields.check_features(!file.0.is_read_only())?;
        let cluster_bits = fields.cluster_bits.get();
        if !(9..=21).contains(&cluster_bits) || fields.refcount_order > 6 {
            return Err(damaged("its clusters or its refcounts have an impossible size"));
        }

        let mut first = vec![0; 1 << cluster_bits];
        file.read_bytes(0, &mut first)?;
        let mut backing_name = None;
        if fields.backing_name_offset != 0 && fields.backing_name_len != 0 {
            let rest = first.get(fields.backing_name_offset.get() as usize..);
            let name = rest.and_then(|rest| rest.get(..fields.backing_name_len.get() as usize));
            let name =
                name.ok_or_else(|| damaged("its backing file's name is outside the header"))?;
            backing_name = Some(OsStr::from_bytes(name).into());
        }
        let extensions = first.get(fields.header_len.get() as usize..).unwrap_or_default();
        Ok(Self {
            root: fields.root,
            cluster_bits,
            refcount_order: fields.refcount_order.get(),
            has_zero_flag: fields.version == 3,
            has_zstd: fields.incompatible_features.get() & COMPRESSION_TYPE != 0,
            backing_name,
            backing_format: find_extension(extensions, BACKING_FORMAT_EXTENSION).map(Vec::from),
        })
    }
}

impl Root {
    pub fn write(&self, file: &Raw) -> io::Result<()> {
        let mut block = vec![0; file.0.block_size as usize];
        file.read_bytes(0, &mut block)?;
        block[offset_of!(Fields, root)..][..size_of::<Self>()].copy_from_slice(self.as_bytes());
        file.write_bytes(0, &block)
    }
}
