//! Hidden names, and shares of a single file.

use ringlet_devices::fs::Filter;

use super::*;

fn names(guest: &mut Mount, node: u64, opcode: u32) -> Vec<String> {
    guest.list(node, opcode).into_iter().map(|(name, _)| name).collect()
}

/// Expects that no request finds, makes, moves or removes the entry `name` of `parent`.
fn assert_unreachable(guest: &mut Mount, parent: u64, name: &str, visible: (u64, &str)) {
    let (name, visible_name) = (text(name), text(visible.1));
    let create = CreateIn { flags: (O_RDWR | libc::O_TRUNC) as u32, ..Default::default() };
    let fifo = MknodIn { mode: libc::S_IFIFO, ..Default::default() };
    let exchange = Rename2In { newdir: parent, flags: libc::RENAME_EXCHANGE, ..Default::default() };
    let requests: [(u32, &[&[u8]]); _] = [
        (LOOKUP, &[&name]),
        (UNLINK, &[&name]),
        (RMDIR, &[&name]),
        (CREATE, &[create.as_bytes(), &name]),
        (MKDIR, &[&[0; 8], &name]),
        (MKNOD, &[fifo.as_bytes(), &name]),
        (SYMLINK, &[&name, &visible_name]),
        (LINK, &[visible.0.as_bytes(), &name]),
        (RENAME, &[parent.as_bytes(), &name, &visible_name]),
        (RENAME, &[parent.as_bytes(), &visible_name, &name]),
        (RENAME2, &[exchange.as_bytes(), &visible_name, &name]),
    ];
    for (opcode, arguments) in requests {
        let result = guest.call(opcode, parent, arguments);
        assert!(matches!(result, Err(ENOENT | EPERM)), "opcode {opcode} gave {result:?}");
    }
}

#[test]
fn a_hidden_name_stays_hidden_wherever_its_directory_moves() {
    let share = tempfile::tempdir().unwrap();
    shell(share.path(), "mkdir -p app/.git; echo secret > app/.env; echo public > app/file");
    let filter = Filter::hiding([".env", ".git"].map(|text| text.parse().unwrap()).into());
    let mut guest = mount(share.path(), Options { filter, ..Options::default() });
    let app = guest.lookup("app").unwrap();
    let file = guest.lookup("app/file").unwrap();
    guest.call(RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), &text("app"), &text("moved")]).unwrap();
    for name in [".env", ".git", ".ENV"] {
        assert_unreachable(&mut guest, app, name, (file, "file"));
    }
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(names(&mut guest, app, opcode), ["file"]);
    }
    shell(
        share.path(),
        r#"cd moved; test "$(cat .env file; ls -A | wc -l)" = "$(printf 'secret\npublic\n3')""#,
    );
}

#[test]
fn a_single_file_comes_without_its_directory() {
    let host = host();
    let share = host.path().join("share");
    let mode = share.metadata().unwrap().mode();
    let options =
        Options { filter: Filter::Only("file".into()), xattr: true, ..Options::default() };
    let mut guest = mount(&share, options);
    let file = guest.lookup("file").unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
    guest.open(file, O_RDWR).unwrap();
    assert_eq!(names(&mut guest, ROOT_ID, READDIRPLUS), ["file"]);
    for name in ["to-file", "new"] {
        assert_unreachable(&mut guest, ROOT_ID, name, (file, "file"));
    }
    assert_eq!(guest.call(UNLINK, ROOT_ID, &[&text("file")]), Err(EPERM));
    let chmod = SetattrIn { valid: setattr::MODE, mode: 0o777, ..Default::default() };
    assert_eq!(guest.call(SETATTR, ROOT_ID, &[chmod.as_bytes()]), Err(EPERM));
    assert_eq!(share.metadata().unwrap().mode(), mode);
}
