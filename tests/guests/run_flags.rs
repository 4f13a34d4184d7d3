//! The flags that `ringlet run` has in common with Docker, and shares of less than a whole directory.

use std::os::unix::net::UnixListener;
use std::{env, fs, io, thread};

use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    files_sockets_and_hidden_names {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 10,
    }
    a_timeout_ends_the_command_and_keeps_its_work { kernels: [Ringlet], rings: [Packed], host: Any }
}

const SH: Script = Script::new(include_str!("run_flags.sh"));

fn files_sockets_and_hidden_names(guest: &Guest) {
    host(&SH.call("prepare_shares"));
    let listener = UnixListener::bind("agent.sock").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
    let flags = "-t -m 256m --hostname box --tmpfs /scratch:size=1m --tmpfs /bin2:exec -u 1000
        -v ./project:/src:z,hide=.env,hide=.git/ --share private/log -v ./private/link:/etc/app.conf:ro
        -v ./agent.sock:/run/agent.sock";
    let log = env::current_dir().unwrap().join("private/log");
    let script = SH.call(&format!("use_shares {}", log.display()));
    let mut run = Session::start(guest.shell(flags, &script));
    run.values_until("waiting").assert(&[
        ("is_terminal", "yes"),
        ("hostname", "box box"),
        ("tmpfs_kib", "1024"),
        ("runs_in_scratch", "no"),
        ("runs_in_bin2", "yes"),
        ("listed", "./app ./app/main ./to-env"),
        ("reads_hidden", "no"),
        ("creates_hidden", "no"),
        ("beside_log", "log"),
        ("conf", "first"),
        ("changes_conf", "no"),
        ("socket_echoes", "yes"),
    ]);
    fs::write("private/conf", "second\n").unwrap();
    run.say("\n");
    run.values_until("waiting").assert(&[("conf", "second")]);
    // As in Docker, a mount stays with the file, and not with its name.
    host("echo third > private/new; mv private/new private/conf");
    run.say("\n");
    run.values_until("done").assert(&[("conf", "second")]);
    run.finish();
    assert_eq!(host("cat private/log project/moved/.env"), "host\nguest\nsecret\n");
}

fn a_timeout_ends_the_command_and_keeps_its_work(guest: &Guest) {
    host("mkdir out");
    let script = "trap '' TERM; echo work > /out/file; sleep 1000";
    guest.shell("--timeout 5s --share out:/out:writeback", script).fails(124, &["its --timeout"]);
    assert_eq!(fs::read_to_string("out/file").unwrap(), "work\n");
    guest.shell("--timeout 1h", "exit 3").fails(3, &[]);
}
