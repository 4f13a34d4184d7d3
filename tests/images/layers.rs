//! Layers that are odd or hostile. The guest tests compare ordinary ones with podman.

use tar_core::EntryType::{self, *};
use tar_core::builder::EntryBuilder;

use super::*;

/// An entry's type, its path, and its link target or its contents.
type Entry<'a> = (EntryType, &'a str, &'a str);

fn archive(entries: &[Entry]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(kind, path, text) in entries {
        let (target, contents) = if kind == Regular { ("", text) } else { (text, "") };
        let mut entry = EntryBuilder::new_gnu();
        entry.entry_type(kind).path(path).link_name(target).mode(0o755).unwrap();
        bytes.extend(entry.size(contents.len() as u64).unwrap().finish_bytes());
        bytes.extend(contents.bytes());
        bytes.resize(bytes.len().next_multiple_of(512), 0);
    }
    bytes
}

fn pull_of(home: &Home, layers: &[Vec<u8>]) -> Command {
    for (index, layer) in layers.iter().enumerate() {
        fs::write(home.path(&format!("layer{index:03}")), layer).unwrap();
    }
    home.sh("rm -rf image; make-image image {} layer*; rm layer*");
    home.image("pull oci:image")
}

const LIST: &str = r"find . -mindepth 1 -printf '%P:%y%l\n' | LC_ALL=C sort | xargs";

#[test]
fn no_link_leads_to_the_host() {
    let home = Home::new();
    home.sh("mkdir outside; echo precious > outside/file");
    let outside = home.path("outside").display().to_string();
    let layer = archive(&[
        (Symlink, "absolute", &outside),
        (Regular, "absolute/file", "one"),
        (Symlink, "up", "../../../../../../../.."),
        (Regular, "up/top", "two"),
        (Regular, &format!("{outside}/other"), "three"),
        (Regular, "absolute/.wh.file", ""),
    ]);
    let id = succeeds(&mut pull_of(&home, &[layer]));
    assert_eq!(
        home.in_root(&id, &format!("cat .{outside}/file top .{outside}/other")),
        "onetwothree"
    );
    assert_eq!(home.sh("ls outside; cat outside/file"), "file\nprecious");
}

#[test]
fn a_whiteout_removes_only_what_is_below_its_layer() {
    let home = Home::new();
    let lower = [
        (Regular, "a/old", ""),
        (Regular, "b/old", ""),
        (Regular, "c", ""),
        (Regular, "d/old", ""),
    ];
    let upper = [
        (Regular, "a/new", ""),
        (Regular, "a/.wh..wh..opq", ""),
        (Regular, ".wh.b", ""),
        (Regular, "b/new", ""),
        (Regular, "c/.wh.nothing", ""),
        (Symlink, "d", "a"),
    ];
    let id = succeeds(&mut pull_of(&home, &[archive(&lower), archive(&upper), archive(&[])]));
    assert_eq!(home.in_root(&id, LIST), "a/new:f a:d b/new:f b:d c:d d:la");
}

#[test]
fn directories_and_links_of_any_size_survive() {
    let home = Home::new();
    // Between them, these end at each offset near the end of a block.
    home.sh(
        r#"mkdir tree; cd tree
        perl -e 'for $n (3990 .. 4095) { symlink "x" x $n, "link$n" or die }
            for $n (1 .. 255) { mkdir "d$n"; open F, ">", "d$n/" . substr("!-$_" . "y" x 255, 0, $n) or die for 1 .. 40 }'
        mkdir -p "$(printf 'deep/%.0s' $(seq 500))"
        tar -cf ../layer.tar .; cd ..; make-image image {} layer.tar"#,
    );
    home.in_root(&home.pull("oci:image"), "diff -r --no-dereference . ../tree >&2");
}

#[test]
fn sparse_files_and_removed_files_take_no_room() {
    let home = Home::new();
    home.sh(
        "truncate -s 1G hole; seq 3000000 > removed; touch .wh.removed
        for offset in $(seq 1 3 300); do echo $offset | dd of=gnu bs=8k seek=$offset conv=notrunc status=none; done
        cp --sparse=always gnu pax
        tar -S -cf 1.tar gnu removed; tar -S --posix -cf 2.tar pax .wh.removed; tar -S -cf 3.tar hole
        make-image small {} 1.tar 2.tar; make-image large {} 1.tar 2.tar 3.tar",
    );
    home.in_root(&home.pull("oci:small"), "cmp gnu ../gnu; cmp pax ../pax; test ! -e removed");
    let path = home.store().join(format!("roots/{}.erofs", home.pull("oci:large")));
    let kib: u64 = home.sh(&format!("du -k {} | cut -f 1", path.display())).parse().unwrap();
    assert!(kib < 8 << 10, "{kib} KiB");
}

#[test]
fn a_bad_layer_is_named_and_leaves_nothing() {
    let home = Home::new();
    let long_name = "n".repeat(256);
    let long_path = "n/".repeat(2100);
    let mut huge = EntryBuilder::new_gnu();
    huge.path("huge").mode(0o644).unwrap().size(1 << 40).unwrap();
    let mut long_header = EntryBuilder::new_ustar();
    long_header.path("a").mode(0o644).unwrap().add_pax("comment", vec![0; 2 << 20]);
    for (layer, words) in [
        (
            archive(&[(Regular, "../up", "")]),
            "layer 1 of 1: \"../up\": the path leads out of the image",
        ),
        (archive(&[(Link, "link", "/etc/passwd")]), "which is no file of this layer"),
        (archive(&[(Directory, "a", ""), (Link, "a/b", "a")]), "which is no file of this layer"),
        (archive(&[(Symlink, "a", "a"), (Regular, "a/b", "")]), "its symlinks form a loop"),
        (archive(&[(Regular, "a", ""), (Regular, "a/b", "")]), "\"a\" is not a directory"),
        (archive(&[(Symlink, ".", "/")]), "the root must be a directory"),
        (archive(&[(Symlink, "\x1b[2J", "")]), "\"\\x1b[2J\": the symlink's target is empty"),
        (archive(&[(Regular, &long_name, "")]), "a name may have up to 255 bytes"),
        (archive(&[(Regular, &long_path, "")]), "path exceeds limit"),
        (archive(&[(Regular, "a", "contents")])[..515].into(), "\"a\": it is cut short"),
        (huge.finish_bytes(), "larger than the limit of 256 GiB"),
        (long_header.finish_bytes(), "metadata exceeds limit"),
        (vec![b'x'; 1024], "it is no valid tar archive"),
        (b"\x1f\x8b\x08 and then no gzip".into(), "it is damaged"),
        (b"\xfd7zXZ\0".into(), "use gzip or zstd"),
    ] {
        fails(&mut pull_of(&home, &[layer]), words);
    }
    fails(&mut pull_of(&home, &vec![Vec::new(); 257]), "it has 257 layers, and the limit is 256");
    assert_eq!(home.file_counts(), [0, 0, 0]);
}
