//! Saving a mount, and restoring it in another server.

use libc::{EBADF, F_RDLCK, F_UNLCK, F_WRLCK};
use ringlet_devices::fs::WINDOW_REGION;
use ringlet_devices::regions::CHUNK;
use ringlet_test_driver::fuse::REQUESTS;

use super::dax::map;
use super::locks::{OFFSET_MAX, flock, posix, set};
use super::*;

fn with_window(directory: &Path) -> Fs {
    Fs::new("tag", directory, Options { window: Some(8 * CHUNK), ..Options::default() }).unwrap()
}

fn read(guest: &mut Mount, fh: u64) -> Result<Vec<u8>, i32> {
    guest.call(READ, 0, &[IoIn { fh, size: 99, ..Default::default() }.as_bytes()])
}

fn open(guest: &mut Mount, path: &str) -> (u64, u64) {
    let node = guest.lookup(path).unwrap();
    (node, guest.open(node, O_RDWR).unwrap())
}

#[test]
fn files_are_found_again_in_the_same_directory_and_in_a_copy() {
    for is_copy in [false, true] {
        let host = host();
        let share = host.path().join("share");
        let copy = host.path().join("copy");
        let fill = |directory: &Path| {
            fs::create_dir_all(directory.join("a/b")).unwrap();
            for name in ["a/b/kept", "replaced", "lost", "deleted"] {
                fs::write(directory.join(name), name).unwrap();
            }
        };
        fill(&share);
        fill(&copy);
        let driver = Driver::start(&with_window(&share), Layout::Packed.offered_features());
        let guest = &mut Mount::new(driver, u64::MAX);
        let files = ["a/b/kept", "replaced", "lost", "deleted"].map(|name| open(guest, name));
        for (index, (node, _)) in (0..).zip(files) {
            map(guest, node, [index * CHUNK, CHUNK], SETUPMAPPING_FLAG_WRITE).unwrap();
        }
        guest.call(UNLINK, ROOT_ID, &[&text("deleted")]).unwrap();

        // A second restore shows that the stand-ins from the first restore can be saved too.
        let target = if is_copy { &copy } else { &share };
        for is_first in [true, false] {
            let state = guest.driver.take_device();
            if is_first {
                fs::write(target.join("new"), "another").unwrap();
                fs::rename(target.join("new"), target.join("replaced")).unwrap();
                fs::remove_file(target.join("lost")).unwrap();
            }
            guest.driver.restore(&with_window(target), state).unwrap();
            let replaced = if is_copy { Ok(b"another".into()) } else { Err(EBADF) };
            let expected = [Ok(b"a/b/kept".into()), replaced, Err(EBADF), Ok(b"deleted".into())];
            assert_eq!(files.map(|(_, handle)| read(guest, handle)), expected);
            let mapped =
                [0, 2, 3].map(|chunk| guest.driver.regions.read(WINDOW_REGION, chunk * CHUNK));
            assert_eq!(mapped, [Some(*b"a/b/"), None, Some(*b"dele")]);
        }
        let (node, handle) = open(guest, "a/b/kept");
        assert!(node == files[0].0 && files.iter().all(|&(_, other)| other != handle));
    }
}

