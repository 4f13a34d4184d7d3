use std::fs;
use std::io::Write;

use ringlet_agent::protocol::Stream;
use ringlet_state::{decode, encode};

use super::log::LogWriter;
use super::*;
use crate::{Command, Disk, Error, Vm};

fn store_with(name: &str, spec: &Spec) -> (tempfile::TempDir, Store, Claim) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::new(directory.path().join("machines")).unwrap();
    let claim = store.create(name, spec).unwrap();
    (directory, store, claim)
}

fn plain() -> Spec {
    Spec::new(Vm::builder(), Command::new("true"))
}

#[test]
fn a_name_is_one_safe_word_and_is_given_once() {
    let (_directory, store, claim) = store_with("a.b-c_1", &plain());
    assert!(matches!(store.create("a.b-c_1", &plain()), Err(Error::NameInUse { .. })));
    for name in ["", "..", ".lock", "a/b", "-a", "a b", &"a".repeat(65)] {
        assert!(matches!(store.create(name, &plain()), Err(Error::Config(_))), "{name}");
    }
    assert_eq!(store.open("a.b-c_1").unwrap().info().unwrap().state, State::Running);
    drop(claim);
    assert!(store.list().unwrap().is_empty(), "it never started");
}

#[test]
fn what_no_later_process_could_repeat_is_refused() {
    let (_directory, store, _claim) = store_with("first", &plain());
    let open_disk = Disk::from_fd(tempfile::tempfile().unwrap());
    for (vm, words) in [
        (Vm::builder().disk_size(0), "can't be 0"),
        (Vm::builder().warm(true), "can't be warm"),
        (Vm::builder().own_init(None), "can't have its own"),
        (Vm::builder().disk(open_disk), "by path"),
    ] {
        let error = store.create("second", &Spec::new(vm, Command::new("true"))).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn leftovers_of_a_crash_are_removed() {
    let (directory, store, mut claim) = store_with("brief", &plain().temporary(true));
    claim.is_new = false;
    drop(claim);
    // Another test's child process may have the lock until its exec.
    claim::wait_until_released(&store.open("brief").unwrap().directory).unwrap();
    let draft = directory.path().join("machines/.draft1");
    fs::create_dir(&draft).unwrap();
    fs::write(draft.join("disk"), "").unwrap();
    let _claim = store.create("brief", &plain()).unwrap();
    assert!(!draft.exists());
}

#[test]
fn a_later_format_is_refused_by_name_and_can_still_be_removed() {
    let (_directory, store, mut claim) = store_with("new", &plain());
    claim.is_new = false;
    drop(claim);
    let machine = store.open("new").unwrap();
    let path = machine.path().join("machine");
    let mut record: ciborium::Value = decode(&fs::read(&path).unwrap()).unwrap();
    record.as_map_mut().unwrap()[0].1 = 2.into();
    fs::write(&path, encode(&record)).unwrap();
    assert!(crate::error::chain(&machine.info().unwrap_err()).contains("it has format 2"));
    machine.remove().unwrap();
}

#[test]
fn the_log_is_bounded_and_survives_a_torn_entry() {
    let (_directory, store, claim) = store_with("loud", &plain());
    let machine = store.open("loud").unwrap();
    let mut log = LogWriter::open(&claim.directory).unwrap();
    for number in 0..40u8 {
        log.append(Stream::Stdout, &vec![number; 1 << 20]);
    }
    let mut file = fs::File::options().append(true).open(machine.path().join("log")).unwrap();
    file.write_all(&[1, 9, 0, 0, 0, b'x']).unwrap();
    LogWriter::open(&claim.directory).unwrap().append(Stream::Stderr, &[40]);
    let entries = Vec::from_iter(machine.logs(false).map(Result::unwrap));
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.data[0])), Vec::from_iter(16..=40));
    assert!(entries[24].is_stderr && !entries[23].is_stderr);
}
