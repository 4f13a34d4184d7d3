//! Recognizes an arm64 `Image`, plain or compressed, and loads it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::bufread::GzDecoder;
use ringlet_kernel::MARKER_SECTION;
use ruzstd::decoding::StreamingDecoder;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::arch::layout::{KERNEL_BASE, MIB};
use crate::error::{Error, Result};

const NOT_A_KERNEL: &str = "it is not an arm64 Linux kernel; give an Image, plain or gzipped";
const CUT_SHORT: &str = "it is cut short or damaged; get a new copy";

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const IS_BIG_ENDIAN: u64 = 1;

/// The address of a loaded kernel's first instruction.
#[derive(Clone, Copy)]
pub struct Entry(pub(in crate::arch) u64);

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    _code: u64,
    text_offset: u64,
    /// It counts the zeroed data that follow the file's.
    image_size: u64,
    flags: u64,
    _reserved: [u64; 3],
    magic: [u8; 4],
    /// Of a [`PeHeader`], in a kernel that EFI can boot too.
    pe_offset: u32,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct PeHeader {
    magic: [u8; 4],
    _machine: u16,
    section_count: u16,
    _symbols: [u32; 3],
    /// Of what comes between this header and the sections' headers.
    optional_size: u16,
    _characteristics: u16,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct PeSection {
    _name_and_address: [u32; 4],
    size_in_file: u32,
    offset_in_file: u32,
    _relocations: [u32; 4],
}

/// An EFI program that unpacks an image, which is what several distributions ship.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct ZbootHeader {
    _pe_magic: u32,
    magic: [u8; 4],
    payload_offset: u32,
    _payload_size: u32,
    _reserved: [u32; 2],
    compression: [u8; 4],
}

#[derive(Clone, Copy)]
enum Format {
    Plain,
    /// With the offset of the compressed image.
    Gzip(u64),
    Zstd(u64),
}

impl Format {
    fn of(file: &File) -> std::result::Result<Self, &'static str> {
        let header: ZbootHeader = read_at(file, 0).ok_or(NOT_A_KERNEL)?;
        let offset = header.payload_offset.into();
        match (&header.magic, &header.compression) {
            (b"zimg", b"gzip") => Ok(Self::Gzip(offset)),
            (b"zimg", b"zstd") => Ok(Self::Zstd(offset)),
            (b"zimg", _) => Err("its compression is neither gzip nor zstd; give the plain Image"),
            _ if header.as_bytes().starts_with(&GZIP_MAGIC) => Ok(Self::Gzip(0)),
            _ => Ok(Self::Plain),
        }
    }

    fn open(self, mut file: &File) -> io::Result<Box<dyn Read + '_>> {
        let (Self::Gzip(offset) | Self::Zstd(offset)) = self else {
            file.rewind()?;
            return Ok(Box::new(file));
        };
        file.seek(SeekFrom::Start(offset))?;
        let file = BufReader::new(file);
        Ok(match self {
            Self::Zstd(_) => Box::new(StreamingDecoder::new(file).map_err(io::Error::other)?),
            _ => Box::new(GzDecoder::new(file)),
        })
    }
}

pub struct Kernel {
    path: PathBuf,
    file: File,
    len: u64,
    format: Format,
    start: u64,
    /// The end of the memory that the kernel uses before it reads the memory map.
    pub end: u64,
}

fn read_at<T: FromBytes + IntoBytes>(file: &File, offset: u64) -> Option<T> {
    let mut value = T::new_zeroed();
    file.read_exact_at(value.as_mut_bytes(), offset).ok().map(|()| value)
}

/// How long a plain image should be. Only its PE header says so, which every distribution's kernel has.
fn declared_len(file: &File, header: &Header) -> Option<u64> {
    let offset = u64::from(header.pe_offset);
    let pe = read_at::<PeHeader>(file, offset).filter(|pe| pe.magic == *b"PE\0\0")?;
    let sections = offset + size_of::<PeHeader>() as u64 + u64::from(pe.optional_size);
    let last = u64::from(pe.section_count.checked_sub(1)?);
    let last: PeSection = read_at(file, sections + last * size_of::<PeSection>() as u64)?;
    Some(u64::from(last.offset_in_file) + u64::from(last.size_in_file))
}

fn inspect(file: &File, len: u64) -> std::result::Result<(Format, Header), &'static str> {
    let format = Format::of(file)?;
    let mut header = Header::new_zeroed();
    format
        .open(file)
        .and_then(|mut image| image.read_exact(header.as_mut_bytes()))
        .map_err(|_| NOT_A_KERNEL)?;
    if header.magic != *b"ARM\x64" || header.image_size == 0 || header.text_offset >= 2 * MIB {
        return Err(NOT_A_KERNEL);
    }
    if header.flags & IS_BIG_ENDIAN != 0 {
        return Err("it is big-endian; give a little-endian kernel");
    }
    if matches!(format, Format::Plain) && declared_len(file, &header) > Some(len) {
        return Err(CUT_SHORT);
    }
    Ok((format, header))
}

impl Kernel {
    /// Checks the kernel at `path`, given the result of opening it: the file and its length.
    pub fn new(path: &Path, opened: io::Result<(File, u64)>) -> Result<Self> {
        let unusable = Error::unusable("the kernel", path);
        let (file, len) = opened.map_err(&unusable)?;
        let (format, header) =
            inspect(&file, len).map_err(|why| unusable(io::Error::other(why)))?;
        let start = KERNEL_BASE + header.text_offset;
        let end = start.saturating_add(header.image_size);
        Ok(Self { path: path.to_path_buf(), file, len, format, start, end })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether this is Ringlet's kernel, which has every driver that Ringlet's machines need.
    pub fn is_ringlets(&self) -> bool {
        let mut tail = [0; MARKER_SECTION.len()];
        let offset = self.len.saturating_sub(tail.len() as u64);
        self.file.read_exact_at(&mut tail, offset).is_ok() && tail == MARKER_SECTION.as_bytes()
    }

    pub fn is_firmware(&self) -> bool {
        false
    }

    /// The kernel chooses a random virtual address by itself, with the device tree's seed.
    pub fn load(&self, memory: &GuestMemoryMmap, _command_line: &str) -> Result<Entry> {
        let loaded = match self.format {
            Format::Plain => self.copy(memory),
            _ => self.decompress(memory),
        };
        loaded
            .map_err(|_| Error::unusable("the kernel", &self.path)(io::Error::other(CUT_SHORT)))?;
        Ok(Entry(self.start))
    }

    /// A signature may follow the image, and is left out.
    fn copy(&self, memory: &GuestMemoryMmap) -> io::Result<()> {
        let len = self.len.min(self.end - self.start) as usize;
        let mut file = &self.file;
        file.rewind()?;
        memory
            .read_exact_volatile_from(GuestAddress(self.start), &mut file, len)
            .map_err(io::Error::other)
    }

    fn decompress(&self, memory: &GuestMemoryMmap) -> io::Result<()> {
        // Reading a little further gets to the checksum, but never unpacks more than that.
        let mut image = self.format.open(&self.file)?.take(self.end - self.start + MIB);
        let mut buffer = vec![0; 64 << 10];
        let mut address = self.start;
        loop {
            let len = image.read(&mut buffer)?;
            if len == 0 {
                return Ok(());
            }
            let kept = &buffer[..len.min((self.end - address) as usize)];
            memory.write_slice(kept, GuestAddress(address)).map_err(io::Error::other)?;
            address += kept.len() as u64;
        }
    }
}
