//! Recognizes image formats other than raw. A guest would see such an image as an unformatted disk,
//! and might overwrite it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::PAGE_SIZE;

/// How many bytes at each end of an image are checked.
const PROBE_LEN: u64 = PAGE_SIZE as u64;
const SECTOR: usize = super::SECTOR_SIZE as usize;

/// A format that Ringlet doesn't serve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    /// The format's common name.
    pub name: &'static str,
    converter: Converter,
}

/// The tool that converts a format to raw.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Converter {
    /// `qemu-img`, with its name for the format.
    QemuImg(&'static str),
    /// Another command: the text before the image's path, and the text after it.
    Command(&'static str, &'static str),
}

const fn qemu(name: &'static str, option: &'static str) -> Format {
    Format { name, converter: Converter::QemuImg(option) }
}

const fn other(name: &'static str, command: &'static str, result: &'static str) -> Format {
    Format { name, converter: Converter::Command(command, result) }
}

const VHD: Format = qemu("VHD", "vpc");
const VMDK: Format = qemu("VMDK", "vmdk");
const PARALLELS: Format = qemu("Parallels", "parallels");

/// Each signature's offset, its bytes and its format. The first match wins.
const HEADERS: &[(usize, &[u8], Format)] = &[
    (0, b"QFI\xfb\0\0\0\x01", qemu("qcow", "qcow")),
    (0, b"QFI\xfb", qemu("qcow2", "qcow2")),
    (0, b"QED\0", qemu("QED", "qed")),
    (0, b"vhdxfile", qemu("VHDX", "vhdx")),
    (0, b"conectix", VHD),
    (0, b"KDMV", VMDK),
    (0, b"COWD", VMDK),
    // The seSparse extents of ESXi.
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", VMDK),
    (0, b"# Disk DescriptorFile", VMDK),
    (64, b"\x7f\x10\xda\xbe", qemu("VDI", "vdi")),
    (0, b"WithoutFreeSpace", PARALLELS),
    (0, b"WithouFreSpacExt", PARALLELS),
    (0, b"Bochs Virtual HD Image", qemu("Bochs", "bochs")),
    (0, b"#!/bin/sh\n#V2.0 Format\n", qemu("cloop", "cloop")),
    (0, b"\x3a\xff\x26\xed", other("sparse Android", "simg2img", "disk.raw")),
    (0, b"\x1f\x8b\x08", other("gzip", "gzip -dc", "> disk.raw")),
    (0, b"\xfd7zXZ\0", other("xz", "xz -dc", "> disk.raw")),
    (0, b"\x28\xb5\x2f\xfd", other("zstd", "zstd -dc", "> disk.raw")),
    (0, b"\x04\x22\x4d\x18", other("LZ4", "lz4 -dc", "> disk.raw")),
    (4, b"1AY&SY", other("bzip2", "bzip2 -dc", "> disk.raw")),
];

/// Signatures whose offsets count back from the end of the image.
const FOOTERS: &[(usize, &[u8], Format)] = &[
    (SECTOR, b"conectix", VHD),
    // Before 2004, Virtual PC wrote a footer of 511 bytes.
    (SECTOR - 1, b"conectix", VHD),
    (SECTOR, b"koly\0\0\0\x04", qemu("DMG", "dmg")),
];

impl Format {
    /// The format of an image that begins with `head` and ends with `tail`, unless it is raw.
    pub fn recognize(head: &[u8], tail: &[u8]) -> Option<Self> {
        for &(offset, magic, format) in HEADERS {
            if head.get(offset..).is_some_and(|bytes| bytes.starts_with(magic)) {
                return Some(format);
            }
        }
        for &(offset, magic, format) in FOOTERS {
            if tail.len().checked_sub(offset).is_some_and(|at| tail[at..].starts_with(magic)) {
                return Some(format);
            }
        }
        Self::of_text_header(head)
    }

    /// Recognizes the text files with which VMDK and Parallels list the files that hold an image's
    /// data.
    fn of_text_header(head: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(head.split(|&byte| byte == 0).next()?);
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'))?;
        if first.starts_with("version=") && text.contains("CID=") {
            return Some(VMDK);
        }
        (first.starts_with('<') && text.contains("<Parallels_disk_image")).then_some(PARALLELS)
    }

    /// The format of a `file` of `len` bytes.
    pub(super) fn of(file: &File, len: u64) -> io::Result<Option<Self>> {
        /// Direct I/O reads whole aligned pages, and a footer may span two.
        #[repr(align(4096))]
        struct Pages([u8; 2 * PROBE_LEN as usize]);

        let mut head = Pages([0; _]);
        let mut tail = Pages([0; _]);
        let tail_offset = (len / PROBE_LEN).saturating_sub(1) * PROBE_LEN;
        let head_len = file.read_at(&mut head.0[..PROBE_LEN as usize], 0)?;
        let tail_len = file.read_at(&mut tail.0, tail_offset)?;
        Ok(Self::recognize(&head.0[..head_len], &tail.0[..tail_len]))
    }

    /// The command that makes a raw copy of the image at `path`, which is quoted for a shell.
    pub(super) fn conversion(&self, path: &str) -> String {
        match self.converter {
            Converter::QemuImg(name) => {
                format!("qemu-img convert -f {name} -O raw {path} disk.raw")
            }
            Converter::Command(command, result) => format!("{command} {path} {result}"),
        }
    }
}
