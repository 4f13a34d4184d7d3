//! The block device's requests, good and bad, with each I/O engine.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use ringlet_devices::Device;
use ringlet_devices::block::{Block, Options};
use ringlet_devices::image::{Image, ImageError, ImageOptions};
use ringlet_test_driver::block::{IO_ERROR, OK, header};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::features;
use rustix::fs::{Advice, fadvise};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::*;

fn open(file: &NamedTempFile, read_only: bool) -> Result<Image, ImageError> {
    Image::open(file.path(), ImageOptions { read_only, ..Default::default() })
}

/// Makes the image on the build's file system, because the temporary directory may not support
/// direct I/O.
fn image(contents: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&file, contents).unwrap();
    file
}

fn disk(contents: &[u8], read_only: bool) -> (NamedTempFile, Block) {
    let file = image(contents);
    let options = Options { queues: 2, serial: "number one".into(), ..Default::default() };
    let block = Block::new(open(&file, read_only).unwrap(), options).unwrap();
    (file, block)
}

fn range(kind: u32, sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    let range = [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()];
    [&header(kind, 0)[..], &range.concat()].concat()
}

#[test]
fn requests_may_be_split_into_descriptors_anywhere() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[0; 4096], false);
        let mut driver = Driver::start(&block, ring);
        let data = crate::pattern(1024);
        let write = [&header(VIRTIO_BLK_T_OUT, 2)[..], &data].concat();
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
        let mut driver = Driver::with_features(&block, ring);
        assert_eq!(driver.request(0, &write, &[1]), [IO_ERROR]);
        for kind in [VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES] {
            assert_eq!(driver.request(0, &[&range(kind, 0, 1, 0)], &[1]), [IO_ERROR]);
        }
        assert_eq!(fs::read(&file).unwrap(), [7; 512]);
    });
}

#[test]
fn an_image_has_one_writer_or_many_readers() {
    let (file, writer) = disk(&[0; 512], false);
    let in_use = |read_only| matches!(open(&file, read_only), Err(ImageError::InUse));
    assert!(in_use(false) && in_use(true));
    drop(writer);
    let _reader = open(&file, true).unwrap();
    assert!(in_use(false) && !in_use(true));
}

#[test]
fn discards_free_space_and_zeroes_read_back() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[7; 1 << 20], false);
        let mut driver = Driver::start(&block, ring);
        let discard = VIRTIO_BLK_T_DISCARD;
        let zero = VIRTIO_BLK_T_WRITE_ZEROES;
        for (request, status) in [
            (range(zero, 1, 2, 0), OK),
            (range(zero, 4, 508, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP), OK),
            (range(discard, 1024, 1024, 0), OK),
            (range(discard, 0, 1, 1), VIRTIO_BLK_S_UNSUPP as u8),
            (range(zero, 0, 1, 2), VIRTIO_BLK_S_UNSUPP as u8),
            (range(zero, 1000, 1049, 0), IO_ERROR),
            (header(zero, 0).into(), IO_ERROR),
        ] {
            assert_eq!(driver.request(1, &[&request], &[1]), [status]);
        }
        let runs = [(7, 1), (0, 2), (7, 1), (0, 508), (7, 512), (0, 1024)];
        assert!(fs::read(&file).unwrap() == runs.map(|(byte, n)| vec![byte; 512 * n]).concat());
        assert!(file.as_file().metadata().unwrap().blocks() < 1024);

        let serial = driver.request(0, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1]);
        assert_eq!(serial, [&b"number one"[..], &[0; 10], &[OK]].concat());
    });
}

#[test]
fn direct_io_takes_buffers_of_any_alignment() {
    for_each_ring(|ring| {
        let file = image(&[7; (1 << 20) + 100]);
        let options = ImageOptions { direct: true, ..Default::default() };
        let block = Block::new(Image::open(file.path(), options).unwrap(), Options::default());
        let mut driver = Driver::start(&block.unwrap(), ring);
        let data = crate::pattern(300 << 10);
        let write = [&header(VIRTIO_BLK_T_OUT, 8)[..], &data[..77], &data[77..]];
        assert_eq!(driver.request(0, &write, &[1]), [OK]);
        let reply = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[5, (1 << 20) - 5, 1]);
        assert!(reply[4096..][..data.len()] == data && reply.ends_with(&[7, OK]));
        assert!(fs::read(&file).unwrap()[..1 << 20] == reply[..1 << 20]);
    });
}

#[test]
fn a_full_ring_of_mixed_requests_completes_and_a_reset_waits_for_it() {
    for_each_ring(|ring| {
        let (file, block) = disk(&[0; 80 * 512], false);
        // Without the flush feature, every write is followed by a sync.
        for (shift, features) in [block.features() | ring, ring].into_iter().enumerate() {
            let mut driver = Driver::with_features(&block, features & !features::IN_ORDER);
            let contents = crate::pattern(80 * 512 + shift).split_off(shift);
            for (sector, data) in (0..).zip(contents.chunks(512)) {
                driver.submit(0, &[&header(VIRTIO_BLK_T_OUT, sector), data], &[1]);
                driver.submit(1, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
            }
            driver.use_queues(0);
            assert!(fs::read(&file).unwrap() == contents);
            for queue in [0, 1].repeat(80) {
                assert_eq!(driver.wait_within(queue, Duration::ZERO).unwrap().data, [OK]);
            }
        }
    });
}

#[test]
fn reads_are_whole_however_little_of_the_image_is_cached() {
    const READ: usize = 64 << 10;
    for_each_ring(|ring| {
        let contents = crate::pattern(64 * READ);
        let (file, block) = disk(&contents, true);
        let mut driver = Driver::start(&block, ring);
        file.as_file().sync_all().unwrap();
        for depth in [1, 20] {
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
            fadvise(&file, 0, None, Advice::Random).unwrap();
            let mut expected = HashMap::new();
            for start in (0..depth).map(|index| 3 * index * READ) {
                // Only the first page is cached.
                file.as_file().read_exact_at(&mut [0], start as u64).unwrap();
                let id = driver.submit(
                    0,
                    &[&header(VIRTIO_BLK_T_IN, start as u64 / 512)],
                    &[READ as u32, 1],
                );
                expected.insert(id, [&contents[start..][..READ], &[OK]].concat());
            }
            for _ in 0..depth {
                let completion = driver.wait(0);
                assert!(completion.data == expected[&completion.id]);
            }
        }
    });
}

#[test]
fn a_thread_pool_takes_over_where_io_uring_is_forbidden() {
    // The filter applies only to this test's thread and to the threads that it starts.
    let rules = [(libc::SYS_io_uring_setup, Vec::new())].into();
    let allow = SeccompAction::Allow;
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, allow, refuse, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
    requests_may_be_split_into_descriptors_anywhere();
    direct_io_takes_buffers_of_any_alignment();
    reads_are_whole_however_little_of_the_image_is_cached();
    a_full_ring_of_mixed_requests_completes_and_a_reset_waits_for_it();
}
