//! Snapshot files: which are refused, what a failed snapshot leaves behind, and whether those of
//! earlier releases still load.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ciborium::Value;
use ringlet::{Disk, VmBuilder};
use ringlet_test_driver::daemon::eventually;
use rustix::process::Signal;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::file_in;
use crate::api::ctl;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    failures_leave_the_vm_and_the_earlier_snapshot {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    version_1_still_runs {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, long: Long, arm: No,
    }
    version_1_devices_still_load {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, arm: No,
    }
}

const SH: Script = Script::new(include_str!("format.sh"));
pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

/// The part of a CBOR value at `path`, which has map keys and array indices separated by dots.
pub fn field<'a>(mut value: &'a mut Value, path: &str) -> &'a mut Value {
    for name in path.split('.') {
        value = match value {
            Value::Array(items) => &mut items[name.parse::<usize>().unwrap()],
            Value::Map(pairs) => {
                &mut pairs.iter_mut().find(|(key, _)| key.as_text() == Some(name)).expect(name).1
            }
            _ => panic!("the state has no {path}"),
        };
    }
    value
}

/// Changes a snapshot's state, and updates its checksums. This follows the manual's description of
/// the format, and uses none of Ringlet's code.
pub fn rewrite<T>(directory: impl AsRef<Path>, change: impl FnOnce(&mut Value) -> T) -> T {
    let file = File::options().read(true).write(true).open(file_in(directory)).unwrap();
    let mut header = [0; 56];
    file.read_exact_at(&mut header, 0).unwrap();
    let [offset, len] =
        [24, 32].map(|at| u64::from_le_bytes(header[at..][..8].try_into().unwrap()));
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, offset).unwrap();
    let mut state = ciborium::from_reader(&bytes[..]).unwrap();
    let outcome = change(&mut state);
    bytes.clear();
    ciborium::into_writer(&state, &mut bytes).unwrap();
    header[32..40].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
    header[40..44].copy_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
    let images_len = if header[48..] == [0; 8] { &[] } else { &header[48..] };
    let checksum = crc32fast::hash(&[&header[..44], images_len].concat());
    header[44..48].copy_from_slice(&checksum.to_le_bytes());
    file.set_len(offset).unwrap();
    file.write_all_at(&bytes, offset).unwrap();
    file.write_all_at(&header, 0).unwrap();
    outcome
}

/// What a restore says of such a guest.
pub const LACKING_FEATURES: &str = if IS_X86 {
    "this processor lacks the guest's features"
} else {
    "has features that this one lacks"
};

/// Gives a saved vCPU or processor all the features in EDX of CPUID leaf 1, or in `ID_AA64ISAR0_EL1`. No CPU has
/// them all.
pub fn claim_all_features(cpu: &mut Value, arm_registers: &str) {
    if IS_X86 {
        return field(cpu, "cpuid.1").as_bytes_mut().unwrap()[24..28].fill(0xff);
    }
    let id = Value::from(0x6030_0000_0013_c030_u64);
    let mut registers = field(cpu, arm_registers).as_array_mut().unwrap().iter_mut();
    let register = registers.find(|register| register.as_array().unwrap()[0] == id).unwrap();
    field(register, "1").as_bytes_mut().unwrap().fill(0x77);
}

pub fn claim_all_cpu_features(state: &mut Value) {
    claim_all_features(field(state, "vm.machine.vcpus.0"), "registers");
}

