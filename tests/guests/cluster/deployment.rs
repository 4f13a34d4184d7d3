//! A Deployment behind a Service, while it is scaled and updated, and while its nodes go away.

use std::collections::BTreeSet;

use serde_json::Value;

use super::kubectl::{exec, field, get, is_ready, kubectl};
use super::node::Node;
use super::{Runtime, fetch, wait_until};
use crate::support::*;

/// The Service's port on each node, in `deployment.yaml`.
const NODE_PORT: u16 = 30080;

#[derive(Debug)]
struct Pod {
    name: String,
    uid: String,
    node: String,
    address: String,
    /// What its server answers.
    page: String,
}

pub fn check(runtime: Runtime, mut nodes: [Node; 2]) {
    runtime.apply(include_str!("deployment.yaml"));
    let pods = wait_for_pods(2, "one");
    assert_eq!(nodes_of(&pods), ["cgroupfs", "systemd"]);
    check_service(&pods, &mut nodes);
    check_traffic_between(&pods);
    check_kernels(runtime, &pods, &nodes);
    check_cgroups(runtime, &pods, &mut nodes);

    for replicas in [3, 2] {
        kubectl(&format!("scale deployment web --replicas {replicas}")).ok();
        check_service(&wait_for_pods(replicas, "one"), &mut nodes);
    }

    kubectl("set env deployment/web --containers init VERSION=two").ok();
    let pods = wait_for_pods(2, "two");
    assert_eq!(nodes_of(&pods), ["cgroupfs", "systemd"]);
    check_service(&pods, &mut nodes);

    kubectl("drain systemd --delete-emptydir-data").ok();
    let pods = wait_for_pods(2, "two");
    assert_eq!(nodes_of(&pods), ["cgroupfs", "cgroupfs"]);
    check_service(&pods, &mut nodes);
    let [mut drained, other] = nodes;
    drained.wait_until_nothing_is_left();
    kubectl("uncordon systemd").ok();

    other.kill();
    wait_until("the node counts as dead", || !is_ready(&get("node cgroupfs")));
    // The dead node's pods stay listed, since it never confirms their end.
    wait_until("the dead node's pods are evicted", || {
        live_pods().iter().all(|pod| pod["spec"]["nodeName"] != "cgroupfs")
    });
    let pods = wait_for_pods(2, "two");
    assert_eq!(nodes_of(&pods), ["systemd", "systemd"]);
    check_service(&pods, &mut [drained]);
}

/// The Deployment's pods, without those that are being deleted.
fn live_pods() -> Vec<Value> {
    let mut pods = get("pods --selector app=web")["items"].as_array().unwrap().clone();
    pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    pods
}

/// Waits until the Deployment has just `count` pods, all ready and of this version.
fn wait_for_pods(count: usize, version: &str) -> Vec<Pod> {
    let mut pods = Vec::new();
    wait_until(&format!("{count} pods of version {version} are ready"), || {
        pods = live_pods();
        let has_version = |pod| field(pod, "/spec/initContainers/0/env/0/value") == version;
        pods.len() == count && pods.iter().all(|pod| is_ready(pod) && has_version(pod))
    });
    let describe = |pod: &Value| {
        // Kubernetes would hide a crash by starting the container again.
        for list in ["initContainerStatuses", "containerStatuses"] {
            for status in pod["status"][list].as_array().unwrap() {
                assert_eq!(status["restartCount"], 0, "{status:#}");
            }
        }
        let name = field(pod, "/metadata/name");
        Pod {
            uid: field(pod, "/metadata/uid"),
            node: field(pod, "/spec/nodeName"),
            address: field(pod, "/status/podIP"),
            page: format!("{name} {version}"),
            name,
        }
    };
    pods.iter().map(describe).collect()
}

fn nodes_of(pods: &[Pod]) -> Vec<&str> {
    let mut nodes = Vec::from_iter(pods.iter().map(|pod| pod.node.as_str()));
    nodes.sort();
    nodes
}

/// Through each node, every request is answered, and every pod answers some.
fn check_service(pods: &[Pod], nodes: &mut [Node]) {
    let addresses = BTreeSet::from_iter(pods.iter().map(|pod| pod.address.as_str()));
    let pages = BTreeSet::from_iter(pods.iter().map(|pod| format!("{}\n", pod.page)));
    for node in nodes {
        wait_until(&format!("the node {} forwards to {addresses:?}", node.name), || {
            BTreeSet::from_iter(node.run("list_endpoints").lines()) == addresses
        });
        let url = format!("http://{}:{NODE_PORT}", node.address());
        let mut answers = BTreeSet::new();
        // The Service picks a pod at random.
        for _ in 0..100 {
            answers.insert(fetch(&url));
            if answers.len() == pages.len() {
                break;
            }
        }
        assert_eq!(answers, pages);
    }
}

/// Each of two pods reaches itself, the other pod on the other node, and both through the Service.
fn check_traffic_between(pods: &[Pod]) {
    let service = field(&get("service web"), "/spec/clusterIP");
    let mut pages = [&*pods[0].page, &*pods[1].page];
    pages.sort();
    for (pod, other) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
        let line = format!("report_network {} {service}", other.address);
        exec(&pod.name, "sidecar", &line).values().assert(&[
            ("own_server", &pod.page),
            ("other_pod", &other.page),
            ("service", &pages.join("\n")),
        ]);
    }
}

/// A pod's containers share a kernel. Only under runc is it the node's.
fn check_kernels(runtime: Runtime, pods: &[Pod], nodes: &[Node]) {
    for pod in pods {
        let [server, sidecar] = ["server", "sidecar"].map(|container| {
            exec(&pod.name, container, "cat /proc/sys/kernel/random/boot_id").ok()
        });
        assert_eq!(server, sidecar);
        let node = nodes.iter().find(|node| node.name == pod.node).unwrap();
        assert_eq!(server.trim_end() == node.boot_id(), runtime == Runtime::Runc, "{pod:?}");
    }
}

/// Each pod runs in the cgroup that the kubelet has made for it, under either cgroup driver.
fn check_cgroups(runtime: Runtime, pods: &[Pod], nodes: &mut [Node]) {
    const CONTAINERS_MIB: u64 = 2 * 64;
    let overhead = field(&get("runtimeclass ringlet"), "/overhead/podFixed/memory");
    let overhead_mib = match runtime {
        Runtime::Runc => 0,
        Runtime::Ringlet => overhead.strip_suffix("Mi").unwrap().parse().unwrap(),
    };
    for pod in pods {
        let node = nodes.iter_mut().find(|node| node.name == pod.node).unwrap();
        let cgroup = node.pod_cgroup(&pod.uid);
        cgroup.assert(&[("populated", "1")]);
        assert_eq!(cgroup.number("memory_limit"), (CONTAINERS_MIB + overhead_mib) << 20);
    }
}
