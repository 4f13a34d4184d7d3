//! What the command does before a guest starts. None of this needs KVM.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Command, Output};
use std::thread;
use std::time::Duration;

use ringlet_devices::image::{Image, ImageOptions};
use tempfile::TempDir;

const IS_X86: bool = cfg!(target_arch = "x86_64");
const NOT_A_KERNEL: &str = x86_or_arm("not an x86-64 Linux kernel", "not an arm64 Linux kernel");

/// Chooses what is expected of this machine's architecture.
const fn x86_or_arm(x86: &'static str, arm: &'static str) -> &'static str {
    if IS_X86 { x86 } else { arm }
}

/// For a feature that Arm lacks, whose flags are refused by name there.
const fn only_x86(words: &'static str) -> &'static str {
    x86_or_arm(words, "on aarch64 yet")
}

/// The headers of a kernel that needs 80 MiB: a bzImage, or an Image whose one section ends with the file.
fn kernel() -> Vec<u8> {
    let mut kernel = vec![0; 8192];
    let mut set =
        |offset: usize, bytes: &[u8]| kernel[offset..][..bytes.len()].copy_from_slice(bytes);
    if IS_X86 {
        set(0x1f1, &[7, 0, 0, 0, 1]);
        set(0x202, b"HdrS\x0f\x02");
        set(0x211, &[1]);
        set(0x236, &[1]);
        set(0x258, &[0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 4]);
    } else {
        set(0x10, &(78u64 << 20).to_le_bytes());
        set(0x38, b"ARM\x64\x40\0\0\0PE\0\0\x64\xaa\x01");
        set(0x68, &[0, 0x10, 0, 0, 0, 0x10]);
    }
    kernel
}

struct Host(TempDir);

impl Host {
    /// A directory with a [`kernel`], and with files that are unfit for something.
    fn new() -> Self {
        let kernel = kernel();
        let host = Self(tempfile::tempdir().unwrap());
        host.write("kernel", &kernel);
        host.write("short-kernel", &kernel[..5000]);
        host.write("qcow2", b"QFI\xfb\0\0\0\x03");
        host.write("vhdx", b"vhdxfile");
        host.write("vhd", &[&[0; 1024][..], b"conectix", &[0; 504]].concat());
        host.write("text", b"not a kernel, nor an image\n");
        let mut ext4 = vec![0; 4096];
        (ext4[1080], ext4[1081], ext4[1120]) = (0x53, 0xef, 4);
        host.write("dirty", &ext4);
        host
    }

    fn write(&self, name: &str, contents: &[u8]) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn ringlet(&self, line: &str) -> Output {
        let mut ringlet = Command::new(env!("CARGO_BIN_EXE_ringlet"));
        ringlet.args(line.split(' ')).current_dir(&self.0).env("RINGLET_KVM", "never");
        ringlet.env("RINGLET_DATA_DIR", "data");
        ringlet.env("RINGLET_CACHE_DIR", "cache").env("PATH", "").output().unwrap()
    }

    /// Expects one message with `words` in it, and nothing else.
    #[track_caller]
    fn refuses(&self, line: &str, status: i32, words: &str) {
        let output = self.ringlet(line);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(stderr.contains(words), "`{line}` said: {stderr}");
        assert_eq!(
            stderr.matches("ringlet: ").count() + stderr.matches("error: ").count(),
            1,
            "{stderr}"
        );
        assert_eq!((output.status.code(), output.stdout), (Some(status), vec![]), "{line}");
    }
}

#[test]
fn run_refuses_bad_input_before_it_emulates() {
    let host = Host::new();
    for (flags, words) in [
        ("--kernel missing", "can't use missing as the kernel: No such file"),
        ("--kernel text", NOT_A_KERNEL),
        ("--kernel /bin/sh", NOT_A_KERNEL),
        ("--kernel .", "not a regular file"),
        ("--kernel short-kernel", "cut short"),
        (
            "--kernel kernel --memory 96M",
            "96 MiB of memory is too little to boot kernel; give it at least",
        ),
        ("--memory 32M", "at least 64 MiB"),
        ("--memory 512", "512 bytes of memory is too little"),
        ("--memory 2T", "at most 1 TiB"),
        ("--memory 100001K", "98 MiB would do"),
        ("--memory 512Q", "like 512M"),
        ("--cpus 0", "1 to 254 vCPUs"),
        ("--cpus 255", "1 to 254 vCPUs"),
        ("--root missing", "can't use missing as the root: No such file"),
        ("--root text", "nor a raw ext4, EROFS or SquashFS image"),
        ("--root vhd", "it is a VHD file; convert it with `qemu-img convert -f vpc -O raw '/"),
        ("--root dirty", "wasn't unmounted; run e2fsck on it"),
        ("--balloon size=512M", "leaves nothing of 512 MiB"),
        ("--balloon reclaim=soon", "neither eager nor lazy"),
        ("--share missing:/a", "can't use missing as a shared directory: No such file"),
        ("--share /dev/null:/a", "only a directory, a regular file or a socket"),
        ("--share text:/a:hide=b", "has nothing to hide"),
        ("--share .:/a:hide=a/b", "matches a file's name at any depth"),
        ("--share .:/a:hide=", "can't hide"),
        ("-v data:/a", "no named volumes; for a directory, write ./data"),
        ("-v /a", "use --tmpfs"),
        ("--tmpfs relative", "an absolute path"),
        ("--tmpfs /a --share .:/a", "two file systems are mounted at"),
        ("--hostname a/b", "a host name has 1 to 64"),
        ("--timeout soon", "like 90, 0.5 or 10m"),
        ("--env-file missing", "can't read variables from missing: No such file"),
        ("--env-file text", "line 1 must be NAME=VALUE"),
        ("--image Alpine", "lower-case letters"),
        ("--image alpine --root .", "cannot be used with"),
        ("--entrypoint sh", "--image"),
        ("--network=host", "tip: use --net"),
        ("--net=host", "tip: --net takes no value"),
        ("--cap-add SYS_ADMIN", "tip: root has every privilege"),
        ("-itP", "tip: use --net"),
        ("--share .:relative", "an absolute path"),
        ("--share .:/a:fast", "`fast` is not supported; the options are ro, hide, dax"),
        ("--share .:/a:cache=sometimes", "the modes are none, auto, always and shared"),
        ("--share .:/a:cache", "`cache` needs a value"),
        ("--share .:/a:ro,rw", "given twice"),
        ("--share .:/a:cache=shared,writeback", "choose one"),
        ("--share .:/a:cache=none,timeout=5", "only the cache mode auto"),
        ("--share .:/a:timeout=-1", "a number of seconds"),
        ("--share .:/a:dax=1M", "a power of two from 16M to 16G"),
        ("--share .:/a:dax=maybe", "neither on, off nor a size"),
        ("--share .:/a:uidmap=1000", "GUEST:HOST:COUNT"),
        ("--share .:/a:gidmap=0:5:2+7:6:1", "overlaps another"),
        ("--share .:/", "can't be mounted at /"),
        ("--share .:/a --share /:/a/", "two shares"),
        ("--env =value", "NAME=VALUE"),
        ("--ring round", "packed, split"),
        ("--net", "on Debian, install passt"),
        ("--publish 80", "as in 8080:80"),
        ("--publish 53:53/sctp", "two ports"),
        ("--allow https://example.com", "and no URL"),
        ("--allow localhost:80", "only through a host port"),
        ("--host-port 80 --publish 8080:80", "leads to the host"),
        ("--disk-size 1M", "whole MiB from 64M to 1T"),
        ("--share text:/text:overlay", "only a directory can have an overlay"),
        ("--share .:/s:overlay,ro", "`overlay` excludes ro"),
        ("--name ../up", "a machine's name has"),
        ("--name dev --disk-size 0", "can't be 0"),
        ("--name dev --kernel missing", "missing as the kernel"),
        ("--name dev --detach --kernel missing", "missing as the kernel"),
        ("--publish 0:80", "from 1 to 65535"),
        ("--publish 8080:80 --publish 0.0.0.0:8080:81", "8080 is published twice"),
    ] {
        host.refuses(&format!("run {flags} -- true"), 125, words);
    }
    let shares: String = (0..29).map(|index| format!("--share .:/{index} ")).collect();
    host.refuses(&format!("run {shares}true"), 125, "room for 27 disks, pmem images, shares");
}

#[test]
fn an_emulated_host_has_several_cpus_only_where_that_works() {
    let host = Host::new();
    host.refuses("emulate --cpus 0 true", 125, "1 to 64 CPUs");
    host.refuses("emulate --cpus 2 --instruction-time true", 125, "only on one CPU");
    // An empty PATH means the working directory.
    let qemu = x86_or_arm("qemu-system-x86_64", "qemu-system-aarch64");
    host.write(qemu, b"#!/bin/sh\necho QEMU emulator version 7.2.22");
    let executable = fs::Permissions::from_mode(0o755);
    fs::set_permissions(host.0.path().join(qemu), executable).unwrap();
    host.refuses("emulate --cpus 2 true", 125, "takes QEMU 10 or later");
}

#[test]
fn ctl_refuses_bad_input_and_names_a_missing_vm() {
    let host = Host::new();
    for (verb, status, words) in [
        ("info", 1, "no VM answers at api; start one with --api-socket"),
        ("snapshot s3://bucket", 2, "write file://DIR"),
        ("restore resume=on", 2, "`source_url=` is missing"),
        ("resize --balloon much", 2, "like 512M"),
        ("protect-page --address 0 --map 0x100000000", 2, "a number of 32 bits"),
    ] {
        host.refuses(&format!("ctl --api-socket api {verb}"), status, words);
    }
}

#[test]
fn ctl_waits_for_a_process_that_is_still_starting() {
    let host = Host::new();
    let socket = host.0.path().join("api");
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(200));
        let (mut client, _) = UnixListener::bind(socket).unwrap().accept().unwrap();
        BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
        client.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    });
    let output = host.ringlet("ctl --api-socket api pause");
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn vm_refuses_bad_input_and_unsupported_options_by_name() {
    let host = Host::new();
    for (flags, status, words) in [
        ("--initramfs missing", 1, "can't use missing as the initramfs"),
        ("--disk path=missing", 1, "can't use missing as a disk"),
        ("--disk path=/dev/null", 1, "neither a file nor a block device"),
        ("--pmem file=missing", 1, "can't use missing as pmem"),
        ("--pmem file=qcow2", 1, "it is a qcow2 file"),
        ("--pmem file=vhd,readonly=on", 1, "it is a VHD file"),
        ("--disk path=vhdx", 1, "it is a VHDX file"),
        ("--pmem file=text", 1, "needs 2097152; lengthen it with `truncate -s 2M`"),
        ("--pmem file=text,size=8M", 1, "`truncate -s 8M`"),
        ("--pmem file=text,size=3M", 1, "4M would do"),
        ("--pmem file=text,size=0", 1, "2M would do"),
        ("--pmem file=text,size=1T,readonly=on", 1, "at least 32768 MiB of memory"),
        ("--pmem file=text,readonly=on,discard_writes=on", 1, "choose one"),
        ("--pmem size=2M", 2, "`file=` is missing"),
        ("--balloon size=0 --memory hugepages=on", 1, "use transparent ones"),
        ("--balloon reclaim=lazy --memory shared=on", 1, "can't be reclaimed lazily"),
        ("--balloon reclaim=lazy --fs tag=a,socket=s", 1, "can't be reclaimed lazily"),
        ("--vsock cid=2,socket=s", 1, "CID 2 is reserved"),
        ("--vsock cid=3,socket=text", 1, "no socket is in the way"),
        ("--fs tag=a,path=. tag=a,path=/", 1, "two shares have the tag"),
        (&format!("--fs tag={},path=.", "x".repeat(37)), 1, "1 to 36 bytes"),
        (
            &format!("--cmdline {}", "x".repeat(2021)),
            1,
            x86_or_arm("shorten it by 1 bytes", "shorten it by 53 bytes"),
        ),
        ("--rng src=missing", 1, "the entropy source"),
        ("--serial file=missing/log", 1, "can't use missing/log"),
        ("--cpus boot=2,affinity=[2@[0]]", 1, "no vCPU 2 to pin"),
        ("--cpus affinity=[0@[5000]]", 1, "CPU 5000; choose among ["),
        ("--cpus affinity=[0@[0-99999999999]]", 1, "can't use the host's CPU"),
        ("--cpus affinity=0", 2, "as in [0@[2],1@[3,6-7]]"),
        ("--cpus halt_poll_ns=1000000001", 1, "at most a second"),
        ("--latency low", 1, only_x86("give vCPU 0 an affinity")),
        ("--api-socket text", 1, "no socket is in the way"),
        ("--api-socket fd=3", 2, "`fd` is not supported"),
        ("--cpus boot=2,max=1", 1, "from 2, as at the boot"),
        ("--cpus boot=2,topology=2:2:1:1", 1, "the topology has 4 vCPUs"),
        ("--cpus topology=2:2", 2, "as in 2:4:1:1"),
        ("--cpus max=195,topology=3:65:1:1", 1, only_x86("use powers of two")),
        ("--cpus nested=on", 2, "no nested virtualization"),
        ("--memory hotplug_size=100M", 1, "a multiple of 128 MiB"),
        ("--memory hotplug_size=1G,hotplug_method=acpi", 1, "use hotplug_method=virtio-mem"),
        ("--memory hotplug_size=1G,hotplugged_size=2G", 1, "up to hotplug_size"),
        ("--memory hugepages=on,hugepage_size=1G", 1, "give hugepage_size=2M"),
        ("--firmware kernel", 1, only_x86("give either those, or firmware")),
        ("--platform uuid=1234", 1, only_x86("is no UUID")),
        ("--platform sev_snp=on", 2, "no confidential VMs"),
        ("--disk path=text,queue_size=100", 1, "a power of two from 32"),
        ("--disk path=text,bw_size=1M,bw_refill_time=0", 1, "at least 1 millisecond"),
        ("--disk path=text,rate_limit_group=a", 1, "no rate limit group \"a\""),
        ("--disk vhost_user=on,socket=s,ops_size=1", 1, "give the daemon --bw-size"),
        ("--net mask=255.0.0.0", 1, "goes with `ip=`"),
        ("--net ip=10.0.0.1,mask=255.0.255.0", 1, "is no netmask"),
        ("--net user,tap=a", 2, "a user network has no tap"),
        ("--serial socket=s --console socket=s", 1, "a socket of their own"),
        ("--event-monitor path=missing/events", 1, "can't create missing/events"),
        ("--memory size=1G,shared=yes", 2, "neither on nor off"),
        ("--disk path=text,iommu=on", 2, "`iommu` is not supported"),
        ("--vsock socket=s", 2, "`cid=` is missing"),
        ("--vsock-forward socket=s", 2, "`to_guest=` or `to_host=` is missing"),
        ("--vsock-forward to_guest=-1,socket=s", 2, "not a whole number"),
        ("--vsock-forward to_host=1,socket=s,seqpacket=on", 2, "leave out `seqpacket=`"),
        ("--vsock-forward to_host=1,socket=s to_host=1,socket=t", 1, "port 1 is forwarded twice"),
        (
            "--vsock-forward to_guest=1,socket=s to_guest=2,socket=s",
            1,
            "s as a vsock socket: it is in use",
        ),
        (&format!("--vsock-forward to_host=1,socket={}", "x".repeat(109)), 1, "at most 107 bytes"),
        (&format!("--vsock cid=3,socket={}", "x".repeat(109)), 1, "at most 107 bytes"),
        ("--vsock vhost_user=on,socket=s --vsock-forward to_host=1,socket=t", 1, "to the daemon"),
        ("--serial tcp=1", 2, "`tcp` is not supported"),
        ("--disk path=qcow2", 1, "give image_type=qcow2"),
        ("--pmem file=qcow2", 1, "convert it with `qemu-img convert -f qcow2 -O raw '/"),
        ("--disk path=qcow2,image_type=raw", 1, "KVM is not usable"),
        ("--disk path=qcow2,image_type=qcow2", 1, "qcow2"),
        ("--disk path=vhdx,image_type=vhdx", 2, "only raw and qcow2 are supported"),
        ("--disk path=text,num_queues=65", 1, "1 to 64 queues"),
        ("--disk path=text,serial=123456789012345678901", 1, "at most 20 bytes"),
        ("--disk socket=s", 2, "goes with vhost_user=on"),
        ("--disk vhost_user=on,socket=s,path=text", 2, "exclude each other"),
        ("--disk vhost_user=on,socket=s,readonly=on", 1, "give such options to the daemon"),
        ("--fs tag=a,socket=s,dax=on", 1, "only its daemon can give a share a DAX window"),
        ("--fs tag=a", 2, "`path=` or `socket=` is missing"),
        ("--fs tag=a,socket=s", 1, "s as a vhost-user socket: nothing listens there"),
        ("--fs tag=a,socket=s --memory shared=off", 1, "needs shared memory"),
        ("--net tap=a,mac=02:00:00", 2, "not an address like"),
        ("--net tap=a,mac=01:00:00:00:00:01", 1, "first byte is even"),
        ("--net tap=a,num_queues=3", 2, "must be even"),
        ("--net tap=a,mtu=67", 1, "from 68 to 65535"),
        ("--net fd=[0,77]", 2, "descriptor 77 is not open"),
        ("--net fd=[0,1],num_queues=2", 1, "as many file descriptors"),
        ("--net fd=0", 1, "it is not a tap"),
        ("--vsock vhost_user=on,socket=s,cid=3", 2, "leave out `cid=`"),
        ("--vsock vhost=on,socket=s", 1, "leave out Unix sockets"),
        ("--net vhost_user=on,socket=s,vhost=on", 1, "serves only taps"),
        (
            "--device path=text",
            1,
            only_x86("can't pass text through: there is no such device; `lspci -D`"),
        ),
        ("--device path=/sys/class/mem/null", 1, only_x86("behind no IOMMU; turn on VT-d")),
        ("--device path=a,iommu=on", 2, "`iommu` is not supported"),
        ("--device path=a --balloon size=1M", 1, only_x86("keep the balloon's size at 0")),
        ("--restore source_url=file://missing", 1, "can't restore the snapshot in missing"),
        ("--restore source_url=http://host/dir", 2, "write file://DIR"),
        ("--restore source_url=.,prefault=on", 2, "`prefault` is not supported"),
        ("--disk path=text,id=a --pmem file=text,id=a", 1, "two devices have the id"),
        ("--disk path=text,id=vcpu0", 1, "Ringlet's own"),
        ("--config missing", 1, "can't use missing as the configuration: No such file"),
        ("--config /dev/zero", 1, "more than 1 MiB"),
        ("--landlock-rules path=.,access=x", 2, "neither r nor rw"),
        ("--landlock-rules path=missing,access=r", 2, "can't find missing"),
        ("--tpm socket=s", 2, "Ringlet has no TPM"),
    ] {
        host.refuses(&format!("vm --kernel kernel {flags}"), status, words);
    }
}

