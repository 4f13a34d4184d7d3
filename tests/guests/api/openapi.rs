//! Checks a real server's requests and responses against `docs/openapi.json`.

use std::collections::BTreeSet;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, thread};

use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use super::lifecycle::{start_empty, vm_config};
use crate::migration::Receiver;
use crate::network::make_tap;
use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    the_file_describes_the_server {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, arm: No,
    }
}

struct Api {
    file: Value,
    /// The routes that have succeeded.
    seen: BTreeSet<String>,
}

struct Response {
    status: String,
    content_type: Option<String>,
    /// A body that isn't JSON is a string here.
    body: Value,
}

fn send(method: &str, route: &str, body: &Value) -> Response {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let request =
        format!("{method} /api/v1{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let response = exchange(&UnixStream::connect("api").unwrap(), request.as_bytes());
    let (head, body) = text(&response).split_once("\r\n\r\n").unwrap();
    let content_type = head.lines().find_map(|line| line.strip_prefix("Content-Type: "));
    Response {
        status: head.split(' ').nth(1).unwrap().into(),
        content_type: content_type.map(|value| value.split(';').next().unwrap().into()),
        body: serde_json::from_str(body).unwrap_or(body.into()),
    }
}

fn keys(object: &Value) -> BTreeSet<String> {
    object.as_object().into_iter().flatten().map(|(key, _)| key.clone()).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The names that follow `introduction` in an error.
fn listed(error: &Value, introduction: &str) -> BTreeSet<String> {
    let Some((_, list)) = error[0].as_str().unwrap().split_once(introduction) else {
        panic!("{error}");
    };
    list.split(", ").map(Into::into).collect()
}

impl Api {
    /// Follows a `$ref`.
    fn resolve<'a>(&'a self, part: &'a Value) -> &'a Value {
        match part["$ref"].as_str() {
            Some(reference) => self.file.pointer(&reference[1..]).unwrap(),
            None => part,
        }
    }

    /// Stricter than JSON Schema: a field that the schema doesn't list is an error.
    fn check(&self, value: &Value, schema: &Value) {
        let schema = self.resolve(schema);
        if let Some(choices) = schema["anyOf"].as_array() {
            return self.check(value, &choices[usize::from(value.is_null())]);
        }
        let types: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(number) if number.is_f64() => &["number"],
            Value::Number(_) => &["integer", "number"],
            Value::String(_) => &["string"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        let mut allowed_types = items(&schema["type"]).chain([&schema["type"]]);
        let has_type = allowed_types.any(|allowed| types.iter().any(|name| allowed == name));
        let is_choice =
            schema["enum"].is_null() || items(&schema["enum"]).any(|item| item == value);
        assert!(has_type && is_choice, "{value} against {schema}");
        for name in items(&schema["required"]).filter(|_| value.is_object()) {
            assert!(value.get(name.as_str().unwrap()).is_some(), "{value} lacks {name}");
        }
        for item in items(value) {
            self.check(item, &schema["items"]);
        }
        for (name, field) in value.as_object().into_iter().flatten() {
            let inner = schema["properties"].get(name).or(schema.get("additionalProperties"));
            self.check(field, inner.unwrap_or_else(|| panic!("{name} is not in {schema}")));
        }
    }

    /// Expects a `status` that the file lists for the route, with the body that the file describes.
    #[track_caller]
    fn call(&mut self, route: &str, body: Value, status: u16) -> Value {
        let (method, operation) =
            self.file["paths"][route].as_object().unwrap().iter().next().unwrap();
        let response = send(&method.to_uppercase(), route, &body);
        assert_eq!(response.status, status.to_string(), "{route}: {}", response.body);
        let described = operation["responses"].get(&response.status).expect("the status is listed");
        let content = &self.resolve(described)["content"];
        assert_eq!(keys(content), BTreeSet::from_iter(response.content_type.clone()));
        if let Some(content_type) = &response.content_type {
            self.check(&response.body, &content[content_type]["schema"]);
        }
        if status < 300 {
            match operation.pointer("/requestBody/content/application~1json/schema") {
                Some(schema) => self.check(&body, schema),
                None => assert_eq!(body, Value::Null),
            }
            self.seen.insert(route.into());
        }
        response.body
    }
}

fn the_file_describes_the_server(guest: &Guest) {
    let file = serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
    let mut api = Api { file, seen: BTreeSet::new() };
    let mut vm = start_empty(guest, "");
    let unknown = send("GET", "/unknown", &Value::Null).body;
    let routes: BTreeSet<_> =
        listed(&unknown, " are ").iter().map(|name| format!("/{name}")).collect();
    assert_eq!(routes, keys(&api.file["paths"]));

    // The error for an unknown field lists all the fields that the server knows.
    let odd = json!({ "odd": 1 });
    let whole = api.file["components"]["schemas"]["VmConfig"].clone();
    assert_eq!(
        listed(&api.call("/vm.create", odd.clone(), 400), "fields are "),
        keys(&whole["properties"])
    );
    for (part, schema) in whole["properties"].as_object().unwrap() {
        let (schema, value) = match schema.get("items") {
            Some(item) => (item, json!([odd])),
            None => (schema.pointer("/anyOf/0").unwrap_or(schema), odd.clone()),
        };
        let described = keys(&api.resolve(schema)["properties"]);
        let error = api.call("/vm.create", json!({ part: value }), 400);
        if schema["type"][0] != "boolean" {
            assert_eq!(listed(&error, "fields are "), described);
        }
    }

    host("truncate -s 2M disk pmem; mkdir shared");
    make_tap("");
    let nothing = || Value::Null;
    let mut config = vm_config(guest);
    config["balloon"] = json!({ "size": 0 });
    config["cpus"]["affinity"] = json!([{ "vcpu": 0, "host_cpus": [0] }]);
    api.call("/vmm.ping", nothing(), 200);
    api.call("/vm.info", nothing(), 404);
    api.call("/vm.create", config, 204);
    api.call("/vm.pause", nothing(), 400);
    api.call("/vm.add-disk", json!({ "path": "disk" }), 204);
    api.call("/vm.add-device", json!({ "path": "/sys/bus/pci/devices/none", "id": "card" }), 204);
    api.call("/vm.info", nothing(), 200);
    api.call("/vm.remove-device", json!({ "id": "card" }), 204);
    api.call("/vm.boot", nothing(), 204);
    vm.expect("ready\n");
    api.call("/vm.add-disk", json!({ "path": "missing" }), 500);
    api.call("/vm.add-pmem", json!({ "file": "pmem", "size": 2 << 20 }), 200);
    api.call(
        "/vm.add-fs",
        json!({ "tag": "a", "path": "shared", "timeout": 0.5, "dax": 16 << 20 }),
        200,
    );
    api.call("/vm.add-net", json!({ "tap": "tap0", "mtu": 1400 }), 200);
    api.call("/vm.add-vsock", json!({ "cid": 3, "socket": "vsock" }), 200);
    api.call("/vm.resize", json!({ "desired_balloon": 1 << 20 }), 204);
    api.call("/vm.resize-disk", json!({ "id": "_disk0", "desired_size": 4 << 20 }), 204);
    api.call("/vm.protect-page", json!({ "address": 0, "map": 0x100, "on_write": "pause" }), 204);
    // Before a reset, Linux writes the BIOS's warm-reset flag at 0x472.
    vm.say("reboot -f\n");
    eventually("the guest has written", || {
        api.call("/vm.take-writes", nothing(), 200) != json!([])
    });
    for route in ["/vm.counters", "/vm.metrics", "/vm.protected-pages"] {
        api.call(route, nothing(), 200);
    }
    let config = api.call("/vm.info", nothing(), 200)["config"].clone();
    api.call("/vm.reboot", nothing(), 204);
    vm.expect("ready\n");
    api.call("/vm.remove-device", json!({ "id": "_net0" }), 204);
    api.call("/vm.remove-device", json!({ "id": "_net0" }), 404);
    api.call("/vm.pause", nothing(), 204);
    api.call("/vm.snapshot", json!({ "destination_url": "file://saved" }), 204);
    for route in ["/vm.resume", "/vm.power-button", "/vm.shutdown", "/vm.delete"] {
        api.call(route, nothing(), 204);
    }
    api.call("/vm.create", config.clone(), 204);
    assert_eq!(api.call("/vm.info", nothing(), 200)["config"], config);
    api.call("/vm.delete", nothing(), 204);
    api.call("/vm.restore", json!({ "source_url": "file://saved", "resume": true }), 204);
    let vm = migrate_away_and_back(guest, &mut api, vm);
    api.call("/vmm.shutdown", nothing(), 204);
    assert_eq!(api.seen, routes);
    vm.finish();
}

fn migrate_away_and_back(guest: &Guest, api: &mut Api, vm: Session) -> Session {
    let silent_receiver = UnixListener::bind("silent").unwrap();
    let mut request =
        guest.ringlet("ctl --api-socket api send-migration unix:silent").spawn().unwrap();
    let _connection = silent_receiver.accept().unwrap();
    api.call("/vm.migration-progress", Value::Null, 200);
    api.call("/vm.cancel-migration", Value::Null, 204);
    assert!(!request.wait().unwrap().success());

    let _away = Receiver::start(guest, "", "unix:link");
    let body = json!({
        "destination_url": "unix:link", "local": true, "downtime_ms": 300, "timeout_s": 3600,
        "timeout_strategy": "Cancel", "tls_dir": null,
    });
    api.call("/vm.send-migration", body, 204);
    vm.finish_with_log();
    let vm = start_empty(guest, "");
    let mut request = guest.ringlet("ctl --api-socket api0 send-migration unix:back,local=on");
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the receiver listens", || fs::exists("back").unwrap());
            request.ok()
        });
        api.call("/vm.receive-migration", json!({ "receiver_url": "unix:back" }), 204);
    });
    vm
}
