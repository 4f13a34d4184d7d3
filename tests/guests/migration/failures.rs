//! Migrations that fail, and guests that write too fast.

use std::fs::File;
use std::process::Output;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::proxy::*;
use super::{HOST_SHARE, Receiver, SH, finish_sender, migrate};
use crate::api::ctl;
use crate::own_init::*;
use crate::snapshots::format::{LACKING_FEATURES, claim_all_features, field};
use crate::support::*;

crate::scenarios! {
    a_cut_link_or_a_killed_receiver_leaves_the_guest_with_its_sender {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, long: Long, seconds: 30,
    }
    a_killed_sender_leaves_a_guest_only_after_its_commit {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, quick: [], rest: Exotic, seconds: 50,
    }
    what_cannot_work_is_refused_before_any_memory_is_sent {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, seconds: 20,
    }
    a_guest_that_outruns_the_link_is_slowed_or_given_up {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, quick: [], rest: Exotic, seconds: 50,
    }
}

/// A guest that has a disk, and a lock on a shared file.
fn boot(guest: &Guest) -> Session {
    host("mkdir -p files; touch files/locked; truncate -s 1M disk");
    let flags = format!(
        "--api-socket api --memory size=128M --disk path=disk --fs tag=files,path=files {HOST_SHARE}"
    );
    let mut vm = Session::start(vm(guest, &flags, "", &SH.call("lock_and_obey")));
    vm.expect("ready\n");
    vm
}

#[track_caller]
fn check_running(guest: &Guest, vm: &mut Session) {
    let line =
        "head -c 4096 /dev/urandom > /mnt/data; quiet_dd if=/mnt/data of=/dev/vda conv=fsync";
    assert_eq!(vm.run(line), "");
    host("cmp -n 4096 disk files/data");
    assert!(File::open("files/locked").unwrap().try_lock().is_err());
    guest.boot("vm --disk path=disk").fails(1, &["it is in use"]);
}

pub fn send(guest: &Guest, options: &str) -> Output {
    guest.ringlet(&format!("ctl --api-socket api send-migration {options}")).feed(b"")
}

#[track_caller]
pub fn assert_fails(output: Output, words: &str) {
    assert!(!output.status.success() && text(&output.stderr).contains(words), "{output:?}");
}

/// Cuts the link in place of the first message of this `kind`, after killing the `victim`.
fn send_until(guest: &Guest, kind: u32, victim: Option<&Session>) -> Output {
    let victim = victim.map(|vm| Pid::from_child(&vm.0));
    let filter = |message: &mut Message| {
        if let Some(victim) = victim.filter(|_| message.kind == kind) {
            kill_process(victim, Signal::KILL).unwrap();
        }
        message.kind != kind
    };
    with_proxy(filter, || send(guest, "unix:proxy,allow_lock_gap=on"))
}

fn a_cut_link_or_a_killed_receiver_leaves_the_guest_with_its_sender(guest: &Guest) {
    const UNCONFIRMED: &str = "the VM stays paused here";
    let mut vm = boot(guest);
    for kind in [OFFER, ACCEPT, MEMORY, SYNC, STATE, READY, COMMIT] {
        for kills in [false, true] {
            if !guest.long
                && ![(MEMORY, true), (READY, true), (READY, false), (COMMIT, false)]
                    .contains(&(kind, kills))
            {
                continue;
            }
            println!("message {kind}, kills: {kills}");
            let mut receiver = Receiver::start(guest, "", "unix:link");
            let output = send_until(guest, kind, kills.then_some(&receiver.vm));
            assert_fails(
                output,
                if kind == COMMIT { UNCONFIRMED } else { "has closed the connection" },
            );
            if kills {
                receiver.vm.0.wait().unwrap();
                receiver.request.wait().unwrap();
            } else {
                assert_eq!(receiver.give_up(guest, "has closed the connection"), "");
            }
            if kind == COMMIT {
                assert_eq!(ctl(guest, "info")["state"], "Paused");
                ctl(guest, "resume");
            }
            check_running(guest, &mut vm);
        }
    }

    // Without the last message the sender can't know, but the locks keep it from running too.
    let receiver = Receiver::start(guest, "", "unix:link");
    assert_fails(send_until(guest, DONE, None), UNCONFIRMED);
    for (verb, words) in
        [("resume", "in use"), ("reboot", "is migrating"), ("snapshot saved", "is migrating")]
    {
        guest.ringlet(&format!("ctl --api-socket api {verb}")).fails(1, &[words]);
    }
    ctl(guest, "shutdown-vmm");
    vm.finish();
    let mut vm = receiver.arrive();
    check_running(guest, &mut vm);

    ctl(guest, "pause");
    let mut vm = migrate(guest, vm, "", "local=on");
    assert_eq!(ctl(guest, "info")["state"], "Paused");
    ctl(guest, "resume");
    check_running(guest, &mut vm);
}

fn a_killed_sender_leaves_a_guest_only_after_its_commit(guest: &Guest) {
    for kind in [OFFER, MEMORY, STATE, READY, COMMIT, DONE] {
        let mut vm = boot(guest);
        let receiver = Receiver::start(guest, "", "unix:link");
        assert!(!send_until(guest, kind, Some(&vm)).status.success());
        vm.0.wait().unwrap();
        if kind == DONE {
            check_running(guest, &mut receiver.arrive());
        } else {
            receiver.give_up(guest, "has closed the connection");
        }
    }
}

