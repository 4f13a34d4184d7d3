//! `ringlet run --image`, beside podman.

use std::process::Command;

use ringlet::image::Store;

use crate::support::*;

crate::scenarios! {
    every_file_is_as_podman_shows_it {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Emulated, seconds: 30,
    }
    the_defaults_of_an_image_apply_and_flags_override_them {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 20,
    }
}

const SH: Script = Script::new(include_str!("images.sh"));
const MAKE_IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/make-image");

fn run(guest: &Guest, flags: &str, command: &[&str]) -> Command {
    let mut run = guest.boot(&format!("run --log-level warn {flags}"));
    run.args(command).env("RINGLET_DATA_DIR", "data");
    run
}

fn every_file_is_as_podman_shows_it(guest: &Guest) {
    host(&SH.call(&format!("make_layers; {MAKE_IMAGE} layout {{}} 1.tar 2.tar 3.tar")));
    let reference = host(&SH.call("describe_with_podman"));
    assert!(
        reference.contains("security.capability") && reference.lines().count() > 200,
        "{reference}"
    );
    let flags = "--image docker-archive:saved.tar --share /usr:/host:ro";
    let described =
        run(guest, flags, &["busybox", "sh", "-ec", &SH.call("describe /data /host")]).ok();
    for (ours, theirs) in described.lines().zip(reference.lines()) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(described.len(), reference.len());
}

fn the_defaults_of_an_image_apply_and_flags_override_them(guest: &Guest) {
    let config = r#"{"Entrypoint": ["show", "entry"], "Cmd": ["default"], "User": "app",
        "WorkingDir": "/not/there", "Env": ["PATH=/opt:/bin", "A=image", "B=image", "C=image"]}"#;
    std::fs::write("show", format!("#!/bin/sh\n{}", SH.call(r#"show "$@""#))).unwrap();
    host(&SH.call(&format!("make_application; {MAKE_IMAGE} app '{config}' app.tar")));
    run(guest, "--image oci:app", &[]).values().assert(&[
        ("arguments", "entry default"),
        ("id", "uid=1000(app) gid=100(users) groups=44(video),100(users)"),
        ("directory", "/not/there"),
        ("variables", "image image image /home/app ringlet"),
        ("is_mapped", "yes"),
    ]);

    std::fs::write("variables", "\u{feff}B=file\r\nC=file\r\n").unwrap();
    let flags =
        "--rm -i --image oci:app -u 7:video -w /new --hostname box -e C=flag --env-file variables";
    run(guest, flags, &["given", "--user"]).values().assert(&[
        ("arguments", "entry given --user"),
        ("id", "uid=7 gid=44(video) groups=44(video)"),
        ("directory", "/new"),
        ("variables", "image file flag / box"),
    ]);
    assert_eq!(run(guest, "--image oci:app --entrypoint whoami -u root", &[]).ok(), "root\n");
    run(guest, "--image oci:app -u nobody", &[]).fails(125, &["there is no user \"nobody\""]);

    // The library has the same store, and a VM outlives its image.
    let store = Store::new("data/images");
    let [image] = &store.list().unwrap()[..] else { panic!("the store should have one image") };
    let vm = guest.builder().image(image).start().unwrap();
    store.prune(true).unwrap();
    let mut command = ringlet::Command::from_image(image.defaults(), ["library"]).unwrap();
    let output = command.env("HOME", "/set").output(&vm).unwrap();
    Values::parse(text(&output.stdout))
        .assert(&[("arguments", "entry library"), ("variables", "image image image /set")]);
}
