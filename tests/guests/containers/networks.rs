//! A container's network beside the namespace that an engine has set up. The long form runs the same steps
//! under runc too, which must give the same results.

use std::fs::File;
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use ringlet_test_driver::daemon::eventually;
use rustix::thread::move_into_link_name_space;
use serde_json::json;

use super::bundle::{Bundle, enable_modules, read, run_detached, script_args};
use crate::support::*;

const SH: Script = Script::new(include_str!("networks.sh"));

pub fn the_guest_follows_its_network_namespace(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    enable_modules();
    host(&SH.call("prepare_host"));
    let set = json!(["CAP_NET_RAW"]);
    bundle.spec["process"]["capabilities"] =
        json!({ "bounding": set, "permitted": set, "effective": set });
    bundle.spec["linux"]["namespaces"][4]["path"] = "/run/netns/pod".into();
    bundle.save("serve");
    check(&bundle);
    if guest.long {
        bundle.use_runc();
        check(&bundle);
    }
}

fn check(bundle: &Bundle) {
    host(&SH.call("make_network"));
    run_detached(bundle.oci("run --detach box"));
    eventually("the servers run", || read("output") == "ready\n");
    let in_container = |function: &str| bundle.oci("exec box").args(script_args(function)).ok();
    let is_followed = || {
        let wanted = host(&SH.call("describe_namespace"));
        eventually("the container has the namespace's network", || {
            let found = in_container("describe_network");
            eprintln!("{found}\nshould be\n{wanted}");
            found == wanted
        });
        wanted
    };
    let described = is_followed();
    for setting in ["onlink", "metric 77", "blackhole", "PERMANENT", "lookup 7", "fd00:9::2"] {
        assert!(described.contains(setting), "{described}");
    }
    in_container("reach_first_network");
    check_loopback();

    host(&SH.call("add_second_network"));
    assert!(is_followed().contains("later"));
    in_container("reach_second_network");
    host(&SH.call("remove_settings"));
    assert!(!is_followed().contains("later"));

    bundle.oci("delete --force box").ok();
    bundle.assert_no_containers();
    // The namespace's own interface answers again.
    host("busybox ping -c 1 10.9.0.2; ip link delete veth0; ip netns delete pod");
}

/// Connects from inside the namespace, as a port forward does.
fn check_loopback() {
    let in_namespace = || {
        move_into_link_name_space(File::open("/run/netns/pod").unwrap().as_fd(), None).unwrap();
        let data = noise(300_000);
        for address in ["127.0.0.1:7001", "10.9.0.2:7002"] {
            assert!(exchange(&TcpStream::connect(address).unwrap(), &data) == data, "{address}");
        }
        // Either the connection or its first read fails.
        let closed = TcpStream::connect("127.0.0.1:7009");
        assert!(closed.and_then(|stream| stream.peek(&mut [0])).is_err());

        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect("10.9.0.2:7003").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        for datagram in [&data[..1000], &data[..3]] {
            socket.send(datagram).unwrap();
            let mut reply = [0; 2000];
            let len = socket.recv(&mut reply).unwrap();
            assert!(&reply[..len] == datagram);
        }
    };
    thread::spawn(in_namespace).join().unwrap();
}