fn what_cannot_work_is_refused_before_any_memory_is_sent(guest: &Guest) {
    let mut vm = boot(guest);
    let check = |flags, change: fn(&mut ciborium::Value), words| {
        let receiver = Receiver::start(guest, flags, "unix:link");
        let filter = |message: &mut Message| {
            assert_ne!(message.kind, MEMORY);
            if message.kind == OFFER {
                message.edit(change);
            }
            true
        };
        assert_fails(with_proxy(filter, || send(guest, "unix:proxy,allow_lock_gap=on")), words);
        receiver.give_up(guest, words);
    };
    check(
        "",
        |offer| claim_all_features(field(offer, "processor"), "id_registers"),
        LACKING_FEATURES,
    );
    check("--disk path=missing", |_| {}, "missing as a disk: No such file");
    check("--memory size=256M", |_| {}, "128 MiB of memory");

    for (options, words) in [
        ("unix:nobody", "nothing listens there"),
        ("tcp:localhost:9000", "TCP needs tls_dir"),
        ("tcp:localhost:9000,tls_dir=files", "ca-cert.pem"),
        ("tcp:localhost:9000,tls=off,local=on", "needs a unix: address"),
        ("unix:link,memory_mode=postcopy", "no post-copy"),
    ] {
        assert_fails(send(guest, options), words);
    }

    // A stranger's certificate, or none, leaves the receiver waiting.
    host(&SH.call("make_certificates ours; make_certificates theirs"));
    host(
        r"sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' ours/*.pem; cp -r theirs mixed; cp ours/ca-cert.pem mixed",
    );
    let receiver = Receiver::start(guest, "", "receiver_url=tcp:127.0.0.1:9000,tls_dir=ours");
    for (options, words) in [
        ("localhost:9000,tls_dir=theirs", "certificates from one CA"),
        ("localhost:9000,tls_dir=mixed", "UnknownCA"),
        ("127.0.0.1:9000,tls_dir=ours", "not valid for name"),
        ("localhost:9000,tls=off", "can't migrate"),
    ] {
        assert_fails(send(guest, &format!("tcp:{options},allow_lock_gap=on")), words);
    }
    check_running(guest, &mut vm);
    ctl(guest, "send-migration tcp:localhost:9000,tls_dir=ours,allow_lock_gap=on");
    finish_sender(vm);
    check_running(guest, &mut receiver.arrive());
}

fn a_guest_that_outruns_the_link_is_slowed_or_given_up(guest: &Guest) {
    const BYTES_PER_SECOND: f64 = (1 << 20) as f64;
    let mut vm = boot(guest);
    vm.run("dirty_memory");
    let most_throttle = AtomicU64::new(0);
    // From the second round on the link is slow, and `at_round_end` is called after each. Whether a
    // throttled guest still outruns it depends on the host, so the link speeds up at this throttle.
    let recovers_at = AtomicU64::new(100);
    let send_slowly = |options: &str, at_round_end: &(dyn Fn() + Sync)| {
        let is_slow = AtomicBool::new(false);
        let filter = |message: &mut Message| {
            if message.kind == SYNC && is_slow.swap(true, Relaxed) {
                at_round_end();
            }
            let has_recovered = most_throttle.load(Relaxed) >= recovers_at.load(Relaxed);
            if message.kind == MEMORY && is_slow.load(Relaxed) && !has_recovered {
                thread::sleep(Duration::from_secs_f64(
                    message.body.len() as f64 / BYTES_PER_SECOND,
                ));
            }
            true
        };
        with_proxy(filter, || send(guest, &format!("unix:proxy,allow_lock_gap=on,{options}")))
    };

    let receiver = Receiver::start(guest, "", "unix:link");
    assert_fails(
        send_slowly("downtime_ms=1,timeout_s=3", &|| {}),
        "after 3s, the rest would still take",
    );
    receiver.give_up(guest, "has closed the connection");
    check_running(guest, &mut vm);

    let receiver = Receiver::start(guest, "", "unix:link");
    let cancel = || {
        guest.ringlet("ctl --api-socket api add-disk path=files/data").fails(1, &["is migrating"]);
        ctl(guest, "cancel-migration");
    };
    assert_fails(send_slowly("downtime_ms=1", &cancel), "it was cancelled");
    receiver.give_up(guest, "has closed the connection");

    let watch = || {
        if most_throttle.load(Relaxed) >= recovers_at.load(Relaxed) {
            return;
        }
        let progress = ctl(guest, "migration-progress");
        println!("{progress}");
        most_throttle.fetch_max(progress["throttle_percent"].as_u64().unwrap(), Relaxed);
    };
    for (options, throttle) in
        [("downtime_ms=1,timeout_s=3,timeout_strategy=ignore", 100), ("downtime_ms=300", 75)]
    {
        most_throttle.store(0, Relaxed);
        recovers_at.store(throttle, Relaxed);
        let receiver = Receiver::start(guest, "", "unix:link");
        let output = send_slowly(options, &watch);
        assert!(output.status.success(), "{output:?}");
        finish_sender(vm);
        vm = receiver.arrive();
        check_running(guest, &mut vm);
    }
    assert!(most_throttle.into_inner() >= 75);
}
