//! Holds `docs/openapi.json` to the server.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::lifecycle::{description, start_empty};
use crate::network::make_tap;
use crate::support::*;

crate::scenarios! {
    the_file_describes_the_server { kernels: [Ringlet], rings: [Packed], host: Any, isolated: true }
}

struct Api {
    file: Value,
    /// The routes that have succeeded.
    seen: BTreeSet<String>,
}

fn send(method: &str, route: &str, body: &Value) -> (String, String, String) {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let request =
        format!("{method} /api/v1{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let reply = exchange(&UnixStream::connect("api").unwrap(), request.as_bytes());
    let (head, body) = text(&reply).split_once("\r\n\r\n").unwrap();
    let kind =
        head.split_once("Content-Type: ").map_or("", |it| it.1.split([';', '\r']).next().unwrap());
    (head[9..12].into(), kind.into(), body.into())
}

fn keys(object: &Value) -> BTreeSet<String> {
    object.as_object().into_iter().flatten().map(|it| it.0.clone()).collect()
}

/// The names that follow `introduction` in an error.
fn listed(error: &Value, introduction: &str) -> BTreeSet<String> {
    let list =
        error[0].as_str().unwrap().split_once(introduction).unwrap_or_else(|| panic!("{error}")).1;
    list.split(", ").map(Into::into).collect()
}

impl Api {
    fn resolve<'a>(&'a self, part: &'a Value) -> &'a Value {
        part["$ref"].as_str().map_or(part, |it| self.file.pointer(&it[1..]).unwrap())
    }

    /// Fields that a schema doesn't list are errors here.
    fn check(&self, value: &Value, schema: &Value) {
        let schema = self.resolve(schema);
        if let Some(choices) = schema["anyOf"].as_array() {
            return self.check(value, &choices[usize::from(value.is_null())]);
        }
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) => {
                if number.is_f64() {
                    "number"
                } else {
                    "integer"
                }
            }
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let is_among =
            |list: &Value, item: &Value| list.as_array().is_some_and(|it| it.contains(item));
        assert!(
            schema["type"] == kind || is_among(&schema["type"], &kind.into()),
            "{value} against {schema}"
        );
        assert!(
            schema["enum"].is_null() || is_among(&schema["enum"], value),
            "{value} against {schema}"
        );
        for name in schema["required"].as_array().into_iter().flatten() {
            assert!(value.get(name.as_str().unwrap()).is_some(), "{value} lacks {name}");
        }
        value.as_array().into_iter().flatten().for_each(|it| self.check(it, &schema["items"]));
        for (name, field) in value.as_object().into_iter().flatten() {
            let inner = schema["properties"].get(name).or(schema.get("additionalProperties"));
            self.check(field, inner.unwrap_or_else(|| panic!("{name} is not in {schema}")));
        }
    }

    /// Expects a `status` that the file lists, with the body that it describes.
    #[track_caller]
    fn call(&mut self, route: &str, body: Value, expected: u16) -> Value {
        let (method, operation) =
            self.file["paths"][route].as_object().unwrap().iter().next().unwrap();
        let (status, kind, reply) = send(&method.to_uppercase(), route, &body);
        assert_eq!(status, expected.to_string(), "{route}: {reply}");
        let response =
            self.resolve(operation["responses"].get(&status).expect("the status is listed"));
        assert_eq!(
            keys(&response["content"]),
            BTreeSet::from_iter(Some(kind.clone()).filter(|it| !it.is_empty()))
        );
        let reply = serde_json::from_str(&reply).unwrap_or(reply.into());
        response["content"].get(kind).inspect(|it| self.check(&reply, &it["schema"]));
        if expected < 300 {
            let schema = operation.pointer("/requestBody/content/application~1json/schema");
            assert_eq!(schema.inspect(|it| self.check(&body, it)).is_none(), body.is_null());
            self.seen.insert(route.into());
        }
        reply
    }
}

fn the_file_describes_the_server(guest: &Guest) {
    let file = serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
    let (mut api, mut vm) = (Api { file, seen: BTreeSet::new() }, start_empty(guest, ""));
    let unknown = serde_json::from_str(&send("GET", "/unknown", &Value::Null).2).unwrap();
    let routes: BTreeSet<_> = listed(&unknown, " are ").iter().map(|it| format!("/{it}")).collect();
    assert_eq!(routes, keys(&api.file["paths"]));

    // Each refusal of a field names all that the server knows.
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
        let mut described = keys(&api.resolve(schema)["properties"]);
        described.retain(|it| !["max_vcpus", "queue_size"].contains(&&**it));
        assert_eq!(
            listed(&api.call("/vm.create", json!({ part: value }), 400), "fields are "),
            described
        );
    }

    host("truncate -s 2M disk pmem; mkdir shared");
    make_tap("");
    let (mut config, nothing) = (description(guest), || Value::Null);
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
    api.call("/vm.protect-page", json!({ "address": 0, "map": 0x100, "on_write": "pause" }), 204);
    // Before it resets, Linux notes the kind at 0x472.
    vm.say("reboot -f\n");
    ringlet_test_driver::daemon::eventually("the guest has written", || {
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
    api.call("/vmm.shutdown", nothing(), 204);
    assert_eq!(api.seen, routes);
    vm.finish();
}
