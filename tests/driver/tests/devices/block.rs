use std::fs;

use ringlet_devices::Device;
use ringlet_devices::block::{Block, Image, ImageError};
use ringlet_test_driver::{Driver, for_each_ring};
use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::*;

const OK: u8 = VIRTIO_BLK_S_OK as u8;
const IO_ERROR: u8 = VIRTIO_BLK_S_IOERR as u8;

fn disk(contents: &[u8], read_only: bool) -> (NamedTempFile, Block) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    let block = Block::new(Image::open(file.path(), read_only).unwrap());
    (file, block)
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

#[test]
fn requests_may_be_cut_into_descriptors_anywhere() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[0; 4096], false);
        let mut driver = Driver::start(&block, ring);
        let data = crate::pattern(1024);
        let write = [header(VIRTIO_BLK_T_OUT, 2), data.clone()].concat();
        assert_eq!(driver.request(0, &[&write[..5], &write[5..99], &write[99..]], &[1]), [OK]);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
        assert_eq!(fs::read(&file).unwrap(), [&[0; 1024], &data[..], &[0; 2048]].concat());

        let reply = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 2)], &[1, 1024]);
        assert_eq!(reply, [data, vec![OK]].concat());
    });
}

#[test]
fn an_image_that_ends_inside_a_sector_is_padded() {
    for_each_ring(|ring| {
        let (_file, block) = disk(&[7; 700], true);
        assert_eq!(block.config()[..8], 2u64.to_le_bytes());
        let reply = Driver::start(&block, ring).request(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[1025]);
        assert_eq!(reply, [&[7; 700][..], &[0; 324], &[OK]].concat());
    });
}

#[test]
fn bad_requests_fail_alone_and_change_nothing() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[7; 1024], false);
        let mut driver = Driver::start(&block, ring);
        for (sector, len) in [(2, 512), (1, 1024), (0, 100), (u64::MAX, 512), (1 << 55, 512)] {
            let write = [&header(VIRTIO_BLK_T_OUT, sector)[..], &vec![0; len]];
            assert_eq!(driver.request(0, &write, &[1]), [IO_ERROR]);
        }
        assert_eq!(driver.request(0, &[b"short"], &[1]), [IO_ERROR]);
        assert_eq!(driver.request(0, &[&header(99, 0)], &[1]), [VIRTIO_BLK_S_UNSUPP as u8]);
        assert_eq!(fs::read(&file).unwrap(), [7; 1024]);

        file.as_file().set_len(100).unwrap();
        let read = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[512, 1]);
        assert_eq!(read[512], IO_ERROR, "the host truncated the image");
        driver.submit(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[]);
        driver.expect_fault();
    });
}

#[test]
fn a_read_only_disk_refuses_a_driver_that_ignores_the_feature() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[7; 512], true);
        assert_ne!(block.features() & 1 << VIRTIO_BLK_F_RO, 0);
        let write = [&header(VIRTIO_BLK_T_OUT, 0)[..], &[0; 512]];
        assert_eq!(Driver::with_features(&block, ring).request(0, &write, &[1]), [IO_ERROR]);
        assert_eq!(fs::read(&file).unwrap(), [7; 512]);
    });
}

#[test]
fn an_image_has_one_writer_or_many_readers() {
    let (file, writer) = disk(&[0; 512], false);
    let in_use = |read_only| matches!(Image::open(file.path(), read_only), Err(ImageError::InUse));
    assert!(in_use(false) && in_use(true));
    drop(writer);
    let _reader = Image::open(file.path(), true).unwrap();
    assert!(in_use(false) && !in_use(true));
}
