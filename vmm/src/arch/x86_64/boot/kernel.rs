//! Recognizes a vmlinux, a bzImage or firmware by its contents, and loads it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ::elf::ElfStream;
use ::elf::endian::LittleEndian;
use ::elf::section::SectionHeader;
use linux_loader::elf::{self, Elf64_Ehdr, Elf64_Phdr};
use linux_loader::loader::bootparam::{KASLR_FLAG, XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::kaslr;
use crate::arch::layout::LEGACY;
use crate::error::{Context, Error, Result};
use crate::random;

const SETUP_HEADER_OFFSET: u64 = 0x1f1;
const SETUP_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
/// The boot protocol that added the 64-bit entry point, in Linux 3.8.
const OLDEST_PROTOCOL: u16 = 0x20c;
const ENTRY_64_OFFSET: u64 = 0x200;
/// Kernels are linked above this address, and user programs below.
const UPPER_HALF: u64 = 1 << 63;

/// How a loaded kernel is entered.
#[derive(Clone, Copy)]
pub enum Entry {
    /// In 32-bit protected mode, with PVH start info.
    Pvh(u64),
    /// In long mode, with Linux's zero page.
    Linux64(u64, setup_header),
}

enum Format {
    Elf { upper_half: bool },
    BzImage { address: u64 },
}

pub struct Kernel {
    path: PathBuf,
    file: File,
    format: Format,
    /// The end of the memory that the kernel uses before it reads the memory map.
    pub end: u64,
}

fn read<T: ByteValued + Default>(file: &File, offset: u64) -> Option<T> {
    let mut value = T::default();
    file.read_exact_at(value.as_mut_slice(), offset).ok().map(|()| value)
}

const NOT_A_KERNEL: &str = "it is not an x86-64 Linux kernel; give a vmlinux (ELF) or a bzImage";
const CUT_SHORT: &str = "it is cut short or damaged; get a new copy";

/// Returns the format and [`Kernel::end`].
fn inspect(file: &File, len: u64) -> std::result::Result<(Format, u64), &'static str> {
    if let Some(header) =
        read::<Elf64_Ehdr>(file, 0).filter(|header| header.e_ident.starts_with(b"\x7fELF"))
    {
        // EDK2 is a 64-bit ELF file that names the processor of its entry point.
        let is_x86 = [elf::EM_X86_64, elf::EM_386].contains(&header.e_machine);
        if header.e_type != elf::ET_EXEC
            || !is_x86
            || header.e_ident[elf::EI_CLASS] != elf::ELFCLASS64
        {
            return Err(NOT_A_KERNEL);
        }
        let mut end = 0;
        let mut upper_half = false;
        for index in 0..u64::from(header.e_phnum) {
            let offset = header.e_phoff.saturating_add(index * size_of::<Elf64_Phdr>() as u64);
            let segment: Elf64_Phdr = read(file, offset).ok_or(CUT_SHORT)?;
            if segment.p_offset.saturating_add(segment.p_filesz) > len {
                return Err(CUT_SHORT);
            }
            if segment.p_type == elf::PT_LOAD {
                if segment.p_paddr < LEGACY.end {
                    return Err(NOT_A_KERNEL);
                }
                end = segment.p_paddr.saturating_add(segment.p_memsz).max(end);
                upper_half |= segment.p_vaddr >= UPPER_HALF;
            }
        }
        return Ok((Format::Elf { upper_half }, end));
    }
    let header = read::<setup_header>(file, SETUP_HEADER_OFFSET)
        .filter(|header| header.header == SETUP_MAGIC && header.version >= OLDEST_PROTOCOL)
        .filter(|header| {
            header.xloadflags & XLF_KERNEL_64 != 0 && header.pref_address >= LEGACY.end
        })
        .ok_or(NOT_A_KERNEL)?;
    // `syssize` is in units of 16 bytes, rounded up.
    if (u64::from(header.setup_sects) + 1) * 512 + u64::from(header.syssize) * 16 >= len + 16 {
        return Err(CUT_SHORT);
    }
    let address = header.pref_address;
    Ok((Format::BzImage { address }, address.saturating_add(len.max(header.init_size.into()))))
}

