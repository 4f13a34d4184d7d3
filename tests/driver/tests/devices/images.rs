//! The detection of image formats, and of images that have changed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ringlet_devices::Device;
use ringlet_devices::block::{Block, Options};
use ringlet_devices::image::{Comparison, Image, ImageError, ImageOptions};
use ringlet_devices::pmem::{MappedImage, Writes};
use ringlet_state::image::{Fingerprint, Stamp};
use ringlet_test_driver::block::{OK, header};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::DeviceMemory;
use tempfile::TempDir;
use virtio_bindings::virtio_blk::*;

const MIB: u64 = 1 << 20;

/// A directory on the build's file system, because the temporary directory may not support direct
/// I/O.
fn directory() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn make_image(path: &Path, len: u64, offset: u64, bytes: &[u8]) {
    let file = File::create(path).unwrap();
    file.set_len(len).unwrap();
    file.write_all_at(bytes, offset).unwrap();
}

fn open(path: &Path) -> Image {
    Image::open(path, ImageOptions::default()).unwrap()
}

fn compare(path: &Path, saved: &Fingerprint) -> Comparison {
    let image = open(path);
    image.compare(saved, Stamp::of(image.metadata_at_open())).unwrap()
}

#[test]
fn other_formats_are_refused_by_name_unless_they_are_said_to_be_raw() {
    let directory = directory();
    let path = directory.path().join("image");
    let odd = MIB + 300;
    let cases: &[(&str, u64, u64, &[u8])] = &[
        ("qcow", MIB, 0, b"QFI\xfb\0\0\0\x01"),
        ("QED", MIB, 0, b"QED\0"),
        ("VHDX", 8, 0, b"vhdxfile"),
        ("VHD", MIB, 0, b"conectix"),
        ("VHD", MIB + 512, MIB, b"conectix"),
        ("VHD", MIB + 511, MIB, b"conectix"),
        ("VHD", odd, odd - 512, b"conectix"),
        ("VMDK", MIB, 0, b"KDMV\x01"),
        ("VMDK", MIB, 0, b"COWD"),
        ("VMDK", MIB, 0, &0xcafe_babe_u64.to_le_bytes()),
        ("VMDK", 0, 0, b"# Disk DescriptorFile\nversion=1\n"),
        ("VMDK", 0, 0, b"# Ours\r\n\r\nversion=3\r\nCID=fffffffe\r\n"),
        ("VDI", MIB, 64, &0xbeda_107f_u32.to_le_bytes()),
        ("Parallels", MIB, 0, b"WithoutFreeSpace"),
        ("Parallels", MIB, 0, b"WithouFreSpacExt"),
        ("Parallels", 0, 0, b"<?xml version='1.0'?>\n<Parallels_disk_image Version=\"1.0\">"),
        ("Bochs", MIB, 0, b"Bochs Virtual HD Image"),
        ("cloop", MIB, 0, b"#!/bin/sh\n#V2.0 Format\nmodprobe cloop"),
        ("DMG", odd, odd - 512, b"koly\0\0\0\x04"),
        ("sparse Android", MIB, 0, &0xed26_ff3a_u32.to_le_bytes()),
        ("gzip", MIB, 0, b"\x1f\x8b\x08"),
        ("xz", MIB, 0, b"\xfd7zXZ\0"),
        ("zstd", MIB, 0, &0xfd2f_b528_u32.to_le_bytes()),
        ("LZ4", MIB, 0, &0x184d_2204_u32.to_le_bytes()),
        ("bzip2", MIB, 0, b"BZh91AY&SY"),
    ];
    for &(name, len, offset, bytes) in cases {
        make_image(&path, len, offset, bytes);
        for direct in [false, true] {
            let options = ImageOptions { direct, ..Default::default() };
            let error = Image::open(&path, options).unwrap_err();
            assert!(
                matches!(&error, ImageError::NotRaw(format, _) if format.name == name),
                "{error}"
            );
            assert!(error.to_string().contains("image_type=raw"), "{error}");
            Image::open(&path, ImageOptions { raw: true, ..options }).unwrap();
        }
    }
    // An empty file, a boot sector, a file system with an image in it, and a text.
    let raw: [(u64, u64, &[u8]); 4] =
        [(0, 0, b""), (MIB, 510, b"\x55\xaa"), (MIB, 4096, b"conectix"), (0, 0, b"version=1\n")];
    for (len, offset, bytes) in raw {
        make_image(&path, len, offset, bytes);
        open(&path);
    }
}