fn failures_leave_the_vm_and_the_earlier_snapshot(guest: &Guest) {
    host(&SH.call("make_small_file_system_and_disks"));
    let flags = "--api-socket api --memory size=128M --disk path=disk,readonly=on --vsock cid=3,socket=vsock";
    let mut original = Session::start(vm(guest, flags, "", &SH.call("count_lines")));
    let count = |vm: &mut Session| {
        vm.say("next\n");
        vm.expect("\n")
    };
    original.expect("ready\n");
    ctl(guest, "snapshot small/saved");
    assert_eq!(count(&mut original), "1");
    for (verb, words) in [
        ("snapshot small/saved", "No space left"),
        ("snapshot small/saved --parent small/saved", "would replace a snapshot that it builds on"),
        ("snapshot diff --parent tree", "no directory with a vm.snapshot"),
        ("snapshot disk/saved", "Not a directory"),
        ("restore source_url=small/saved", "has its VM already"),
    ] {
        guest.ringlet(&format!("ctl --api-socket api {verb}")).fails(1, &[words]);
    }
    assert_eq!(host("ls small/saved"), "vm.snapshot\nvm.snapshot.verified\n");
    assert_eq!(count(&mut original), "2");

    // Kill the VMM at its fsync, when the new file is complete but hasn't replaced the earlier one.
    host("mount -o remount,size=99M small");
    let mut strace = piped("strace");
    strace.args([
        "-f",
        "-e",
        "trace=fsync",
        "-e",
        "inject=fsync:signal=KILL",
        "-p",
        &original.0.id().to_string(),
    ]);
    let mut strace = strace.spawn().unwrap();
    read_until(strace.stderr.as_mut().unwrap(), "attached");
    guest.ringlet("ctl --api-socket api snapshot small/saved").fails(1, &["no VM answers"]);
    assert!(!original.0.wait().unwrap().success() && strace.wait().is_ok());
    assert!(Path::new("small/saved/vm.snapshot.partial").exists());

    let restore =
        |flags: &str| guest.ringlet(&format!("vm --restore source_url=file://small/saved {flags}"));
    for (flags, words) in [
        ("--disk path=larger,readonly=on", "a disk differs from the one that the guest knows"),
        ("--disk path=disk,readonly=on,num_queues=2", "a disk differs"),
        ("--vsock cid=4,socket=vsock", "the same CID"),
    ] {
        restore(flags).fails(1, &["can't restore the snapshot in small/saved", words]);
    }
    let mut waiting = Session::start(guest.ringlet("vm --api-socket idle"));
    eventually("the process listens", || Path::new("idle").exists());
    guest.ringlet("ctl --api-socket idle restore source_url=tree").fails(1, &["no directory with"]);
    guest.ringlet("ctl --api-socket idle pause").fails(1, &["there is no VM;"]);
    signal(&waiting.0, Signal::TERM);
    assert_eq!(waiting.0.wait().unwrap().code(), Some(143));

    let mut clone = Session::start(restore("--api-socket api --vsock cid=3,socket=other"));
    assert_eq!(count(&mut clone), "1");
    ctl(guest, "snapshot small/saved");
    assert_eq!(host("ls small/saved"), "vm.snapshot\nvm.snapshot.verified\n");
    clone.say("\n");
    assert_eq!(clone.expect("ready\n"), "2\n", "the clone reboots");
    ctl(guest, "shutdown-vmm");
    clone.finish();

    let frequency = if IS_X86 { "vm.machine.clock.tsc_khz" } else { "vm.machine.clock.hz" };
    let own =
        rewrite("small/saved", |state| std::mem::replace(field(state, frequency), u32::MAX.into()));
    restore("").fails(1, &["Hz", "a host like the one that saved it"]);
    rewrite("small/saved", |state| *field(state, frequency) = own);
    rewrite("small/saved", claim_all_cpu_features);
    restore("").fails(1, &[LACKING_FEATURES, if IS_X86 { "EDX of CPUID 0x1.0" } else { "c030" }]);
}

/// Unpacks an archive of fixtures, and gives the snapshot `name` this host's TSC frequency. In all
/// other respects, an emulated host's CPU is the same everywhere.
pub fn unpack_fixture(archive: &str, name: &str) {
    host(&format!("tar -xf {FIXTURES}/{archive}.tar.xz"));
    rewrite(name, |state| *field(state, "vm.machine.clock.tsc_khz") = host_tsc_khz().into());
}

#[cfg(not(target_arch = "x86_64"))]
pub fn host_tsc_khz() -> u32 {
    unreachable!("only the fixtures of x86-64 have a TSC")
}

#[cfg(target_arch = "x86_64")]
pub fn host_tsc_khz() -> u32 {
    let vm = kvm_ioctls::Kvm::new().unwrap().create_vm().unwrap();
    vm.create_vcpu(0).unwrap().get_tsc_khz().unwrap()
}

fn version_1_still_runs(guest: &Guest) {
    unpack_fixture("snapshots-1", "diff");
    let output = guest.ringlet("vm --restore source_url=diff").feed(b"..!");
    assert_eq!((text(&output.stdout), text(&output.stderr)), ("registers 2\nregisters 3\n", ""));
    assert!(output.status.success());

    check_that_failed_kvm_calls_are_named(guest);

    unpack_fixture("images-2", "images");
    let flags = "--restore source_url=images --disk path=images/disk --pmem file=images/pmem";
    let output = guest.ringlet(&format!("vm {flags}")).feed(b".!");
    assert_eq!((text(&output.stdout), text(&output.stderr)), ("registers 1\n", ""));

    check_resizable_fixture(guest);

    unpack_fixture("disks-4", "disks");
    let clone = Session::start(guest.ringlet("vm --api-socket api --restore source_url=disks"));
    ctl(guest, "shutdown");
    guest.ringlet("ctl --api-socket api boot").fails(1, &["restore its snapshot again"]);
    ctl(guest, "shutdown-vmm");
    assert!(clone.finish_with_log().contains("a temporary copy of /mnt/disk"));

    let flags = "--restore source_url=disks --disk path=new-disk --pmem file=new-pmem";
    let output = guest.ringlet(&format!("vm {flags}")).feed(b".!");
    assert_eq!((text(&output.stdout), text(&output.stderr)), ("registers 1\n", ""));
    assert_eq!(
        host("wc -c < new-disk; cat new-disk new-pmem | tr -d '\\0'"),
        "8388608\nfirst\nlast\npmem\n"
    );
}

