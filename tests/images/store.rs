//! Images in files, and the store's commands.

use super::*;

#[test]
fn each_format_gives_the_same_image() {
    let home = Home::new();
    home.make_image("app");
    home.sh("skopeo copy -q oci:app oci:gzip:v1; skopeo copy -q oci:app oci-archive:oci.tar
        skopeo copy -q --dest-compress-format zstd oci:app oci:zstd
        skopeo copy -q oci:app docker-archive:docker.tar:example.com/app:v1
        gzip -k docker.tar; cp -r app with:colon
        printf '\\357\\273\\277%s\\r\\n' \"$(cat app/index.json)\" > with:colon/index.json");
    for reference in [
        "oci:app",
        "oci:gzip:v1",
        "oci:zstd",
        "oci:with:colon:latest",
        "oci-archive:oci.tar",
        "docker-archive:docker.tar",
        "docker-archive:docker.tar.gz:example.com/app:v1",
    ] {
        assert_eq!(home.in_root(&home.pull(reference), "cat name; wc -l < base"), "app\n200000");
        succeeds(&mut home.image("prune --all"));
        assert_eq!(home.file_counts(), [0, 0, 0]);
    }
}

#[test]
fn a_wrong_file_gets_a_remedy() {
    let home = Home::new();
    home.make_image("one");
    home.make_image("two");
    home.sh(
        "skopeo copy -q oci:one oci:both:1; skopeo copy -q oci:two oci:both:2
        skopeo copy -q oci:one oci-archive:oci.tar; skopeo copy -q oci:one docker-archive:docker.tar
        head -c 100000 docker.tar > short.tar; ARCH=s390x make-image foreign {} name.tar
        cp -r two changed; sed -i s/two/tow/ changed/blobs/sha256/$(sha256sum < name.tar | cut -c -64)
        mkdir huge; truncate -s 1G huge/index.json",
    );
    for (reference, words) in [
        ("oci:missing", "No such file"),
        ("oci:both", r#"add a colon and one of ["1", "2"]"#),
        ("oci:both:3", r#""3" doesn't single out one of its images"#),
        ("oci:oci.tar", "write oci-archive:FILE"),
        ("oci-archive:one", "write oci:DIR"),
        ("oci-archive:docker.tar", "write docker-archive:FILE"),
        ("docker-archive:oci.tar", "write oci-archive:FILE"),
        ("docker-archive:base.tar", "and not `docker export`"),
        ("docker-archive:short.tar", "it is cut short"),
        ("oci:foreign", &format!("it is for linux/s390x, and this host needs linux/{NATIVE}")),
        ("oci:changed", "layer 2 of 2: it is damaged: its digest is"),
        ("oci:huge", "larger than the limit of 8 MiB"),
    ] {
        fails(&mut home.image(&format!("pull {reference}")), words);
    }
    assert_eq!(home.file_counts(), [0, 0, 0]);
    assert_eq!(home.in_root(&home.pull("oci:both:2"), "cat name"), "two");
}

#[test]
fn names_move_and_images_go_with_their_last_name() {
    let home = Home::new();
    let name = |name| format!("oci:{}", home.path(name).display());
    home.make_image("one");
    home.make_image("two");
    home.sh("cp -r one copy");
    let one = home.pull("oci:one");
    assert_eq!(home.pull("oci:copy"), one);
    succeeds(&mut home.image("rm oci:one"));
    assert_eq!(home.names(), [[name("copy")]]);

    home.sh("rm -r copy; cp -r two copy");
    let two = home.pull("oci:copy");
    assert_eq!(home.names(), [vec![], vec![name("copy")]]);
    let table = succeeds(&mut home.image("ls"));
    assert!(
        table.lines().any(|line| line.starts_with(&one[..12]) && line.ends_with("<none>")),
        "{table}"
    );
    assert!(succeeds(&mut home.image("prune")).starts_with("freed 1."));
    assert_eq!(home.names(), [[name("copy")]]);

    fails(
        &mut home.image(&format!("rm alpine {}", &two[..6])),
        "there is no image docker.io/library/alpine",
    );
    assert_eq!(home.file_counts(), [0, 0, 0]);
}

#[test]
fn a_full_disk_keeps_the_store_usable() {
    let home = Home::new();
    home.make_image("one");
    home.make_image("two");
    let script = r#"mkdir small; mount -t tmpfs -o size=2M none small; export RINGLET_DATA_DIR=small
        "$0" image pull oci:one > /dev/null
        ! "$0" image pull oci:two 2>&1
        ! cat /dev/zero > small/rest 2> /dev/null
        "$0" image rm oci:one
        rm small/rest
        "$0" image pull oci:two > /dev/null"#;
    let mut unshare = home.command("unshare");
    unshare.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-ec",
        script,
        env!("CARGO_BIN_EXE_ringlet"),
    ]);
    let output = succeeds(&mut unshare);
    assert!(
        output.contains("no room for the image in small/images; run `ringlet image prune"),
        "{output}"
    );
}

#[test]
fn a_store_of_version_1_keeps_opening() {
    let home = Home::new();
    fs::create_dir_all(home.store()).unwrap();
    home.sh(&format!(
        "tar -xf {TESTS}/fixtures/image-store-1.tar.xz -C {}",
        home.store().display()
    ));
    let store = ringlet::image::Store::new(home.store());
    let image = store.find(&"localhost:5000/fixture:1".parse().unwrap()).unwrap().unwrap();
    assert_eq!(image.defaults().command, ["cat", "greeting"]);
    assert_eq!(home.in_root(image.id(), "cat greeting"), "hello");
    succeeds(&mut home.image("prune"));
    assert_eq!(home.file_counts(), [1, 2, 0]);

    fs::write(home.store().join("index.json"), r#"{"version": 2}"#).unwrap();
    for line in ["ls", "prune --all", "pull oci:."] {
        fails(&mut home.image(line), "the store has version 2, and this release knows 1; upgrade");
    }
    assert_eq!(home.file_counts(), [1, 2, 0]);
}
