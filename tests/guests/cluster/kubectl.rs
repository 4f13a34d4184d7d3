//! kubectl, as the cluster's administrator.

use std::process::Command;

use serde_json::Value;

use super::{FETCHED, with_patience};
use crate::support::*;

/// kubectl with the words of `line`.
pub fn kubectl(line: &str) -> Command {
    let mut command = with_patience(&format!("{FETCHED}/bin/kubectl"));
    command.args(line.split_whitespace());
    // The user's own clusters, preferences and proxies have no part in this.
    command.env_clear().env("PATH", "/usr/bin").env("HOME", ".").env("KUBECONFIG", "kubeconfig");
    command
}

/// The object or the list that `kubectl get` finds.
#[track_caller]
pub fn get(what: &str) -> Value {
    serde_json::from_str(&kubectl(&format!("get {what} --output json")).ok()).unwrap()
}

/// The string at a JSON pointer.
#[track_caller]
pub fn field(object: &Value, pointer: &str) -> String {
    let value = object.pointer(pointer).and_then(Value::as_str);
    value.unwrap_or_else(|| panic!("no {pointer} in {object:#}")).into()
}

/// Whether a pod or a node says that it is ready.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// Runs a program, or a function of `containers.sh`, in a container.
pub fn exec(pod: &str, container: &str, line: &str) -> Command {
    eprintln!("in {pod}/{container}: {line}");
    kubectl(&format!("exec {pod} --container {container} -- sh -e /containers.sh {line}"))
}