/// Its guest has all that can be resized, a watchdog, and a card that can announce itself.
fn check_resizable_fixture(guest: &Guest) {
    unpack_fixture("resizable-4", "resizable");
    let flags = "--api-socket api --restore source_url=resizable --disk path=resizable/disk.qcow2";
    let mut vm = Session::start(guest.ringlet(&format!("vm {flags}")));
    vm.say(".");
    assert_eq!(vm.expect("\n"), "registers 1");
    ctl(guest, "resize-disk --disk _disk0 --size 16M");
    ctl(guest, "snapshot again");
    let machine = |name| rewrite(name, |state| field(state, "vm.machine").clone());
    for part in ["cpu_hotplug", "watchdog"] {
        let [saved, again] =
            ["resizable", "again"].map(|name| field(&mut machine(name), part).clone());
        assert!(saved.is_map() && is_subset(&saved, &again), "{saved:?} became {again:?}");
    }
    let config = &ctl(guest, "info")["config"];
    assert_eq!(
        [&config["cpus"]["boot_vcpus"], &config["memory"]["hotplugged_size"]],
        [2, 128 << 20]
    );
    vm.say("!");
    vm.finish();
    assert!(host("qemu-img info resizable/disk.qcow2").contains("virtual size: 16 MiB"));
}

/// Makes KVM ioctls of a restore fail, one at a time, and checks that the error names the ioctl.
fn check_that_failed_kvm_calls_are_named(guest: &Guest) {
    let program = in_memory(guest.program.to_str().unwrap());
    let restore = || {
        let mut restore = piped(&program);
        restore.args(["vm", "--restore", "source_url=diff"]);
        restore
    };
    let calls = || {
        wrapped(&["strace", "-o", "calls", "-e", "ioctl", "-X", "verbose"], &restore()).feed(b"!");
        std::fs::read_to_string("calls").unwrap()
    };
    let mut names = BTreeSet::new();
    // A line reads `ioctl(3, 0xae01 /* KVM_CREATE_VM */, 0) = 4`.
    for line in calls().lines().filter(|line| line.starts_with("ioctl(")) {
        let [_, request, _, name, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        // The errors of these ioctls name the larger step that they belong to.
        let is_exempt = ["KVM_CHECK_EXTENSION", "KVM_GET_VCPU_MMAP_SIZE"].contains(&name);
        let is_chosen =
            guest.long || ["XCRS", "_IRQ", "TSS"].iter().any(|part| name.contains(part));
        if name.starts_with("KVM_") && !is_exempt && is_chosen && names.insert(name.to_owned()) {
            let request = u64::from_str_radix(request.trim_start_matches("0x"), 16).unwrap();
            let output = with_failing_ioctl(request, || restore().feed(b"!"));
            let log = text(&output.stderr);
            assert!(log.contains(&format!("{name} failed: Input/output error")), "{name}: {log}");
        }
    }
    assert!(names.contains("KVM_SET_XCRS"), "{names:?}");

    // A host without XSAVE saves zeroes here, and would refuse KVM_SET_XCRS.
    rewrite("diff", |state| {
        field(state, "vm.machine.vcpus.0.extended_control").as_bytes_mut().unwrap().fill(0);
    });
    let calls = calls();
    assert!(calls.contains("KVM_SET_XSAVE") && !calls.contains("KVM_SET_XCRS"), "{calls}");
}

/// Runs `action` on a thread where this ioctl fails with EIO, as it does in that thread's children.
fn with_failing_ioctl<T: Send>(request: u64, action: impl FnOnce() -> T + Send) -> T {
    let is_it = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, request);
    let rules = [(libc::SYS_ioctl, vec![SeccompRule::new(vec![is_it.unwrap()]).unwrap()])];
    let fail = SeccompAction::Errno(libc::EIO as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, fail, architecture);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    std::thread::scope(|scope| {
        let filtered = scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            action()
        });
        filtered.join().unwrap()
    })
}

