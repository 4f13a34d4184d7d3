//! Migration through the library, of a VM that takes commands.

use std::thread;

use ringlet::{
    Balloon, Exit, Migration, MigrationListener, MigrationProgress, MigrationTls, Vm, VmBuilder,
};
use ringlet_test_driver::daemon::eventually;

use crate::support::*;

crate::scenarios! {
    a_vm_moves_with_its_scratch_disk_and_without_its_free_memory {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 20, arm: LargePages,
    }
}

const MIB: u64 = 1 << 20;

fn migrate(vm: Vm, listener: &MigrationListener, migration: Migration) -> (Vm, MigrationProgress) {
    thread::scope(|scope| {
        let arrived = scope.spawn(|| VmBuilder::from_migration(listener)?.start());
        let progress = vm.migrate(&migration).unwrap();
        assert_eq!(vm.wait().unwrap(), Exit::Migrated);
        (arrived.join().unwrap().unwrap(), progress)
    })
}

fn a_vm_moves_with_its_scratch_disk_and_without_its_free_memory(guest: &Guest) {
    const CHECK: &str = "echo 3 > /proc/sys/vm/drop_caches; cd /root; sha1sum --quiet -c sums";
    let balloon = Balloon::new().free_page_reporting(true);
    let vm =
        guest.builder().memory(512 * MIB).shared_memory(true).balloon(balloon).start().unwrap();
    sh(&vm, "cd /root; head -c 1M /dev/urandom > file; sha1sum file > sums; sync");
    sh(
        &vm,
        "head -c 1M /dev/urandom > /dev/shm/part; for i in $(seq 200); do echo /dev/shm/part; done | xargs cat > /dev/shm/all",
    );
    sh(&vm, "rm /dev/shm/all");
    eventually("the guest has reported its free pages", || {
        crate::balloon::memory_of(std::process::id(), "Rss:") < 150 * MIB
    });

    let listener = MigrationListener::bind("tcp:127.0.0.1:0", Some(MigrationTls::Off)).unwrap();
    let migration = Migration::to(format!("tcp:{}", listener.tcp_address().unwrap()));
    let (vm, progress) = migrate(vm, &listener, migration.tls(MigrationTls::Off));
    assert!((10 * MIB..150 * MIB).contains(&progress.sent_bytes), "{progress:?}");
    sh(&vm, CHECK);

    let listener = MigrationListener::bind("unix:link", None).unwrap();
    let (vm, progress) = migrate(vm, &listener, Migration::to("unix:link").local(true));
    assert_eq!(progress.sent_bytes, 0);
    sh(&vm, CHECK);

    // A receiver that changes its mind, at the last moment, leaves the guest where it is.
    thread::scope(|scope| {
        scope.spawn(|| drop(VmBuilder::from_migration(&listener).unwrap().prepare().unwrap()));
        let error = vm.migrate(&Migration::to("unix:link").local(true)).unwrap_err();
        assert!(matches!(error, ringlet::Error::SendMigration { .. }), "{error}");
    });
    sh(&vm, CHECK);
    vm.shutdown().unwrap();
}