/// What a client sends that serializes all of Cloud Hypervisor's fields.
const CLIENT_DEFAULTS: &str = r#"{
    "cpus": {"boot_vcpus": 1, "max_vcpus": 1, "topology": null, "kvm_hyperv": false, "max_phys_bits": 46,
        "affinity": null, "features": {"amx": false}, "nested": true, "core_scheduling": "Vm", "profile": "Host"},
    "memory": {"size": 536870912, "mergeable": false, "hotplug_method": "Acpi", "hotplug_size": null,
        "hotplugged_size": null, "shared": false, "hugepages": false, "hugepage_size": null,
        "prefault": false, "reserve": false, "zones": null, "thp": true},
    "payload": {"firmware": null, "kernel": "kernel", "cmdline": null, "initramfs": null},
    "disks": [{"id": null, "iommu": false, "pci_segment": 0, "pci_device_id": null, "path": "text",
        "readonly": false, "direct": false, "num_queues": 1, "queue_size": 128, "vhost_user": false,
        "vhost_socket": null, "rate_limit_group": null, "rate_limiter_config": null, "disable_io_uring": false,
        "disable_aio": false, "serial": null, "queue_affinity": null, "backing_files": false, "sparse": true,
        "image_type": "Unknown", "lock_granularity": "ByteRange"}],
    "rng": {"id": null, "iommu": false, "pci_segment": 0, "src": "/dev/urandom"},
    "serial": {"file": null, "mode": "Null", "socket": null, "iommu": false},
    "console": {"file": null, "mode": "Off", "socket": null, "iommu": false, "pci_segment": 0},
    "debug_console": {"file": null, "mode": "Off", "iobase": 233},
    "rate_limit_groups": null, "net": null, "balloon": null, "generic_vhost_user": null, "fs": null,
    "pmem": null, "devices": null, "user_devices": null, "vdpa": null, "vsock": null, "pvpanic": false,
    "iommu": false, "numa": null, "watchdog": false, "rtc": null, "pci_segments": null, "platform": null,
    "tpm": null, "preserved_fds": null, "landlock_enable": false, "landlock_rules": null, "ivshmem": null
}"#;

