//! The ordering and the errors of pmem flushes.

use std::io;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use ringlet_devices::pmem::Pmem;
use ringlet_test_driver::{Driver, for_each_ring};

const FLUSH: &[u8] = &[0; 4];
const DONE: [u8; 4] = [0; 4];
const FAILED: [u8; 4] = [0xff; 4];

/// Starts a device with a fake sync. The receiver gets a message when a sync begins, and the sync
/// returns the next result from the sender.
fn start(ring: u64) -> (Driver, mpsc::Receiver<()>, mpsc::Sender<io::Result<()>>) {
    let (begin, began) = mpsc::channel();
    let (end, outcomes) = mpsc::channel();
    let outcomes = Mutex::new(outcomes);
    let sync = move || {
        begin.send(()).unwrap();
        outcomes.lock().unwrap().recv_timeout(Duration::from_secs(30)).unwrap()
    };
    (Driver::start(&Pmem::new(1 << 32..1 << 33, sync), ring), began, end)
}

#[test]
fn flushes_wait_for_a_sync_that_began_after_them_and_share_it() {
    for_each_ring(|ring| {
        let (mut driver, began, end) = start(ring);
        let is_silent =
            |driver: &mut Driver| driver.wait_within(0, Duration::from_millis(50)).is_none();
        let first = driver.submit(0, &[FLUSH], &[4]);
        began.recv().unwrap();
        let later = [(); 20].map(|()| driver.submit(0, &[FLUSH], &[4]));
        assert!(is_silent(&mut driver));

        end.send(Ok(())).unwrap();
        assert_eq!(driver.wait(0).id, first);
        began.recv().unwrap();
        assert!(is_silent(&mut driver));

        end.send(Ok(())).unwrap();
        for id in later {
            let completion = driver.wait(0);
            assert_eq!((completion.id, completion.data), (id, DONE.into()));
        }
        assert!(began.try_recv().is_err());
    });
}

#[test]
fn bad_requests_fail_alone_but_a_failed_sync_fails_all_later_ones() {
    for_each_ring(|ring| {
        let (mut driver, began, end) = start(ring);
        assert_eq!(driver.request(0, &[&[1, 0, 0, 0]], &[4]), FAILED);
        assert_eq!(driver.request(0, &[&[0]], &[4]), FAILED);
        end.send(Ok(())).unwrap();
        assert_eq!(driver.request(0, &[&[0], &[0; 3]], &[1, 3]), DONE);
        end.send(Err(io::ErrorKind::StorageFull.into())).unwrap();
        assert_eq!([(); 2].map(|()| driver.request(0, &[FLUSH], &[4])), [FAILED; 2]);
        assert_eq!(began.try_iter().count(), 2);
    });
}