/// Whether `later` has everything that `earlier` has. Its maps may have more keys.
fn is_subset(earlier: &Value, later: &Value) -> bool {
    match (earlier, later) {
        (Value::Map(earlier), Value::Map(later)) => earlier.iter().all(|(key, value)| {
            later
                .iter()
                .any(|(later_key, later_value)| later_key == key && is_subset(value, later_value))
        }),
        (Value::Array(earlier), Value::Array(later)) => {
            earlier.len() == later.len()
                && earlier.iter().zip(later).all(|(earlier, later)| is_subset(earlier, later))
        }
        _ => earlier == later,
    }
}

fn version_1_devices_still_load(guest: &Guest) {
    unpack_fixture("snapshots-1", "devices");
    // The snapshot has absolute paths in /mnt.
    host("mount --bind devices/mnt /mnt");
    let vm = Session::start(
        guest.ringlet("vm --api-socket api --restore source_url=devices,resume=off"),
    );
    eventually("the process listens", || Path::new("api").exists());
    ctl(guest, "snapshot again");
    let pid = vm.0.id();
    let open_files = host(&format!("cat /proc/{pid}/maps; ls -l /proc/{pid}/fd"));
    for file in [" /mnt/share/mapped\n", "-> /mnt/share/open\n", " (deleted)\n"] {
        assert!(open_files.contains(file), "{file} is not in {open_files}");
    }
    assert!(File::open("/mnt/share/open").unwrap().try_lock().is_err());
    ctl(guest, "shutdown-vmm");
    vm.finish();
    check_times_of_version_1_images();
    check_migrated_config();

    for part in ["vm.machine.pci", "vm.machine.serial", "vm.machine.protected_pages"] {
        let [earlier, later] = ["devices", "again"].map(|name| {
            rewrite(name, |state| {
                // These devices' states must differ: the share's files have new inodes, and vsock
                // has sent its resets.
                for slot in STATEFUL_SLOTS {
                    *field(
                        state,
                        &format!("vm.machine.pci.functions.{slot}.virtio.device.contents"),
                    ) = Value::Null;
                }
                field(state, part).clone()
            })
        });
        assert!(is_subset(&earlier, &later), "{earlier:?}\n{later:?}");
    }
}

fn check_migrated_config() {
    let expected: [(&str, Value); _] = [
        ("payload.cmdline", "console=hvc0 loglevel=0".into()),
        ("cpus.boot_vcpus", 2.into()),
        ("memory.size", (256 << 20).into()),
        ("disks.0.serial", "one".into()),
        ("pmem.0.file", "/mnt/pmem".into()),
        ("fs.0.dax", (16 << 20).into()),
        ("fs.0.owners", "real".into()),
        ("net.0.mac", "02:00:00:00:00:42".into()),
        ("net.0.num_queues", 4.into()),
        ("vsock.cid", 7.into()),
        ("vsock._forwards.0.to_guest", 52.into()),
        ("balloon.size", (16 << 20).into()),
        ("balloon.free_page_reporting", true.into()),
        ("console.mode", "Tty".into()),
    ];
    for (key, value) in expected {
        let saved = rewrite("again", |state| field(state, &format!("vm.config.{key}")).clone());
        assert_eq!(saved, value, "{key}");
    }
}

fn check_times_of_version_1_images() {
    let prepare = |disk: &str| {
        let builder = VmBuilder::from_snapshot("devices").unwrap().disk(Disk::new(disk));
        builder.prepare().map(drop).map_err(|error| error.source().unwrap().to_string())
    };
    // Neither the earlier restore's mapping of the pmem, nor a plain copy's newer mtime, counts as
    // a change.
    host("cp /mnt/disk faithful");
    assert_eq!([prepare("/mnt/disk"), prepare("faithful")], [Ok(()), Ok(())]);

    host(&SH.call("modify_and_copy_disk"));
    for disk in ["/mnt/disk", "late"] {
        let refusal = prepare(disk).unwrap_err();
        assert!(refusal.starts_with(&format!("the disk {disk} has changed since")), "{refusal}");
    }
    assert_eq!(prepare("faithful"), Ok(()));
    host("touch -d '1 hour' /mnt/pmem");
    assert!(prepare("faithful").unwrap_err().starts_with("the pmem image /mnt/pmem has changed"));
}

/// The PCI slots of the share and of the vsock device, in the fixture `devices`.
const STATEFUL_SLOTS: [usize; 2] = [3, 6];