#[test]
fn locks_are_taken_again_and_their_waiters_go_on_waiting() {
    for_each_ring(|ring| {
        let host = host();
        let share = host.path().join("share");
        let guest = &mut Mount::new(Driver::start(&with_window(&share), ring), u64::MAX);
        let (_, handle) = open(guest, "file");
        set(guest, flock(handle, F_WRLCK)).unwrap();
        for (kind, range) in [(F_WRLCK, [0, 29]), (F_UNLCK, [10, 19]), (F_RDLCK, [25, OFFSET_MAX])]
        {
            set(guest, posix(handle, 1, kind, range)).unwrap();
        }
        // Later completions overwrite the waiters' ring entries, several times over.
        let waiters = [2, 3].map(|owner| {
            let unique = guest.send(SETLKW, 0, &[posix(handle, owner, F_RDLCK, [0, 0]).as_bytes()]);
            for _ in 0..700 {
                assert!(read(guest, handle).is_ok());
            }
            unique
        });
        guest.driver.save().unwrap();
        assert!(read(guest, handle).is_ok());
        let state = guest.driver.take_device();

        let rival = fs::File::open(share.join("file")).unwrap();
        rival.try_lock_shared().unwrap();
        let refusal = guest.driver.restore(&with_window(&share), state.clone()).unwrap_err();
        assert!(
            refusal.to_string().contains("holds a lock on the shared file \"file\""),
            "{refusal}"
        );
        rival.unlock().unwrap();
        guest.driver.restore(&with_window(&share), state).unwrap();
        assert!(rival.try_lock_shared().is_err());
        let held = [9, 10, 20, 99].map(|at| {
            let test = posix(handle, 9, F_WRLCK, [at, at]);
            guest.get::<FileLock>(GETLK, 0, &[test.as_bytes()]).unwrap().kind as i32
        });
        assert_eq!(held, [F_WRLCK, F_UNLCK, F_WRLCK, F_RDLCK]);

        assert!(guest.driver.wait_within(REQUESTS, Default::default()).is_none());
        set(guest, posix(handle, 1, F_UNLCK, [0, 0])).unwrap();
        assert_eq!(waiters.map(|unique| guest.receive(unique)), [Ok(vec![]), Ok(vec![])]);
    });
}

#[test]
fn what_could_not_be_found_again_is_refused_and_the_mount_goes_on() {
    let host = host();
    let share = host.path().join("share");
    let guest = &mut mount(&share, Options::default());
    let (_, handle) = open(guest, "file");
    let refusal = |guest: &mut Mount| guest.driver.save().err().unwrap().to_string();
    fs::rename(share.join("file"), share.join("moved")).unwrap();
    assert!(refusal(guest).contains("\"file\" open, which no longer has that name"));
    fs::File::options().write(true).open(share.join("moved")).unwrap().set_len(1 << 40).unwrap();
    fs::remove_file(share.join("moved")).unwrap();
    assert!(refusal(guest).contains("over 256 MiB of deleted files"));
    assert!(read(guest, handle).unwrap().starts_with(b"contents"));
}

#[test]
fn a_new_version_table_outdates_all_that_the_guest_has_cached() {
    let host = host();
    let share = host.path().join("share");
    let device = || Fs::new("tag", &share, Options::default()).unwrap();
    let guest =
        &mut Mount::new(Driver::start(&device(), Layout::Split.offered_features()), u64::MAX);
    let (node, fh) = open(guest, "file");
    for _ in 0..9 {
        guest
            .call(WRITE, node, &[IoIn { fh, size: 1, ..Default::default() }.as_bytes(), b"x"])
            .unwrap();
    }
    let cached = guest.get::<AttrOut>(GETATTR, node, &[]).unwrap().attr_valid;
    let state = guest.driver.take_device();
    guest.driver.restore(&device(), state).unwrap();
    let versions = super::versions::table_slot(guest, node);
    assert!(
        cached >= 9 && versions.iter().all(|&version| version > cached),
        "{cached} {versions:?}"
    );
}

#[test]
fn a_forged_state_leads_nowhere_outside() {
    let host = host();
    let share = host.path().join("share");
    fs::create_dir(share.join("ZZ")).unwrap();
    let guest = &mut mount(&share, Options::default());
    guest.lookup("ZZ").unwrap();
    let mut state = guest.driver.take_device();
    let name = state.contents.windows(2).position(|pair| pair == b"ZZ").unwrap();
    for forged in [b"..", b"/a"] {
        state.contents[name..][..2].copy_from_slice(forged);
        let refusal = guest.driver.restore(&with_window(&share), state.clone()).unwrap_err();
        assert!(refusal.to_string().contains("impossible name"), "{refusal}");
    }
}
