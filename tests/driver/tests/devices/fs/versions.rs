//! The version table, read as the guest's kernel reads it.

use ringlet_devices::fs::TABLE_REGION;

use super::*;

/// The versions of a node's last change, and of the last one to its contents.
pub fn table_slot(guest: &Mount, node: u64) -> [u64; 2] {
    zerocopy::transmute!(
        guest.driver.regions.read::<16>(TABLE_REGION, node % (1 << 16) * 16).unwrap()
    )
}

/// The version with which the guest would cache the attributes at `path`, and the node.
fn look(guest: &mut Mount, path: &str) -> (u64, u64) {
    let node = guest.lookup(path).unwrap();
    let reply: AttrOut = guest.get(GETATTR, node, &[]).unwrap();
    assert_eq!(reply.attr_valid_nsec, VALID_IS_VERSION);
    (reply.attr_valid, node)
}

#[test]
fn every_change_is_in_the_table_before_the_next_reply() {
    const ATTRIBUTES: usize = 0;
    const CONTENTS: usize = 1;
    for (change, path, word) in [
        ("printf x 1<> file", "share/file", CONTENTS),
        ("truncate -s 1 file", "share/file", CONTENTS),
        ("fallocate -l 99 file", "share/file", CONTENTS),
        ("chmod 600 file", "share/file", ATTRIBUTES),
        ("touch file", "share/file", ATTRIBUTES),
        ("ln file ../link", "share/file", ATTRIBUTES),
        ("mv file ../moved", "share/file", ATTRIBUTES),
        ("mv ../outside file", "share/file", ATTRIBUTES),
        ("rm file", "share/file", ATTRIBUTES),
        ("chmod 700 .", "share", ATTRIBUTES),
        ("rm file", "share", CONTENTS),
        ("mkdir new", "share", CONTENTS),
        ("mv ../outside new", "share", CONTENTS),
        // More events than the kernel queues.
        ("seq 9000 | xargs touch; printf x 1<> file", "share/file", CONTENTS),
    ] {
        let host = host();
        let guest = &mut mount(host.path(), Options::default());
        let (version, node) = look(guest, path);
        assert!(table_slot(guest, node)[word] <= version);
        shell(&host.path().join("share"), change);
        guest.call(STATFS, ROOT_ID, &[]).unwrap();
        assert!(table_slot(guest, node)[word] > version, "{change}");
    }
}

#[test]
fn reading_changes_nothing_and_a_reply_is_not_outdated_by_its_own_request() {
    let host = host();
    let guest = &mut mount(host.path(), Options::default());
    let (version, file) = look(guest, "share/file");
    let (_, directory) = look(guest, "share");
    guest.read(file).unwrap();
    guest.list(directory, READDIRPLUS);
    assert!([ROOT_ID, directory, file].iter().all(|&node| table_slot(guest, node) <= [version; 2]));

    let chmod = SetattrIn { valid: setattr::MODE, mode: 0o600, ..Default::default() };
    let reply: AttrOut = guest.get(SETATTR, file, &[chmod.as_bytes()]).unwrap();
    assert!(table_slot(guest, file)[0] <= reply.attr_valid);
}

#[test]
fn what_inotify_would_miss_gets_no_version() {
    let host = host();
    shell(host.path(), "ln share/file link; echo > deleted");
    let guest = &mut mount(&host.path().join("."), Options::default());
    let entry: EntryOut = guest.get(LOOKUP, ROOT_ID, &[&text("link")]).unwrap();
    assert_eq!([entry.entry_valid_nsec, entry.attr_valid_nsec], [0; 2]);
    let (_, deleted) = look(guest, "deleted");
    shell(host.path(), "rm deleted");
    guest.call(STATFS, ROOT_ID, &[]).unwrap();
    let reply: AttrOut = guest.get(GETATTR, deleted, &[]).unwrap();
    assert_eq!((reply.attr_valid, reply.attr_valid_nsec), (0, 0));
}

#[test]
fn a_guest_without_the_table_caches_nothing() {
    let host = host();
    let mut stock = Mount::new(start(host.path(), Options::default()), STOCK);
    let entry: EntryOut = stock.get(LOOKUP, ROOT_ID, &[&text("outside")]).unwrap();
    assert_eq!([entry.entry_valid, entry.attr_valid], [0; 2]);
    let open: OpenOut = stock.get(OPEN, entry.nodeid, &[&[0; 8]]).unwrap();
    assert_eq!(open.open_flags, FOPEN_DIRECT_IO);
}