#[test]
fn a_copy_passes_wherever_its_holes_are_and_any_change_fails() {
    let directory = directory();
    let [original, copy] = ["original", "copy"].map(|name| directory.path().join(name));
    let len = 5 * MIB + 100;
    make_image(&original, len, MIB - 2, b"data");
    let options = ImageOptions { direct: true, ..Default::default() };
    let saved = Image::open(&original, options).unwrap().fingerprint(true).unwrap();
    assert_eq!(compare(&original, &saved), Comparison::SameFile);

    let contents = fs::read(&original).unwrap();
    fs::write(&copy, &contents).unwrap();
    assert!(matches!(compare(&copy, &saved), Comparison::SameContents(_)));
    assert_eq!(compare(&copy, &Fingerprint { digest: None, ..saved }), Comparison::Changed);
    make_image(&copy, len, 3 * MIB - 2, b"data");
    assert_eq!(compare(&copy, &saved), Comparison::Changed, "the data has moved");

    let file = File::options().write(true).open(&original).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    for offset in [0, MIB, 3 * MIB, len - 1] {
        file.write_all_at(b"!", offset).unwrap();
        file.set_modified(modified).unwrap();
        assert_eq!(compare(&original, &saved), Comparison::Changed, "{offset}");
        file.write_all_at(&contents[offset as usize..][..1], offset).unwrap();
        assert!(matches!(compare(&original, &saved), Comparison::SameContents(_)), "{offset}");
    }
}

#[test]
fn a_digest_follows_every_kind_of_write_and_those_in_flight() {
    for_each_ring(|ring| {
        let directory = directory();
        let path = directory.path().join("disk");
        make_image(&path, 66 * MIB, 65 * MIB, b"data");
        let block = Block::new(open(&path), Options::default()).unwrap();
        let image = Device::image(&block).unwrap();
        let mut driver = Driver::start(&block, ring);
        let mut digests = vec![image.update_digest().unwrap()];
        // Two sectors from either of these span two chunks of the digest.
        let [first, second] = [2047, 64 * 2048 - 1];
        for (kind, sector) in [
            (VIRTIO_BLK_T_OUT, first),
            (VIRTIO_BLK_T_OUT, second),
            (VIRTIO_BLK_T_WRITE_ZEROES, first),
            (VIRTIO_BLK_T_DISCARD, second),
        ] {
            let body = match kind {
                VIRTIO_BLK_T_OUT => crate::pattern(1024),
                _ => [sector, 2].map(u64::to_le_bytes).concat(),
            };
            driver.submit(0, &[&header(kind, sector), &body], &[1]);
            image.update_digest().unwrap();
            assert_eq!(driver.wait(0).data, [OK]);
            digests.push(image.update_digest().unwrap());
            assert_eq!(digests.last(), Some(&image.read_digest().unwrap()), "{kind}");
        }
        assert!(digests.windows(2).all(|pair| pair[0] != pair[1]) && digests[0] == digests[4]);

        image.fingerprint(true).unwrap();
        File::options().write(true).open(&path).unwrap().write_all_at(b"host", 0).unwrap();
        assert_eq!(image.update_digest().unwrap(), image.read_digest().unwrap());
    });
}

#[test]
fn a_store_to_mapped_pmem_shows_even_on_tmpfs() {
    for directory in [directory(), TempDir::new_in("/dev/shm").unwrap()] {
        let path = directory.path().join("pmem");
        make_image(&path, 2 * MIB, 0, b"");
        let modified = || fs::metadata(&path).unwrap().modified().unwrap();
        let made = modified();
        let mapped = MappedImage::new(open(&path), None, Writes::Kept).unwrap();
        mapped.expect_writes();
        assert_eq!(modified(), made, "nothing has been written");

        let memory = File::options().write(true).open("/proc/self/mem").unwrap();
        memory.write_all_at(b"before", mapped.start() as u64).unwrap();
        let saved = mapped.fingerprint(true).unwrap();
        let compare_now = || {
            let stamp = Stamp::of(&fs::metadata(&path).unwrap());
            mapped.image().compare(&saved, stamp).unwrap()
        };
        assert_eq!(compare_now(), Comparison::SameFile);
        mapped.expect_writes();
        assert!(matches!(compare_now(), Comparison::SameContents(_)));
        memory.write_all_at(b"after", mapped.start() as u64).unwrap();
        assert_eq!(compare_now(), Comparison::Changed);
    }
}
