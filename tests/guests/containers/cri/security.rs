//! Containers of one pod with different security contexts.

use std::os::unix::fs::MetadataExt;

use ringlet_test_cri::messages::{Device, Int64Value};
use ringlet_test_cri::volumes::writable;
use ringlet_test_cri::{Handler, Node, Pod};

use super::{Plan, exec, run_pod, run_to_end, start_ready, values};
use crate::support::*;

const CAP_SYS_ADMIN: u64 = 1 << 21;

pub fn security_contexts_apply(guest: &Guest) {
    Plan::new(include_str!("security.sh")).run(guest, &[check_restricted, check_privileged]);
}

fn check_restricted(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    // What the kubelet does for `fsGroup: 7`.
    let volume = pod.volumes.empty_dir("data");
    host(&format!("chown 0:7 {volume}; chmod 2770 {volume}"));
    let mut config = pod.container("restricted", "idle");
    config.mounts.push(writable(&volume, "/data"));
    let context = &mut config.linux.security_context;
    context.run_as_user.value = 1000;
    context.run_as_group = Some(Int64Value { value: 1001 });
    context.supplemental_groups = vec![7];
    context.capabilities.drop_capabilities = vec!["ALL".into()];
    context.capabilities.add_capabilities = vec!["NET_BIND_SERVICE".into()];
    context.readonly_rootfs = true;
    context.no_new_privs = true;
    let container = start_ready(&pod, config);

    // The container's first process, and one of `exec`.
    for process in ["1", "self"] {
        values(&container, &format!("report_identity {process}")).assert(&[
            ("Uid", "1000 1000 1000 1000"),
            ("Gid", "1001 1001 1001 1001"),
            ("Groups", "7 1001"),
            ("CapEff", "0000000000000000"),
            ("CapBnd", "0000000000000400"),
            ("NoNewPrivs", "1"),
            ("Seccomp", "2"),
        ]);
    }
    values(&container, "try_privileges").assert(&[("write_to_root", "no"), ("mount", "no")]);
    exec(&container, "write /data/made made");
    let made = std::fs::metadata(format!("{volume}/made")).unwrap();
    assert_eq!((made.uid(), made.gid()), (1000, 7));
    pod.remove();
}

/// A privileged container gives its neighbor nothing.
fn check_privileged(_: &mut Node, handler: Handler) {
    let mut pod = Pod::new(handler, "box", 2);
    pod.config.linux.security_context.privileged = true;
    pod.run();
    let mut config = pod.container("privileged", "report_everything");
    config.linux.security_context.privileged = true;
    // With the manual's settings, Ringlet's containers have only the devices that they ask for.
    let [container_path, host_path, permissions] =
        ["/dev/kmsg", "/dev/kmsg", "r"].map(String::from);
    config.devices.push(Device { container_path, host_path, permissions });
    let privileged = run_to_end(&pod, config);
    assert_ne!(u64::from_str_radix(&privileged["CapEff"], 16).unwrap() & CAP_SYS_ADMIN, 0);
    privileged.assert(&[
        ("Seccomp", "0"),
        ("mount", "yes"),
        ("set_sysctl", "yes"),
        ("add_address", "yes"),
        ("open_kernel_log", "yes"),
        ("read_masked_file", "yes"),
        ("fix_addresses", "yes"),
    ]);
    run_to_end(&pod, pod.container("ordinary", "report_everything")).assert(&[
        ("Uid", "0 0 0 0"),
        ("CapEff", "00000000a80425fb"),
        ("NoNewPrivs", "0"),
        ("Seccomp", "2"),
        ("write_to_root", "yes"),
        ("mount", "no"),
        ("set_sysctl", "no"),
        ("add_address", "no"),
        ("open_kernel_log", "no"),
        ("read_masked_file", "no"),
        ("fix_addresses", "no"),
    ]);
    pod.remove();
}
