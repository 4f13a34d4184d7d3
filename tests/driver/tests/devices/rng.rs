//! The entropy device.

use ringlet_devices::rng::Rng;
use ringlet_test_driver::{Driver, for_each_ring};

#[test]
fn fills_buffers_from_its_source_until_that_runs_out() {
    for_each_ring(|ring| {
        let source = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&source, "0123456789").unwrap();
        let mut driver = Driver::start(&Rng::open(source.path()).unwrap(), ring);
        assert_eq!(driver.request(0, &[], &[2, 0, 4]), b"012345");
        assert_eq!(driver.request(0, &[b"no room"], &[]), b"");
        assert_eq!(driver.request(0, &[], &[64]), b"6789");
        driver.submit(0, &[], &[64]);
        driver.expect_fault();
    });
}
