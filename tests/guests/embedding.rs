//! What a container runtime needs of the `ringlet` crate.

use std::fs::{self, File};
use std::thread;

use ringlet::{Command, Container, Disk, Error, Event, Exit, Pmem, Root, Share, Stdio, VmBuilder};
use ringlet_test_driver::daemon::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::library::{resources, shell};
use crate::own_init::make_initramfs;
use crate::support::*;

crate::scenarios! {
    two_hundred_vms_leave_nothing_behind {
        kernels: [Ringlet], rings: [Packed], host: Any,
        quick: [], rest: Exotic, long: Long, seconds: 50,
    }
    fds_replace_paths_and_devices_are_hotplugged {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 10,
    }
    permanent_disks_share_a_pci_device {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    an_initramfs_may_be_an_fd { kernels: [Ringlet], rings: [Packed], host: Any }
    tasks_on_one_thread_run_vms_and_hear_their_events {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10,
    }
    containers_share_a_vm_and_nothing_else {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
}

const SH: Script = Script::new(include_str!("embedding.sh"));

fn two_hundred_vms_leave_nothing_behind(guest: &Guest) {
    host("mkdir -p root/bin shared; cp /bin/busybox root/bin/echo; truncate -s 1M disk");
    let cold = guest
        .builder()
        .kernel(in_memory(guest.kernel.to_str().unwrap()))
        .root(Root::Directory("root".into()))
        .share(Share::new("shared", "/shared"))
        .disk(Disk::new("disk"));
    cold.clone().start().unwrap().snapshot("saved").unwrap();
    let mappings = || fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let before = resources();
    let mut settled = 0;
    for round in 0..200 {
        // On an emulated host a boot takes seconds, so most rounds restore instead.
        let boots = round % 40 == 0 || guest.long;
        let builder = if boots { cold.clone() } else { VmBuilder::from_snapshot("saved").unwrap() };
        let vm = builder.start().unwrap();
        let output = Command::new("echo").arg(round.to_string()).output(&vm).unwrap();
        assert_eq!(text(&output.stdout), format!("{round}\n"));
        if round == 20 {
            settled = mappings();
        }
    }
    eventually("the last command's threads have ended", || resources().threads <= before.threads);
    assert_eq!(resources(), before);
    // The C library keeps some stacks and heaps for the next threads.
    assert!(mappings() <= settled, "{} against {settled}", mappings());
}

fn fds_replace_paths_and_devices_are_hotplugged(guest: &Guest) {
    host(&SH.call("make_images_and_shares"));
    let open = |path: &str| {
        File::options().read(true).write(!["a", "b"].contains(&path)).open(path).unwrap()
    };
    let [first, second, pmem] = ["first", "second", "pmem"].map(open);
    host("rm first second");
    let builder = guest.builder().hotplug(true).share(Share::from_fd(open("a"), "/a"));
    let vm = builder.disk(Disk::from_fd(first).id("first")).start().unwrap();
    let mut events = vm.events();
    assert_eq!(sh(&vm, "head -n 1 /dev/vda; touch /a/made"), "first\n");
    assert!(fs::exists("a/made").unwrap());

    let plugged = vm.add_device(Disk::from_fd(second)).unwrap();
    vm.add_device(Share::tagged_fd(open("b"), "b")).unwrap();
    vm.add_device(Pmem::from_fd(pmem)).unwrap();
    let values = Values::parse(&sh(&vm, &SH.call("use_plugged_devices")));
    values.assert(&[("disk_contents", "second")]);
    assert!(values["disk_path"].contains(&plugged.bdf), "{values:?}");
    assert!(fs::read("pmem").unwrap().starts_with(b"b\n"));

    let late = vm.add_device(Share::new("b", "/b")).err();
    assert!(matches!(&late, Some(Error::Config(message)) if message.contains("a tag")), "{late:?}");
    assert!(matches!(vm.remove_device("_vsock0"), Err(Error::Config(_))));
    assert!(matches!(vm.remove_device("missing"), Err(Error::NoDevice { .. })));
    vm.remove_device("first").unwrap();
    sh(&vm, "test ! -e /dev/vda");
    if IS_X86 {
        // With ACPI, a guest may eject a device by itself.
        let slot = u8::from_str_radix(&plugged.bdf[8..10], 16).unwrap();
        sh(&vm, &format!("echo 0 > /sys/bus/pci/slots/{slot}/power"));
    } else {
        vm.remove_device(&plugged.id).unwrap();
    }
    let heard: Vec<_> = (0..5).map(|_| events.blocking_recv().unwrap()).collect();
    let added = ["_disk0", "_fs1", "_pmem0"].map(|id| Event::DeviceAdded(id.into()));
    let removed = ["first", "_disk0"].map(|id| Event::DeviceRemoved(id.into()));
    assert_eq!(heard, [&added[..], &removed].concat());
    vm.shutdown().unwrap();

    // An fd names no directory of modules, so only a kernel with its drivers built in can use one.
    let mut builder = guest.builder();
    if guest.is_patched() {
        builder = builder.kernel_fd(File::open(&guest.kernel).unwrap());
    }
    let fixed = builder.start().unwrap();
    let refusal = fixed.add_device(Pmem::new("pmem")).err();
    assert!(
        matches!(&refusal, Some(Error::Config(message)) if message.contains("without hotplug")),
        "{refusal:?}"
    );
}

fn permanent_disks_share_a_pci_device(guest: &Guest) {
    let vm = guest.builder().hotplug(true).start().unwrap();
    let plugged = ["one", "two"].map(|name| {
        host(&format!("echo {name} > {name}; truncate -s 1M {name}"));
        vm.add_permanent_disk(Disk::new(name).read_only(true)).unwrap()
    });
    assert_eq!(plugged[1].bdf, plugged[0].bdf.replace(".0", ".1"));
    assert!(matches!(vm.remove_device(&plugged[0].id), Err(Error::Config(_))));
    sh(&vm, "until test -e /dev/vda -a -e /dev/vdb; do sleep 0.1; done");
    vm.snapshot("saved").unwrap();
    let restored = ringlet::VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    assert_eq!(sh(&restored, "head -q -n 1 /dev/vda /dev/vdb | sort"), "one\ntwo\n");
}

fn an_initramfs_may_be_an_fd(guest: &Guest) {
    make_initramfs(guest, "echo greeting > /dev/vda; sync");
    let builder = guest.builder().own_init_fd(File::open("initramfs").unwrap());
    host("rm initramfs; truncate -s 1M disk");
    let vm = builder
        .command_line(format!("{SERIAL_CONSOLE} quiet"))
        .disk(Disk::new("disk"))
        .start()
        .unwrap();
    assert_eq!(vm.wait().unwrap(), Exit::PowerOff);
    assert!(fs::read("disk").unwrap().starts_with(b"greeting\n"), "{}", vm.kernel_log());
}

fn tasks_on_one_thread_run_vms_and_hear_their_events(guest: &Guest) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let (one, two) =
            tokio::try_join!(guest.builder().start_async(), guest.builder().start_async()).unwrap();
        let mut events = one.events();
        let mut cat = two
            .spawn(Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()))
            .await
            .unwrap();
        let mut input = cat.stdin.take().unwrap();
        let mut output = cat.stdout.take().unwrap();
        let data = noise(1 << 20);
        let mut echo = Vec::new();
        let write = async {
            input.write_all(&data).await.unwrap();
            drop(input);
        };
        // Each of these two commands waits for the other.
        let [left, right] = [
            "touch /tmp/a; until [ -e /tmp/b ]; do sleep 0.1; done; exit 3",
            "touch /tmp/b; until [ -e /tmp/a ]; do sleep 0.1; done; echo b",
        ]
        .map(shell);
        let (_, read, left, right) = tokio::join!(
            write,
            output.read_to_end(&mut echo),
            one.output(&left),
            one.output(&right)
        );
        assert!(read.is_ok() && echo == data && cat.wait().await.unwrap().success());
        assert_eq!((left.unwrap().status.code(), text(&right.unwrap().stdout)), (Some(3), "b\n"));

        one.call(|vm| vm.pause().and_then(|()| vm.resume())).await.unwrap();
        drop(one.spawn(&shell("echo c > /proc/sysrq-trigger")).await);
        for event in
            [Some(Event::Paused), Some(Event::Resumed), Some(Event::Ended(Exit::Panic)), None]
        {
            assert_eq!(events.recv().await, event);
        }
        assert_eq!(one.wait().await.unwrap(), Exit::Panic);
        let (ended, waited) = tokio::join!(two.clone().shutdown(), two.wait());
        assert!(ended.is_ok() && waited.is_ok());
    });
}

