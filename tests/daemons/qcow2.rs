//! qcow2 images, in this process and in the daemon, beside a model and `qemu-img`.

use std::fs;
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use ringlet_devices::GuestDevice;
use ringlet_devices::block::{Block, DiskFormat, Options};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_test_driver::Driver;
use ringlet_test_driver::block::{OK, header};
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use rustix::process::Signal;
use virtio_bindings::virtio_blk::*;

use crate::{BLK, Host};

const SIZE: usize = 3 << 20;
const SECTOR: usize = 512;
/// The most sectors in one request.
const MAX_SECTORS: usize = 100;

/// Each way to make `disk.qcow2` with the contents of `base`.
const RECIPES: [&[&str]; 6] = [
    &["convert -O qcow2 base disk.qcow2"],
    &["convert -O qcow2 -o cluster_size=512,refcount_bits=64 base disk.qcow2"],
    &["convert -c -O qcow2 -o cluster_size=4096,compat=0.10 base disk.qcow2"],
    &["convert -c -O qcow2 -o compression_type=zstd base disk.qcow2"],
    &[
        "convert -O qcow2 -o cluster_size=2048,refcount_bits=4 base disk.qcow2",
        "snapshot -c before disk.qcow2",
    ],
    &[
        "create -f qcow2 -F raw -b base middle",
        "create -f qcow2 -o cluster_size=1024 -F qcow2 -b middle disk.qcow2",
    ],
];

impl Host {
    #[track_caller]
    fn qemu_img(&self, line: &str) {
        let output = self.command("qemu-img", line).output().expect("`make test` installs it");
        assert!(output.status.success(), "qemu-img {line}: {output:?}");
    }

    /// Checks the image as it is on disk now, leaks included, and returns what QEMU reads in it.
    #[track_caller]
    fn read_with_qemu(&self) -> Vec<u8> {
        // The image itself is locked. Its backing files are only locked against writers.
        fs::copy(self.path("disk.qcow2"), self.path("copy")).unwrap();
        self.qemu_img("check copy");
        self.qemu_img("convert -O raw copy converted");
        fs::read(self.path("converted")).unwrap()
    }

    /// Another test's child may still have the old file open, and so locked, until its `exec`.
    fn replace_with_copy(&self) {
        fs::copy(self.path("disk.qcow2"), self.path("copy")).unwrap();
        fs::rename(self.path("copy"), self.path("disk.qcow2")).unwrap();
    }

    fn open_qcow2(&self, follows_backing_files: bool) -> std::io::Result<Block> {
        let path = self.path("disk.qcow2");
        let image = Image::open(&path, ImageOptions { raw: true, ..Default::default() })?;
        let format = DiskFormat::qcow2(&path, follows_backing_files);
        Block::new(image, Options { format, ..Default::default() })
    }
}

/// Makes an image, and returns its contents.
fn make_image(recipe: &[&str]) -> (Host, Vec<u8>) {
    let host = Host::within("/dev/shm");
    let is_hole = |index: usize| (index >> 17) % 3 == 1;
    let contents = (0..SIZE).map(|index| if is_hole(index) { 0 } else { (index / 77) as u8 });
    let contents = Vec::from_iter(contents);
    fs::write(host.path("base"), &contents).unwrap();
    recipe.iter().for_each(|line| host.qemu_img(line));
    (host, contents)
}

fn start_driver(device: &dyn GuestDevice) -> Driver {
    Driver::start(device, Layout::Packed.offered_features())
}

fn random(seed: usize) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed as u8; 32])
}

fn read(driver: &mut Driver, sector: usize, len: usize) -> Vec<u8> {
    let header = header(VIRTIO_BLK_T_IN, sector as u64);
    let mut reply = driver.request(0, &[&header], &[len as u32, 1]);
    assert_eq!(reply.pop(), Some(OK));
    reply
}

fn flush(driver: &mut Driver) {
    assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
}