impl Kernel {
    /// Checks the kernel at `path`, given the result of opening it: the file and its length.
    pub fn new(path: &Path, opened: io::Result<(File, u64)>) -> Result<Self> {
        let unusable = Error::unusable("the kernel", path);
        let (file, len) = opened.map_err(&unusable)?;
        let (format, end) = inspect(&file, len).map_err(|why| unusable(io::Error::other(why)))?;
        Ok(Self { path: path.to_path_buf(), file, format, end })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn section(&self, name: &str) -> Option<SectionHeader> {
        let mut elf = ElfStream::<LittleEndian, _>::open_stream(&self.file).ok()?;
        elf.section_header_by_name(name).ok()?.copied()
    }

    /// Whether this is Ringlet's kernel, which has every driver that Ringlet's machines need.
    pub fn is_ringlets(&self) -> bool {
        self.section(ringlet_kernel::MARKER_SECTION).is_some()
    }

    /// Whether this runs at its physical addresses, as firmware does and Linux doesn't.
    pub fn is_firmware(&self) -> bool {
        matches!(self.format, Format::Elf { upper_half: false })
    }

    fn unusable(&self, why: &'static str) -> Error {
        Error::unusable("the kernel", &self.path)(io::Error::other(why))
    }

    /// A vmlinux that has relocations gets a random virtual address, unless its `command_line` forbids that.
    pub fn load(&self, memory: &GuestMemoryMmap, command_line: &str) -> Result<Entry> {
        let randomize = !kaslr::is_disabled_by(command_line);
        let unusable = |why| self.unusable(why);
        let mut file = self.file.try_clone().map_err(Error::unusable("the kernel", &self.path))?;
        match self.format {
            Format::Elf { upper_half } => {
                let loaded =
                    Elf::load(memory, None, &mut file, None).map_err(|_| unusable(CUT_SHORT))?;
                if randomize && let Some(relocations) = self.section(kaslr::SECTION) {
                    self.relocate(memory, &relocations)?;
                    // The PVH entry has absolute addresses, and no way to pass on this flag.
                    let header = setup_header { loadflags: KASLR_FLAG, ..elf_setup_header() };
                    return Ok(Entry::Linux64(loaded.kernel_load.0, header));
                }
                match loaded.pvh_boot_cap {
                    PvhBootCapability::PvhEntryPresent(entry) => Ok(Entry::Pvh(entry.0)),
                    _ if upper_half => Ok(Entry::Linux64(loaded.kernel_load.0, elf_setup_header())),
                    _ => Err(unusable(NOT_A_KERNEL)),
                }
            }
            Format::BzImage { address } => {
                let loaded = BzImage::load(memory, Some(GuestAddress(address)), &mut file, None);
                let header = loaded.ok().and_then(|loaded| loaded.setup_header);
                let header = header.ok_or_else(|| unusable(CUT_SHORT))?;
                Ok(Entry::Linux64(address + ENTRY_64_OFFSET, header))
            }
        }
    }

    fn relocate(&self, memory: &GuestMemoryMmap, relocations: &SectionHeader) -> Result<()> {
        let random = u64::from_ne_bytes(random::bytes().context("choose the kernel's address")?);
        let image = memory.get_slice(GuestAddress(0), self.end as usize).ok();
        let offset = kaslr::choose_offset(self.end, random);
        let position = (&self.file).seek(SeekFrom::Start(relocations.sh_offset)).ok();
        (position.and(image))
            .and_then(|image| kaslr::relocate(&self.file, relocations.sh_size, &image, offset))
            .ok_or_else(|| self.unusable(CUT_SHORT))
    }
}

/// An ELF kernel has no setup header, but its 64-bit entry expects one in the zero page.
fn elf_setup_header() -> setup_header {
    setup_header {
        boot_flag: 0xaa55,
        header: SETUP_MAGIC,
        version: OLDEST_PROTOCOL,
        initrd_addr_max: 0x7fff_ffff,
        ..Default::default()
    }
}