fn containers_share_a_vm_and_nothing_else(guest: &Guest) {
    let vm = guest.builder().start().unwrap();
    sh(&vm, "for dir in a b; do mkdir -p /tmp/$dir/bin; cp /bin/busybox /tmp/$dir/bin/sh; done");
    let start = |name: &str| {
        let container = Container::new(name, format!("/tmp/{name}")).hostname(name);
        let container = container.mount("proc", "proc", "/proc", ["nosuid"]).limit("pids.max", "9");
        shell("read -r line").in_new_container(container).stdin(Stdio::piped()).spawn(&vm)
    };
    let mut inits = ["a", "b"].map(|name| start(name).unwrap());
    assert!(matches!(start("a"), Err(Error::Guest(message)) if message.contains("runs already")));
    let run = |name: &str, script: &str| {
        shell(script)
            .in_container(name)
            .output(&vm)
            .map(|output| String::from_utf8(output.stdout).unwrap())
    };
    thread::scope(|scope| {
        for name in ["a", "b"] {
            scope.spawn(move || {
                Values::parse(&run(name, &SH.call("describe_container")).unwrap()).assert(&[
                    ("pid", "2"),
                    ("processes", "/proc/1 /proc/2"),
                    ("files", "/bin /proc"),
                    ("hostname", name),
                ]);
            });
        }
    });
    assert_eq!(
        vm.processes()
            .unwrap()
            .iter()
            .filter(|process| process.command == "sh -c read -r line")
            .count(),
        2
    );
    inits[0].wait().unwrap();
    assert!(
        matches!(run("a", "true"), Err(Error::Guest(message)) if message.contains("no container"))
    );
    assert_eq!(run("b", "echo still").unwrap(), "still\n");
}