/// Makes one random request, and the same change to the `model`.
fn step(driver: &mut Driver, model: &mut [u8], random: &mut TestRng) {
    let mut below = |end: usize| random.next_u32() as usize % end;
    let sectors = 1 + below(MAX_SECTORS);
    let sector = below(model.len() / SECTOR - sectors + 1);
    let part = &mut model[sector * SECTOR..][..sectors * SECTOR];
    let on_range = |kind, flags: usize| {
        let range = sector as u128 | (sectors as u128) << 64 | (flags as u128) << 96;
        [header(kind, 0), range.to_le_bytes()].concat()
    };
    let request = match below(8) {
        0..2 => return assert!(read(driver, sector, part.len()) == part, "at sector {sector}"),
        2 => {
            assert_eq!(driver.request(0, &[&on_range(VIRTIO_BLK_T_DISCARD, 0)], &[1]), [OK]);
            // A discarded byte is as it was, or zero.
            let after = read(driver, sector, part.len());
            assert!(after.iter().zip(&*part).all(|(new, old)| new == old || *new == 0));
            return part.copy_from_slice(&after);
        }
        3 => {
            part.fill(0);
            on_range(VIRTIO_BLK_T_WRITE_ZEROES, below(2))
        }
        _ => {
            part.chunks_mut(128).for_each(|chunk| chunk.fill(below(256) as u8));
            [&header(VIRTIO_BLK_T_OUT, sector as u64)[..], part].concat()
        }
    };
    assert_eq!(driver.request(0, &[&request], &[1]), [OK]);
}

#[test]
fn qemu_finds_each_kind_of_image_clean_at_every_moment_and_complete_after_a_flush() {
    for (seed, recipe) in RECIPES.into_iter().enumerate() {
        let (host, mut model) = make_image(recipe);
        let base = model.clone();
        let mut random = random(seed);
        for round in 0..6 {
            host.replace_with_copy();
            let block = host.open_qcow2(true).unwrap();
            let mut driver = start_driver(&block);
            if round == 3 {
                model.resize(3 * SIZE, 0);
                block.disk().resize(model.len() as u64).unwrap();
            }
            for _ in 0..2 {
                (0..60).for_each(|_| step(&mut driver, &mut model, &mut random));
                // This is the image that a crash would leave.
                host.read_with_qemu();
                flush(&mut driver);
                assert!(host.read_with_qemu() == model, "{recipe:?} differs in round {round}");
            }
        }
        assert!(fs::read(host.path("base")).unwrap() == base);
        if recipe.iter().any(|line| line.starts_with("snapshot")) {
            host.replace_with_copy();
            host.qemu_img("snapshot -a before disk.qcow2");
            assert!(host.read_with_qemu()[..SIZE] == base, "the internal snapshot has changed");
        }
    }
}

#[test]
fn a_daemon_that_is_killed_in_the_middle_of_writes_leaves_a_clean_image_and_loses_nothing() {
    const FLAGS: &str = "--blk-file disk.qcow2 --backing-files";
    const IN_FLIGHT: usize = 16;
    let (host, mut model) = make_image(RECIPES[5]);
    let mut random = random(0);
    let mut daemon = host.start(BLK, FLAGS);
    let (device, _) = host.connect(Kind::Block { queues: 1 });
    let mut driver = start_driver(&device);
    for round in 0..20 {
        (0..10).for_each(|_| step(&mut driver, &mut model, &mut random));
        let completed = model.clone();
        for part in 0..IN_FLIGHT {
            let start = part * (SIZE / IN_FLIGHT) + round * 8192;
            let data = &mut model[start..][..5 * SECTOR];
            data.fill(random.next_u32() as u8);
            driver.submit(0, &[&header(VIRTIO_BLK_T_OUT, (start / SECTOR) as u64), data], &[1]);
        }
        std::thread::sleep(Duration::from_micros(u64::from(random.next_u32() % 2000)));
        daemon.stop(Signal::KILL);
        let left = host.read_with_qemu();
        let mut sectors =
            left.chunks(SECTOR).zip(completed.chunks(SECTOR).zip(model.chunks(SECTOR)));
        assert!(sectors.all(|(left, (old, new))| left == old || left == new), "round {round}");
        daemon = host.start(BLK, FLAGS);
        (0..IN_FLIGHT).for_each(|_| drop(driver.wait(0)));
    }
    flush(&mut driver);
    assert!(host.read_with_qemu() == model);
}

#[test]
fn a_backing_file_is_opened_only_on_request() {
    let (host, _) = make_image(RECIPES[5]);
    let refusal = host.open_qcow2(false).err().unwrap().to_string();
    assert!(refusal.contains("backing_files=on"), "{refusal}");
    host.replace_with_copy();
    host.refuses(BLK, "--socket-path socket --blk-file disk.qcow2", "--backing-files");
    host.refuses(BLK, "--socket-path socket --blk-file middle", "--image-type qcow2");
    host.qemu_img("rebase -u -F qcow2 -b disk.qcow2 middle");
    assert!(host.open_qcow2(true).is_err(), "the chain is a loop");
}
