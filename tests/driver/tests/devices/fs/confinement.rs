//! A hostile guest stays inside its share, and within its access.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::*;

#[test]
fn no_name_link_or_forged_id_leads_outside() {
    let host = host();
    let mut guest = mount(&host.path().join("share"), Options::default());
    let absolute = host.path().join("outside").display().to_string();
    for name in ["..", ".", "", "../outside", "to-directory/outside", &absolute].map(text) {
        assert_eq!(guest.call(LOOKUP, ROOT_ID, &[&name]), Err(EINVAL));
        assert_eq!(guest.call(UNLINK, ROOT_ID, &[&name]), Err(EINVAL));
        assert_eq!(
            guest.call(RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), &text("file"), &name]),
            Err(EINVAL)
        );
    }
    assert_eq!(guest.lookup("to-directory/outside"), Err(libc::ENOTDIR));
    assert_eq!(guest.read(12345), Err(ESTALE));

    let link = guest.lookup("to-file").unwrap();
    assert_eq!(guest.read(link), Err(EPERM));
    for valid in [setattr::MODE, setattr::SIZE] {
        assert!(
            guest
                .call(SETATTR, link, &[SetattrIn { valid, ..Default::default() }.as_bytes()])
                .is_err()
        );
    }
    let touch = SetattrIn { valid: setattr::MTIME, ..Default::default() };
    guest.call(SETATTR, link, &[touch.as_bytes()]).unwrap();
    assert_eq!(guest.entry(LINK, ROOT_ID, &[link.as_bytes(), &text("hard")]), Ok(link));
    let create = CreateIn { flags: (O_WRONLY | libc::O_TRUNC) as u32, ..Default::default() };
    assert_eq!(guest.call(CREATE, ROOT_ID, &[create.as_bytes(), &text("to-file")]), Err(ESTALE));
    // Anyone may make this device, a whiteout. The server opens none.
    let device = MknodIn { mode: libc::S_IFCHR | 0o666, ..Default::default() };
    let device = guest.entry(MKNOD, ROOT_ID, &[device.as_bytes(), &text("device")]).unwrap();
    assert_eq!(guest.read(device), Err(EPERM));

    assert_eq!(fs::read(&absolute).unwrap(), b"secret");
    assert!(fs::metadata(&absolute).unwrap().modified().unwrap() > std::time::UNIX_EPOCH);
}

#[test]
fn a_directory_swapped_for_a_link_is_gone() {
    let host = host();
    let share = host.path().join("share");
    fs::create_dir(share.join("directory")).unwrap();
    let mut guest = mount(&share, Options::default());
    // A listing leaves the server with no file descriptor for it.
    let (_, directory) = guest.list(ROOT_ID, READDIRPLUS).remove(0);
    fs::remove_dir(share.join("directory")).unwrap();
    symlink(host.path(), share.join("directory")).unwrap();
    assert_eq!(guest.call(LOOKUP, directory, &[&text("outside")]), Err(ENOENT));
}

#[test]
fn a_race_with_renames_never_leads_outside() {
    let host = host();
    let share = host.path().join("share");
    fs::create_dir(share.join("directory")).unwrap();
    fs::write(share.join("directory/outside"), "harmless").unwrap();
    let mut guest = mount(&share, Options::default());
    let is_done = AtomicBool::new(false);
    let seen: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            let [real, link] = ["directory", "to-directory"].map(|name| share.join(name));
            while !is_done.load(Relaxed) {
                renameat_with(CWD, &real, CWD, &link, RenameFlags::EXCHANGE).unwrap();
            }
        });
        let mut attempt = || {
            let directory = guest.lookup("directory")?;
            let file = guest.entry(LOOKUP, directory, &[&text("outside")]);
            let contents = file.and_then(|file| guest.read(file));
            for node in file.into_iter().chain([directory]) {
                guest.tell(FORGET, node, 1u64.as_bytes());
            }
            contents
        };
        let seen = std::iter::repeat_with(|| attempt().ok()).flatten().take(500).collect();
        is_done.store(true, Relaxed);
        seen
    });
    assert!(seen.iter().all(|contents| contents == b"harmless"));
}

