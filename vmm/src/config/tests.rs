use std::ffi::OsStr;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use ciborium::{Value, cbor};

use super::*;

fn save(config: &VmConfig) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(&config.for_snapshot(), &mut bytes).unwrap();
    bytes
}

fn load(bytes: &[u8]) -> VmConfig {
    ciborium::from_reader(bytes).unwrap()
}

fn not_utf8(name: &str) -> PathBuf {
    OsStr::from_bytes(&[name.as_bytes(), b"\xff"].concat()).into()
}

/// A config in which nearly every field differs from its default.
fn full_config() -> VmConfig {
    let address = Ipv4Addr::new(10, 0, 0, 2).into();
    let mut config = VmConfig {
        disks: vec![
            Disk::new(not_utf8("disk")).read_only(true).direct(true).force_raw(true).serial("s"),
            Disk::vhost_user("disk.sock").queues(4).id("served"),
        ],
        pmem: vec![Pmem::new(not_utf8("pmem")).size(2 << 20).discard_writes(true)],
        shares: vec![
            Share::new(not_utf8("host"), not_utf8("/guest"))
                .owners(Owners::Real)
                .cache(Cache::Auto)
                .cache_timeout(Duration::from_millis(100))
                .dax(true)
                .hide(".env")
                .map_users(0, 1000, 1)
                .map_users(1, 2000, 9),
            Share::vhost_user("fs.sock", "tag"),
        ],
        networks: vec![
            Network::user().publish("127.0.0.1:8080".parse().unwrap(), 80),
            (Network::tap("tap").mac([2, 0, 0, 0, 0, 1]).queue_pairs(2).tcp_offload(false))
                .address(address, 24)
                .route(address, 8, Some(address)),
        ],
        vsock: Some(
            (Vsock::new(7).socket(not_utf8("vsock")))
                .forward_seqpacket_to_guest(1, "in")
                .forward_to_host(2, "out"),
        ),
        balloon: Some(Balloon::new().size(1 << 20).reclaim(Reclaim::Lazy)),
        serial: Console::File(not_utf8("log")),
        root: Some(Root::Image(not_utf8("root"))),
        ring: Ring::Split,
        transport: Some(Transport::Mmio),
        hotplug: true,
        scratch: ScratchDisk::with_size(1 << 30),
        ..Default::default()
    };
    config.payload.kernel = Some(Source::from_path(not_utf8("kernel")));
    config.guest.hostname = Some("name".into());
    config.guest.tmpfs.push(Tmpfs::new("/run".into(), "size=1M".into()));
    config.cpus.affinity.insert(0, vec![1, 3]);
    config.cpus.halt_polling = Some(Duration::from_nanos(5));
    config.cpus.latency = Latency::Low;
    config.memory.set_huge_pages(HugePages::Reserved);
    config
}

#[test]
fn a_snapshot_keeps_every_field_and_any_path() {
    let config = full_config();
    assert_eq!(format!("{:#?}", load(&save(&config))), format!("{config:#?}"));
}

/// `docs/openapi.json` pins the other keys.
#[test]
fn the_keys_that_only_snapshots_have_never_change() {
    let saved: Value = ciborium::from_reader(&save(&full_config())[..]).unwrap();
    let at = |path: &str| {
        let mut value = &saved;
        for step in path.split('.') {
            value = match step.parse::<usize>() {
                Ok(index) => &value.as_array().unwrap()[index],
                Err(_) => {
                    let mut entries = value.as_map().unwrap().iter();
                    &entries.find(|(key, _)| key.as_text() == Some(step)).expect(path).1
                }
            };
        }
        value.clone()
    };
    let ip = cbor!({ "V4" => [10, 0, 0, 2] }).unwrap();
    for (path, expected) in [
        ("_root.image", Ok(Value::Bytes(b"root\xff".into()))),
        ("_guest.hostname", cbor!("name")),
        ("_guest.tmpfs.0.mount_point", cbor!("/run")),
        ("_guest.tmpfs.0.options", cbor!("size=1M")),
        ("_ring", cbor!("split")),
        ("_transport", cbor!("mmio")),
        ("_hotplug", cbor!(true)),
        ("cpus._latency", cbor!("low")),
        ("fs.0._mount_point", Ok(Value::Bytes(b"/guest\xff".into()))),
        ("net.0._user", cbor!(true)),
        ("net.0._published", cbor!([[[[127, 0, 0, 1], 8080], 80]])),
        ("net.1._addresses", cbor!([[ip, 24]])),
        ("net.1._routes", cbor!([[[ip, 8], ip]])),
        ("vsock._forwards.0.to_guest", cbor!(1)),
        ("vsock._forwards.0.seqpacket", cbor!(true)),
        ("vsock._forwards.1.to_host", cbor!(2)),
        ("vsock._forwards.1.socket", cbor!("out")),
    ] {
        assert_eq!(at(path), expected.unwrap(), "{path}");
    }
}

#[test]
fn a_snapshot_keeps_no_fd_and_leaves_the_sandbox_on() {
    let fd = || File::open("/dev/null").unwrap();
    let unsandboxed = VmConfig { sandbox: false, ..Default::default() };
    for device in [
        Device::from(Disk::from_fd(fd())),
        Pmem::from_fd(fd()).into(),
        Share::from_fd(fd(), "/mnt").into(),
        Network::tap_queues([fd().into()]).into(),
    ] {
        let mut config = unsandboxed.clone();
        config.insert(device);
        let saved = load(&save(&config));
        assert!(saved.sandbox);
        let error = saved.clone().without_device_lists().inherit(saved).unwrap_err();
        assert!(error.to_string().ends_with("file descriptors; give them again"), "{error}");
    }
}

#[test]
fn the_longest_cache_timeout_can_be_restored() {
    let share = Share::tagged(".", "tag").cache_timeout(Duration::MAX);
    let saved = load(&save(&VmConfig { shares: vec![share], ..Default::default() }));
    assert!(saved.shares[0].timeout > Some(Duration::MAX / 2));
}
