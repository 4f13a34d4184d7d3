//! inotify in a guest, for changes that either side makes. A local directory is the reference.

use std::fs;

use ringlet::{Cache, Share, VmBuilder};

use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    a_watcher_hears_what_it_would_in_a_local_directory {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, seconds: 10,
    }
    watches_outlive_a_snapshot_and_end_with_the_mount {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, seconds: 10,
    }
}

const SH: Script = Script::new(include_str!("watching.sh"));

fn a_watcher_hears_what_it_would_in_a_local_directory(guest: &Guest) {
    host(&SH.call("make_tree local; make_tree by-host; make_tree by-guest"));
    let reference = host(&SH.call("cd local; watch_while change_everything"));
    assert!(reference.lines().count() > 20, "{reference}");

    let script =
        "cd /by-guest; watch_while change_everything; echo next; cd /by-host; watch_while :";
    let flags = "--share by-guest:/by-guest --share by-host:/by-host:hide=.env";
    let mut run = Session::start(guest.shell(flags, &SH.call(script)));
    assert_eq!(run.expect("next\n"), reference, "the guest's own changes");
    run.expect("watching\n");
    host(&SH.call("cd by-host; echo secret > .env; change_everything"));
    let output = run.0.wait_with_output().unwrap();
    assert_eq!(format!("watching\n{}", text(&output.stdout)), reference, "the host's changes");
}

fn watches_outlive_a_snapshot_and_end_with_the_mount(guest: &Guest) {
    host(&SH.call("make_tree share"));
    let share = Share::new("share", "/s").cache(Cache::Always).queues(2);
    let vm = guest.builder().cpus(2).share(share).start().unwrap();
    let watch = "cd /s; watch_while : > /events 2>&1 < /dev/null & await -s /events; cat file";
    assert_eq!(sh(&vm, &SH.call(watch)), "old\n");
    vm.snapshot("saved").unwrap();
    drop(vm);

    let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    fs::write("share/file", "longer\n").unwrap();
    fs::create_dir("share/end").unwrap();
    let wait = "until grep -q end /events; do sleep 0.1; done; cat /s/file /events
        until umount /s 2> /dev/null; do sleep 0.1; done";
    let events = sh(&clone, wait);
    assert!(events.starts_with("longer\n") && events.contains("overflow"), "{events}");
    assert!(events.contains(". close_write file\n"), "{events}");
}
