//! Threads of a VM that panic. A log writer that panics on one thread simulates a bug there.

use std::fs::File;
use std::sync::Mutex;
use std::{io, thread};

use ringlet::{Command, Console, Disk, Error, Event, Vm, VmBuilder};
use ringlet_test_driver::daemon::eventually;

use crate::library::{resources, shell};
use crate::support::*;

crate::scenarios! {
    a_panic_on_any_thread_ends_its_vm_and_no_other {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 8,
    }
}

/// The thread that panics at its next line in the log.
static VICTIM: Mutex<Option<&str>> = Mutex::new(None);

fn log() -> io::Sink {
    let is_victim = VICTIM.lock().unwrap().take_if(|name| thread::current().name() == Some(name));
    assert!(is_victim.is_none(), "a planted bug");
    io::sink()
}

fn is_panic_of(victim: &str, error: &Error) -> bool {
    match error {
        Error::Failed(cause) => is_panic_of(victim, cause),
        Error::ThreadPanicked { thread, message, .. } => {
            thread == victim && message == "a planted bug"
        }
        _ => false,
    }
}

/// The vCPUs of a booted VM and of a restored VM both have seccomp filters by default.
fn assert_all_vcpus_are_confined() {
    let pid = std::process::id();
    let modes =
        host(&format!("grep -h Seccomp: $(grep -l 'Name:.vcpu0' /proc/{pid}/task/*/status)"));
    assert_eq!(modes, "Seccomp:\t2\n".repeat(2));
}

fn a_panic_on_any_thread_ends_its_vm_and_no_other(guest: &Guest) {
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(log).init();
    host("truncate -s 1M disk");
    // A scratch disk would start threads whenever the bystander writes its cache back.
    let bystander =
        guest.builder().disk_size(0).disk(Disk::new("disk").read_only(true)).start().unwrap();
    sh(&bystander, "true");
    bystander.snapshot("saved").unwrap();
    let before = resources();

    type Trigger = fn(&Vm) -> ringlet::Result<()>;
    let cases: [(&str, Trigger); 3] = [
        // A pause is logged, and so is output that the serial port can't write.
        ("ringlet-vm", Vm::pause),
        ("vcpu0", |vm| shell("echo '<2>a line' > /dev/kmsg; sleep 999").output(vm).map(drop)),
        // A failed read is logged too. Unless the VM ends, the guest waits forever for the reply.
        ("virtio-blk-io", |vm| {
            File::create("disk").unwrap();
            Command::new("dd").args(["if=/dev/vda", "iflag=direct"]).output(vm).map(drop)
        }),
    ];
    for (victim, trigger) in cases {
        let builder = VmBuilder::from_snapshot("saved").unwrap();
        let vm = builder.serial(Console::File("/dev/full".into())).start().unwrap();
        assert_all_vcpus_are_confined();
        let mut events = vm.events();
        *VICTIM.lock().unwrap() = Some(victim);
        for outcome in [trigger(&vm), vm.wait().map(drop), vm.snapshot("stale")] {
            assert!(outcome.as_ref().is_err_and(|error| is_panic_of(victim, error)), "{outcome:?}");
        }
        assert_eq!(events.blocking_recv(), Some(Event::Failed));
    }
    assert!(!std::fs::exists("stale/vm.snapshot").unwrap());
    eventually("all threads have ended", || {
        let now = resources();
        now.threads <= before.threads && now.fds <= before.fds && now.mappings <= before.mappings
    });
    assert_eq!(sh(&bystander, "echo fine"), "fine\n");
}
