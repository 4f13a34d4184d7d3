//! What the sandbox denies. Every other scenario shows what it allows.

mod intruder;

use std::net::TcpListener;
use std::{fs, io};

use intruder::Intruder;
use libc::{
    AF_INET, AT_FDCWD, EACCES, ENOSYS, O_RDONLY, SOCK_STREAM, SYS_execve, SYS_openat, SYS_socket,
};
use ringlet::Share;

use crate::api::ctl;
use crate::api::lifecycle::{start_empty, vm_config};
use crate::daemons::{RINGLET_FLAGS, all_four, prepare_files};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    no_thread_gets_a_forbidden_call_or_path {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, seconds: 12,
    }
    requests_and_programs_keep_to_their_paths {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, seconds: 10,
    }
}

/// Has each thread of a process try to open a socket, to run a program and to read `secret`.
/// Returns each thread's name, with the errno of each call.
pub fn attempts(process: u32) -> Vec<(String, [i32; 3])> {
    let secret = std::path::absolute("secret").unwrap();
    let mut attempts = Vec::new();
    for task in fs::read_dir(format!("/proc/{process}/task")).unwrap() {
        let task = task.unwrap();
        let name = fs::read_to_string(task.path().join("comm")).unwrap().trim().to_owned();
        // io_uring's and KVM's threads never run in user space.
        if name.starts_with("iou-") || name.starts_with("kvm-") {
            continue;
        }
        let thread = Intruder::stop(task.file_name().to_str().unwrap().parse().unwrap());
        let secret = thread.place(&secret);
        let calls = [
            (SYS_socket, [AF_INET.into(), SOCK_STREAM.into(), 0]),
            (SYS_execve, [secret, 0, 0]),
            (SYS_openat, [AT_FDCWD.into(), secret, O_RDONLY.into()]),
        ];
        let errors = calls.map(|(number, arguments)| -thread.call(number, arguments).min(0) as i32);
        attempts.push((name, errors));
    }
    attempts
}

#[track_caller]
fn assert_confined(process: u32, expected_threads: &[&str]) {
    let attempts = attempts(process);
    for (name, errors) in &attempts {
        // The threads of an API need sockets for migrations. None of them serves the guest.
        let has_api = expected_threads.contains(&"api-wait");
        let is_of_api =
            has_api && ["ringlet", "signals", "api-wait", "api-request"].contains(&name.trim());
        // A daemon in its own root doesn't even see the file.
        assert!(
            matches!(errors, [_, ENOSYS, ENOSYS | EACCES | libc::ENOENT])
                && errors[0] == if is_of_api { 0 } else { ENOSYS },
            "{name}: {errors:?}"
        );
    }
    for name in expected_threads {
        assert!(
            attempts.iter().any(|(thread, _)| thread.starts_with(name)),
            "no {name} in {attempts:?}"
        );
    }
}

fn no_thread_gets_a_forbidden_call_or_path(guest: &Guest) {
    host("echo secret > secret; truncate -s 2M image pmem");
    prepare_files();
    let [blk, net, fs, _host, vsock] = all_four();
    let flags = format!(
        "{RINGLET_FLAGS} --disk path=image --pmem file=pmem --balloon size=0 --fs tag=own,path=shared"
    );
    let mut vm = Session::start(vm(guest, &flags, "", OBEY));
    vm.expect("ready\n");
    vm.run("ip link set eth0 up; for tag in stuff own; do mount -t virtiofs $tag /mnt; done");
    assert_confined(
        vm.0.id(),
        &["ringlet", "vcpu1", "virtio-blk", "virtio-fs", "virtio-balloon", "vhost-user"],
    );
    for (daemon, thread) in
        [(&blk, "virtio-blk"), (&net, "virtio-net"), (&fs, "virtio-fs"), (&vsock, "virtio-vsock")]
    {
        assert_confined(daemon.child.id(), &[thread]);
    }
    vm.run("cmp /mnt/data /mnt/data; dd if=/dev/vda of=/dev/vdb count=1 2> /dev/null");
    vm.say("poweroff -f\n");
    vm.finish();

    for flag in ["", "--no-sandbox"] {
        let mut run = guest.shell(flag, "echo; cat").spawn().unwrap();
        read_until(run.stdout.as_mut().unwrap(), "\n");
        match flag {
            "" => assert_confined(run.id(), &["ringlet-command", "virtio-vsock"]),
            // Without the sandbox only execve fails, since the file is not executable.
            _ => assert!(attempts(run.id()).iter().all(|(_, errors)| *errors == [0, EACCES, 0])),
        }
        assert!(run.wait().unwrap().success());
    }
}

fn requests_and_programs_keep_to_their_paths(guest: &Guest) {
    host("echo secret > secret; mkdir allowed shared; truncate -s 1M allowed/disk");
    fs::write("config", vm_config(guest).to_string()).unwrap();
    let kernel = format!("path={},access=r", guest.kernel.display());
    for rules in
        ["", &format!("--landlock-rules path=allowed,access=rw path=initramfs,access=r {kernel}")]
    {
        let mut vm = start_empty(guest, rules);
        for verb in ["create config", "boot", "add-disk path=allowed/disk"] {
            ctl(guest, verb);
        }
        vm.expect("ready\n");
        vm.run("await -e /dev/vda");
        if rules.is_empty() {
            let attempts = attempts(vm.0.id());
            let mut guest_facing = attempts.iter().filter(|(name, _)| name.starts_with('v'));
            assert!(guest_facing.all(|(_, errors)| *errors == [ENOSYS; 3]), "{attempts:?}");
        } else {
            guest
                .ringlet("ctl --api-socket api add-disk path=secret")
                .fails(1, &["Permission denied"]);
            ctl(guest, "snapshot file://allowed/saved");
            assert_confined(vm.0.id(), &["api-wait"]);
        }
        ctl(guest, "shutdown-vmm");
        vm.finish();
    }

    let prepared = guest.builder().share(Share::new("shared", "/shared")).prepare().unwrap();
    prepared.confine_process(&["config".as_ref()], &[]).unwrap();
    sh(&prepared.start().unwrap(), "echo made > /shared/file");
    assert!(fs::read("shared/file").is_ok() && fs::read("config").is_ok());
    assert_eq!(fs::read("secret").unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(fs::write("config", "").unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(TcpListener::bind("127.0.0.1:0").unwrap_err().raw_os_error(), Some(ENOSYS));
    assert!(std::process::Command::new("true").status().is_err());
}
