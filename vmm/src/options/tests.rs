use std::path::Path;

use serde_json::{Value, json};

use super::*;
use crate::config::CpuConfig;
use crate::vm::VmBuilder;

#[test]
fn a_value_may_hold_commas_in_quotes_and_any_other_character() {
    for (text, path) in [
        ("readonly=on,path=a=b.img,", "a=b.img"),
        (r#"path="a,b.img",readonly=on"#, "a,b.img"),
        ("path=it's [1.img,readonly=on", "it's [1.img"),
    ] {
        let disk: Disk = text.parse().unwrap();
        assert_eq!((disk.path.as_deref(), disk.read_only), (Some(Path::new(path)), true));
    }
}

#[test]
fn a_bad_list_is_refused_by_its_key() {
    for (text, start) in [
        ("readonly=on", "`path=` is missing"),
        ("path=a,path=b", "`path` is given twice"),
        (r#"path="a"#, "a double quote is not closed"),
        ("path=a,typo=on", "`typo` is not supported; the options are path, readonly, "),
        (
            "path=a,iommu=on",
            "`iommu` is not supported with this value, since Ringlet has no virtual",
        ),
        ("path=a,bw_refill_time=5", "rate_limiter_config: bandwidth: `size=` is missing"),
        ("path=a,vhost_socket=s", "`vhost_socket` is not supported"),
        ("path=a,num_queues=many", "num_queues: `many` is not a whole number"),
    ] {
        let error = text.parse::<Disk>().unwrap_err().to_string();
        assert!(error.starts_with(start), "{text}: {error}");
    }
}

#[test]
fn an_affinity_has_lists_and_ranges() {
    let cpus: CpuConfig = parse("affinity=[1@[3, 6-8], 0@[2]],boot=2").unwrap();
    assert_eq!(cpus.count, 2);
    assert_eq!(cpus.affinity, [(0, vec![2]), (1, vec![3, 6, 7, 8])].into());
    for bad in ["[]", "0@[1]", "[0@1]", "[0@[]]", "[0@[2-1]]", "[0@[1]", "[0@[1],0@[2]]"] {
        assert!(parse::<CpuConfig>(&format!("affinity={bad}")).is_err(), "{bad}");
    }
}

#[test]
fn users_can_neither_set_nor_see_the_keys_of_snapshots() {
    let errors = [
        "tap=a,_user=on".parse::<Network>().unwrap_err(),
        VmBuilder::from_json(json!({ "_root": "host" })).unwrap_err(),
        VmBuilder::from_json(json!({ "fs": [{ "path": "/", "_mount_point": "/a" }] })).unwrap_err(),
    ];
    for error in errors {
        let error = error.to_string();
        let (_, known) = error.split_once("is not supported;").expect(&error);
        assert!(!known.contains(" _"), "{error}");
    }
    let builder = VmBuilder::default().share(Share::new("/", "/a")).network(Network::user());
    let json = builder.vsock(Vsock::default()).to_json().to_string();
    assert!(!json.contains("\"_"), "{json}");
}

#[test]
fn json_takes_a_scalar_as_a_flag_spells_it() {
    let json = json!({
        "memory": { "size": "1G", "shared": "on" },
        "fs": [{ "tag": 7, "path": ".", "dax": true, "cache": "None", "num_queues": "2" }],
    });
    let shown = VmBuilder::from_json(json).unwrap().to_json();
    assert_eq!(
        [&shown["memory"]["size"], &shown["memory"]["shared"]],
        [&json!(1 << 30), &json!(true)]
    );
    let share = ["tag", "dax", "cache", "num_queues"].map(|key| &shown["fs"][0][key]);
    assert_eq!(json!(share), json!(["7", 1 << 30, "never", 2]));
}

#[cfg(feature = "cli")]
fn with_flags(config: Value, flags: &str) -> Value {
    use clap::{Args, FromArgMatches};

    let command = VmFlags::augment_args(clap::Command::new("vm").no_binary_name(true));
    let matches = command.try_get_matches_from(flags.split_whitespace()).unwrap();
    let flags = VmFlags::from_arg_matches(&matches).unwrap();
    flags.apply(VmBuilder::from_json(config).unwrap()).unwrap().to_json()
}

#[cfg(feature = "cli")]
#[test]
fn flags_add_devices_and_replace_only_the_values_that_they_give() {
    let pin = |vcpu: u32, cpu: u32| json!({ "vcpu": vcpu, "host_cpus": [cpu] });
    let config = json!({
        "cpus": { "boot_vcpus": 2, "max_vcpus": 2, "halt_poll_ns": 5, "affinity": [pin(0, 0), pin(1, 0)] },
        "memory": { "size": 1 << 30, "hugepages": true, "thp": false },
        "disks": [{ "path": "first" }],
    });
    let flags = "--cpus boot=3,affinity=[1@[7]] --memory hugepages=off --disk path=second";
    let shown = with_flags(config, flags);
    let expected = json!({
        "cpus": { "boot_vcpus": 3, "max_vcpus": 3, "halt_poll_ns": 5, "affinity": [pin(0, 0), pin(1, 7)] },
        "memory": { "size": 1 << 30, "shared": false, "hugepages": false, "thp": true },
    });
    for (object, fields) in expected.as_object().unwrap() {
        for (key, value) in fields.as_object().unwrap() {
            assert_eq!(&shown[object][key], value, "{object}.{key}");
        }
    }
    assert_eq!([&shown["disks"][0]["path"], &shown["disks"][1]["path"]], ["first", "second"]);
}

/// The answer of `vm.info` in Ringlet 0.1.0 is a promise, and `vm.create` takes it again.
#[cfg(feature = "cli")]
#[test]
fn flags_show_in_json_under_cloud_hypervisors_names() {
    let flags = "--disk vhost_user=on,socket=d,id=d --pmem file=p,size=2M,image_type=raw,id=p
        --fs tag=t,path=.,timeout=0.5,uidmap=0:1000:1+1:2000:9,id=f --vsock vhost=on,id=v
        --net tap=t,mac=02-00-00-00-00-AB,offload_csum=off,id=n --serial file=log";
    let shown = with_flags(json!({}), flags);
    let expected = json!({
        "payload": { "kernel": null, "initramfs": null, "cmdline": "" },
        "cpus": { "boot_vcpus": 1, "max_vcpus": 1, "affinity": null, "halt_poll_ns": null },
        "memory": { "size": 512 << 20, "shared": true, "hugepages": false, "thp": true },
        "disks": [{
            "id": "d", "path": null, "vhost_user": true, "vhost_socket": "d", "readonly": false,
            "direct": false, "num_queues": 1, "serial": null, "image_type": null,
        }],
        "pmem": [{
            "id": "p", "file": "p", "size": 2 << 20, "readonly": false, "discard_writes": false,
            "image_type": "Raw",
        }],
        "fs": [{
            "id": "f", "tag": "t", "path": ".", "socket": null, "readonly": false, "num_queues": 1,
            "queue_size": 1024, "cache": null, "dax": null, "timeout": 0.5, "writeback": false,
            "owners": null, "uidmap": "0:1000:1+1:2000:9", "gidmap": null,
        }],
        "net": [{
            "id": "n", "tap": "t", "vhost_user": false, "vhost_socket": null, "mtu": null,
            "mac": "02:00:00:00:00:ab", "num_queues": 2, "queue_size": 256, "vhost": false,
            "offload_csum": false, "offload_tso": false, "offload_ufo": false,
        }],
        "vsock": { "id": "v", "cid": 3, "socket": null, "vhost": true },
        "devices": null,
        "balloon": null,
        "rng": { "src": "/dev/urandom", "enabled": true },
        "serial": { "mode": "File", "file": "log" },
        "console": { "mode": "Tty" },
    });
    assert_contains(&shown, &expected);
    assert_eq!(VmBuilder::from_json(shown.clone()).unwrap().to_json(), shown);
}

/// An object may have gained keys.
#[cfg(feature = "cli")]
fn assert_contains(actual: &Value, expected: &Value) {
    match expected {
        Value::Object(fields) => {
            for (key, value) in fields {
                assert_contains(actual.get(key).expect(key), value);
            }
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().unwrap().len(), items.len());
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual[index], item);
            }
        }
        _ => assert_eq!(actual, expected),
    }
}