#[test]
fn a_configuration_file_is_refused_by_its_field() {
    let host = Host::new();
    for (json, words) in [
        ("{", "this is not JSON: EOF"),
        ("[]", "must be an object"),
        (r#"{"disks": {}}"#, "disks: invalid type"),
        (
            r#"{"disks": [{"path": "text"}, {"path": "text", "sparse": false}]}"#,
            "disks[1]: `sparse` is not",
        ),
        (r#"{"disks": [{"path": ["text"]}]}"#, "`path` takes a single value"),
        (
            r#"{"disks": [{"path": "a,\"b", "image_type": "Unknown", "queue_size": 128}]}"#,
            "can't use a,\"b as",
        ),
        (r#"{"net": [{"fd": 0}]}"#, "`fd` is not supported"),
        (r#"{"net": [{"fds": [0]}]}"#, "pass the file descriptors"),
        (r#"{"cpus": {"boot_vcpus": 1, "max_vcpus": 0}}"#, "the most vCPUs are from 1"),
        (r#"{"cpus": {"features": {"amx": true}}}"#, "`features` is not supported"),
        (r#"{"cpus": {"features": {"typo": false}}}"#, "`features` is not supported"),
        (r#"{"disks": [{"path": "text", "watchdog": false}]}"#, "`watchdog` is not supported;"),
        (CLIENT_DEFAULTS, "KVM is not usable"),
        (r#"{"memory": {"size": -1}}"#, "memory: size: "),
        (r#"{"serial": {"mode": "Tcp"}}"#, "the modes are Off, Null, Tty, File, Pty and Socket"),
        (r#"{"payload": {"igvm": "a"}}"#, "no confidential VMs"),
        (
            "\u{feff}{\r\n\"iommu\": false, \"numa\": null, \"debug_console\": {\"mode\": \"Off\"}}",
            "KVM is not usable",
        ),
    ] {
        host.write("config", json.as_bytes());
        host.refuses("vm --kernel kernel --config config", 1, words);
    }
    for value in ["false", "null", "[]", "{}", "0", "true"] {
        for place in [
            "{X}",
            r#"{"payload": {X}}"#,
            r#"{"cpus": {X}}"#,
            r#"{"memory": {X}}"#,
            r#"{"disks": [{"path": "text", X}]}"#,
            r#"{"pmem": [{"file": "text", X}]}"#,
            r#"{"fs": [{"tag": "a", "path": ".", X}]}"#,
            r#"{"net": [{"tap": "a", X}]}"#,
            r#"{"vsock": {"cid": 3, X}}"#,
            r#"{"devices": [{"path": "a", X}]}"#,
            r#"{"balloon": {X}}"#,
            r#"{"rng": {X}}"#,
            r#"{"serial": {"mode": "Off", X}}"#,
        ] {
            host.write("config", place.replace('X', &format!("\"typo\": {value}")).as_bytes());
            host.refuses("vm --kernel kernel --config config", 1, "`typo` is not supported;");
        }
    }
    host.write("config", b"\xff\xfe{\0}\0");
    host.refuses("vm --config config", 1, "save it as UTF-8");
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the snapshot is of an x86 guest")]
fn the_images_of_a_released_snapshot_pass_until_they_change() {
    let host = Host::new();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/images-2.tar.xz");
    assert!(
        Command::new("tar").args(["-xf", archive]).current_dir(&host.0).status().unwrap().success()
    );
    let restore = "vm --restore source_url=images --disk path=images/disk --pmem file=images/pmem";
    for (image, words) in [("images/disk", "the disk"), ("images/pmem", "the pmem image")] {
        host.refuses(restore, 1, "KVM is not usable");
        let contents = fs::read(host.0.path().join(image)).unwrap();
        host.write(image, &[b"!", &contents[1..]].concat());
        host.refuses(restore, 1, &format!("{words} {image} has changed since the snapshot"));
        host.write(image, &contents);
    }
}

#[test]
fn a_log_in_json_has_the_last_error_too() {
    let output = Host::new().ringlet("vm --log-format json --kernel missing");
    let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
    assert!(line["level"] == "ERROR" && line["message"].as_str().unwrap().contains("No such file"));
}

#[test]
fn every_program_has_completions_and_man_pages() {
    let host = Host::new();
    for (name, page, flag) in [
        ("ringlet", "ringlet-ctl-top", "--interval"),
        ("ringlet-oci", "ringlet-oci-exec", "--console-socket"),
        ("ringlet-vhost-blk", "ringlet-vhost-blk", "--blk-file"),
        ("ringlet-vhost-fs", "ringlet-vhost-fs", "--shared-dir"),
        ("ringlet-vhost-net", "ringlet-vhost-net", "--tap-fd"),
        ("ringlet-vhost-vsock", "ringlet-vhost-vsock", "--guest-cid"),
    ] {
        let script = r#""$0" --man-pages man; "$0" --completions zsh | grep -q -- "$2"; source <("$0" --completions bash)
            COMP_WORDS=("$1" --man); COMP_CWORD=1; $(complete -p "$1" | grep -o ' _[a-z_-]*') "$1" --man "$1"; echo "${COMPREPLY[@]}""#;
        let program = std::path::Path::new(env!("CARGO_BIN_EXE_ringlet")).with_file_name(name);
        let mut bash = Command::new("bash");
        let output = bash
            .args(["-ec", script])
            .arg(program)
            .args([name, flag])
            .current_dir(&host.0)
            .output()
            .unwrap();
        assert_eq!(output.stdout, b"--man-pages\n", "{output:?}");
        let page = fs::read_to_string(host.0.path().join(format!("man/{page}.1"))).unwrap();
        assert!(page.contains(&flag.replace('-', "\\-")), "{page}");
    }
    for page in fs::read_dir(host.0.path().join("man")).unwrap() {
        let page = fs::read_to_string(page.unwrap().path()).unwrap();
        let name = page.lines().skip_while(|&line| line != ".SH NAME").nth(1).unwrap();
        assert!(name.contains(" \\- "), "{name} has no summary");
    }
}

#[test]
fn what_is_in_use_is_refused_and_left_alone() {
    let host = Host::new();
    let _image = Image::open(&host.0.path().join("text"), ImageOptions::default()).unwrap();
    host.refuses("vm --kernel kernel --disk path=text", 1, "text as a disk: it is in use");
    host.refuses("run --kernel kernel --root text true", 125, "text as the root: it is in use");

    let socket = host.0.path().join("socket");
    let _listener = UnixListener::bind(&socket).unwrap();
    host.refuses("vm --kernel kernel --vsock cid=3,socket=socket", 1, "it is in use");
    assert!(socket.exists());

    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = port.local_addr().unwrap();
    host.refuses(
        &format!("run --publish {}:80 true", taken.port()),
        125,
        &format!("publish {taken}"),
    );
}

#[test]
fn without_kvm_vm_stops_with_the_cause_and_the_remedy_and_leaves_nothing_behind() {
    let host = Host::new();
    let line = "vm --kernel kernel --vsock cid=3,socket=socket --serial file=text";
    host.refuses(
        line,
        1,
        "RINGLET_KVM is `never` (unset it to use KVM). To do without, use `ringlet emulate",
    );
    assert!(!host.0.path().join("socket").exists());
    assert_ne!(File::open(host.0.path().join("text")).unwrap().metadata().unwrap().len(), 0);
}

#[test]
fn missing_things_come_with_their_remedies() {
    let host = Host::new();
    host.refuses("kernel path", 1, "run `ringlet kernel build`");
    host.refuses(
        "kernel build",
        1,
        "`patch` is not installed; on Debian it is in the package patch",
    );

    let doctor = host.ringlet("doctor");
    let report = String::from_utf8(doctor.stdout).unwrap();
    for words in [
        "unset it to use KVM",
        x86_or_arm("install qemu-system-x86", "install qemu-system-arm"),
        "ringlet kernel build",
        "can't run here",
    ] {
        assert!(report.contains(words), "{report}");
    }
    assert_eq!(doctor.status.code(), Some(1));
}