#[test]
fn the_servers_own_process_is_out_of_reach() {
    assert_eq!(
        mount("/".as_ref(), Options { access: Access::ReadOnly, ..Options::default() })
            .lookup("proc/self"),
        Err(libc::EACCES)
    );
    assert!(Fs::new("tag", "/proc/self".as_ref(), Options::default()).is_err());
}

#[test]
fn read_only_is_enforced_by_the_host() {
    let host = host();
    let mut guest = mount(
        &host.path().join("share"),
        Options { access: Access::ReadOnly, ..Options::default() },
    );
    let file = guest.lookup("file").unwrap();
    for opcode in [
        SETATTR,
        SYMLINK,
        MKNOD,
        MKDIR,
        UNLINK,
        RMDIR,
        RENAME,
        RENAME2,
        LINK,
        WRITE,
        CREATE,
        FALLOCATE,
        TMPFILE,
        COPY_FILE_RANGE,
    ] {
        assert_eq!(guest.call(opcode, file, &[&[1; 128]]), Err(EROFS));
    }
    assert_eq!([O_WRONLY, O_RDWR, 3].map(|flags| guest.open(file, flags)), [Err(EROFS); 3]);
    guest.open(file, O_RDONLY | libc::O_TRUNC).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
}

#[test]
fn a_view_hides_from_lookups_and_from_listings() {
    let names = |list: Vec<(String, _)>| list.into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    let host = tempfile::tempdir().unwrap();
    let files = [
        "usr/bin/sh",
        "usr/local/etc/key",
        "usr/local/tool",
        "usr/private",
        "etc/hosts",
        "etc/shadow",
        "home/me",
    ];
    for file in files.map(|file| host.path().join(file)) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, "").unwrap();
        for path in file.ancestors().take_while(|path| *path != host.path()) {
            let mode = if path.ends_with("private") { 0o750 } else { 0o755 };
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
    }
    let mut view = View::default();
    view.show("/usr".as_ref());
    view.show("/etc/hosts".as_ref());
    view.hide("/usr/local/etc".as_ref());
    view.hide("/home/me".as_ref());
    let mut guest =
        mount(host.path(), Options { access: Access::Partial(view.into()), ..Options::default() });

    let found = files.map(|file| guest.lookup(file).err());
    assert_eq!(found, [None, Some(ENOENT), None, Some(ENOENT), None, Some(ENOENT), Some(ENOENT)]);
    let usr = guest.lookup("usr").unwrap();
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(names(guest.list(ROOT_ID, opcode)), ["etc", "usr"]);
        assert_eq!(names(guest.list(usr, opcode)), ["bin", "local"]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_request_gets_a_well_formed_reply(requests in prop::collection::vec((
        0..54u32,
        0..6u64,
        prop::collection::vec(prop_oneof![4 => 0..4u32, 1 => Just(u32::MAX)], 0..24),
        prop::sample::select(vec!["", "file\0", "to-file\0a\0", "a\0to-directory\0", "a", "..\0"]),
    ), 300)) {
        let host = host();
        let options = Options { xattr: true, window: Some(16 << 20), ..Options::default() };
        let mut guest = mount(&host.path().join("share"), options);
        // A random fallocate could fill the disk, and a lock could wait for ever.
        for (opcode, node, words, names) in &requests {
            if [FALLOCATE, SYNCFS, SETLKW].contains(opcode) {
                continue;
            }
            let _ = guest.call(*opcode, *node, &[words.as_bytes(), names.as_bytes()]);
        }
        assert_eq!(fs::read(host.path().join("outside")).unwrap(), b"secret");
        assert_eq!(fs::read_dir(&host).unwrap().count(), 2);
    }
}
