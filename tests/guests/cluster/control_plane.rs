//! etcd, the API server, the scheduler and the controller manager.

use std::process::Command;

use ringlet_test_driver::daemon::Daemon;

use super::kubectl::kubectl;
use super::logs::Logs;
use super::{FETCHED, wait_until};
use crate::support::*;

const SH: Script = Script::new(include_str!("control_plane.sh"));
/// The API server's address on the nodes' network.
const ADDRESS: &str = "10.10.0.254";

/// Leaves a `kubeconfig` in the case's directory.
pub fn start(logs: &Logs) -> Vec<Daemon> {
    host(&SH.call(&format!("make_network {ADDRESS}; make_credentials {ADDRESS}")));
    let spawn = |program: &str, flags: &str| {
        let mut command = Command::new(format!("{FETCHED}/bin/{program}"));
        command.args(flags.split_whitespace()).env_clear().stderr(logs.create(program));
        Daemon::spawn(command)
    };
    let api_flags = format!(
        "--etcd-servers http://127.0.0.1:2379 --bind-address {ADDRESS} --advertise-address {ADDRESS}
        --tls-cert-file certificate.pem --tls-private-key-file key.pem --token-auth-file tokens.csv
        --service-account-issuer https://{ADDRESS} --service-account-key-file key.pem
        --service-account-signing-key-file key.pem --service-cluster-ip-range 10.96.0.0/24
        --authorization-mode RBAC --kubelet-preferred-address-types InternalIP"
    );
    let mut daemons = vec![spawn("etcd", "--data-dir etcd"), spawn("kube-apiserver", &api_flags)];
    wait_until("the API server is ready", || succeeds("get --raw /readyz", &mut daemons));

    let client_flags = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
    // The grace period is long, so that a node that is only slow doesn't count as dead.
    let controller_flags = format!(
        "{client_flags} --root-ca-file certificate.pem --service-account-private-key-file key.pem
        --node-monitor-grace-period 90s --flex-volume-plugin-dir volume-plugins"
    );
    daemons.push(spawn("kube-scheduler", client_flags));
    daemons.push(spawn("kube-controller-manager", &controller_flags));
    wait_until("pods have an account", || succeeds("get serviceaccount default", &mut daemons));
    daemons
}

/// Whether kubectl succeeds. It never would if a daemon had ended.
fn succeeds(line: &str, daemons: &mut [Daemon]) -> bool {
    for daemon in daemons {
        assert_eq!(daemon.child.try_wait().unwrap(), None, "a part of the control plane ended");
    }
    kubectl(line).feed(b"").status.success()
}
