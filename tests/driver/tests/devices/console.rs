//! The console, on pipes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ringlet_devices::console::Console;
use ringlet_test_driver::{Driver, for_each_ring};

fn as_file(pipe: impl Into<OwnedFd>) -> Option<Arc<File>> {
    Some(Arc::new(pipe.into().into()))
}

#[test]
fn input_waits_for_buffers_and_buffers_wait_for_input() {
    for_each_ring(|ring| {
        let (input, mut keyboard) = io::pipe().unwrap();
        let mut driver = Driver::start(&Console::new(as_file(input), None), ring);
        keyboard.write_all(b"early").unwrap();
        assert_eq!(driver.request(0, &[], &[3]), b"ear");
        assert_eq!(driver.request(0, &[], &[64]), b"ly");
        driver.submit(0, &[], &[64]);
        keyboard.write_all(b"late").unwrap();
        assert_eq!(driver.wait(0).data, b"late");
    });
}

#[test]
fn a_stalled_reader_loses_nothing_and_blocks_neither_input_nor_a_reset() {
    for_each_ring(|ring| {
        let (input, mut keyboard) = io::pipe().unwrap();
        let (mut screen, output) = io::pipe().unwrap();
        let mut driver = Driver::start(&Console::new(as_file(input), as_file(output)), ring);
        let bytes = crate::pattern(300_000);
        driver.submit(1, &[&bytes[..7], &bytes[7..]], &[]);
        keyboard.write_all(b"key").unwrap();
        assert_eq!(driver.request(0, &[], &[64]), b"key");
        assert!(driver.wait_within(1, Duration::ZERO).is_none());

        let mut shown = vec![0; bytes.len()];
        screen.read_exact(&mut shown).unwrap();
        assert!(shown == bytes);
        driver.wait(1);
        driver.submit(1, &[&bytes], &[]);
    });
}

#[test]
fn output_completes_after_its_reader_has_closed() {
    for_each_ring(|ring| {
        let mut driver = Driver::start(&Console::new(None, as_file(io::pipe().unwrap().1)), ring);
        for _ in 0..2 {
            assert_eq!(driver.request(1, &[b"unheard"], &[]), b"");
        }
    });
}
