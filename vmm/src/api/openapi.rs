//! Generates `docs/openapi.json` from the routes and their types, and tests that it is current.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::bodies::{
    Info, Ping, Plugged, ProtectedPage, ProtectedWrite, RemoveDevice, Resize, ResizeDisk, Restore,
    Snapshot,
};
use super::migration::{MigrationProgress, ReceiveMigration, SendMigration};
use super::routes::{ROOT, Route};
use crate::config::{Disk, Network, Passthrough, Pmem, Share, VmConfig, Vsock};
use crate::kvm::Counters;
use crate::options::generate::{assert_current, enum_values};

/// Each failure's status, name and description.
const FAILURES: [(&str, &str, &str); 4] = [
    ("400", "BadRequest", "A bad body, or the wrong state"),
    ("404", "NotFound", "No VM, or no such device"),
    ("413", "TooLarge", "A body over 1 MiB"),
    ("500", "Failure", "The host can't do it"),
];

/// Returns the `content` of a request or a response.
type Content = fn(&mut SchemaGenerator) -> Value;

fn json<T: JsonSchema>(generator: &mut SchemaGenerator) -> Value {
    let mut schema = generator.subschema_for::<T>().to_value();
    simplify(&mut schema);
    json!({ "application/json": { "schema": schema } })
}

fn text(_: &mut SchemaGenerator) -> Value {
    json!({ "text/plain": { "schema": { "type": "string" } } })
}

/// The bodies of a route's request and of its successful response.
fn bodies(route: Route) -> (Option<Content>, Option<Content>) {
    match route {
        Route::Ping => (None, Some(json::<Ping>)),
        Route::Info => (None, Some(json::<Info>)),
        Route::Counters => (None, Some(json::<Counters>)),
        Route::Metrics => (None, Some(text)),
        Route::ProtectedPages => (None, Some(json::<Vec<ProtectedPage>>)),
        Route::TakeWrites => (None, Some(json::<Vec<ProtectedWrite>>)),
        Route::Create => (Some(json::<VmConfig>), None),
        Route::Snapshot => (Some(json::<Snapshot>), None),
        Route::Restore => (Some(json::<Restore>), None),
        Route::SendMigration => (Some(json::<SendMigration>), None),
        Route::ReceiveMigration => (Some(json::<ReceiveMigration>), None),
        Route::MigrationProgress => (None, Some(json::<MigrationProgress>)),
        Route::Resize => (Some(json::<Resize>), None),
        Route::ResizeDisk => (Some(json::<ResizeDisk>), None),
        Route::RemoveDevice => (Some(json::<RemoveDevice>), None),
        Route::ProtectPage => (Some(json::<ProtectedPage>), None),
        Route::AddDisk => (Some(json::<Disk>), Some(json::<Plugged>)),
        Route::AddFs => (Some(json::<Share>), Some(json::<Plugged>)),
        Route::AddPmem => (Some(json::<Pmem>), Some(json::<Plugged>)),
        Route::AddNet => (Some(json::<Network>), Some(json::<Plugged>)),
        Route::AddVsock => (Some(json::<Vsock>), Some(json::<Plugged>)),
        Route::AddDevice => (Some(json::<Passthrough>), Some(json::<Plugged>)),
        Route::ShutdownVmm
        | Route::Boot
        | Route::Shutdown
        | Route::Reboot
        | Route::Delete
        | Route::PowerButton
        | Route::CancelMigration
        | Route::Pause
        | Route::Resume => (None, None),
    }
}

fn operation(route: Route, generator: &mut SchemaGenerator) -> Value {
    let (request, response) = bodies(route);
    let mut operation = json!({ "operationId": route.name(), "summary": route.summary() });
    let mut responses = match response {
        Some(content) => json!({ "200": { "description": "Done", "content": content(generator) } }),
        None => json!({ "204": { "description": "Done" } }),
    };
    if let Some(content) = request {
        operation["requestBody"] = json!({ "required": true, "content": content(generator) });
    }
    if route.name().starts_with("vm.add-") {
        responses["204"] = json!({ "description": "Added to a VM that has yet to boot" });
    }
    for (status, name, _) in FAILURES {
        if route.name().starts_with("vm.") && (status != "413" || request.is_some()) {
            responses[status] = json!({ "$ref": format!("#/components/responses/{name}") });
        }
    }
    operation["responses"] = responses;
    operation
}

/// Drops from schemars' output what only Rust or the flags need, and lists each enum plainly.
fn simplify(schema: &mut Value) {
    let choices: Vec<Value> = enum_values(schema).into_iter().map(Into::into).collect();
    let Value::Object(keywords) = schema else { return };
    for keyword in ["x-flag-value", "format", "readOnly", "writeOnly"] {
        keywords.remove(keyword);
    }
    if !choices.is_empty() {
        keywords.remove("oneOf");
        keywords.remove("anyOf");
        keywords.insert("type".into(), "string".into());
        keywords.insert("enum".into(), choices.into());
    }
    if let Some(Value::String(description)) = keywords.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    // An object's default only repeats those of its fields, and the others here say nothing.
    if keywords.get("default").is_some_and(|default| {
        default.is_null() || default.is_array() || default.is_object() || default == ""
    }) {
        keywords.remove("default");
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(inner) = keywords.get_mut(keyword) {
            simplify(inner);
        }
    }
    let required = keywords.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    if let Some(Value::Object(fields)) = keywords.get_mut("properties") {
        fields.retain(|key, _| !key.starts_with('_'));
        for (key, field) in fields {
            simplify(field);
            set_nullable(field, !required.contains(&key.as_str().into()));
        }
    }
}

/// The server takes null for any optional field, and gives null for an empty list.
fn set_nullable(field: &mut Value, is_nullable: bool) {
    let Some(name) = field["type"].as_str().or(field["type"][0].as_str()) else { return };
    field["type"] = if is_nullable { json!([name, "null"]) } else { json!(name) };
    if is_nullable && let Some(Value::Array(choices)) = field.get_mut("enum") {
        choices.push(Value::Null);
    }
}

fn document() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut generator = settings.into_generator();

    let mut paths = Map::new();
    for &route in Route::ALL {
        let method = route.method().as_str().to_lowercase();
        let item = json!({ method: operation(route, &mut generator) });
        paths.insert(format!("/{}", route.name()), item);
    }
    let mut responses = Map::new();
    for (_, name, description) in FAILURES {
        let mut content = json::<Vec<String>>(&mut generator);
        content["application/json"]["schema"]["description"] = "The chain of causes".into();
        responses.insert(name.into(), json!({ "description": description, "content": content }));
    }
    let mut schemas = generator.take_definitions(true);
    schemas.values_mut().for_each(simplify);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Ringlet",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "The API of `ringlet vm --api-socket`, on a Unix socket.",
            "license": { "name": "Apache-2.0", "identifier": "Apache-2.0" },
        },
        "servers": [{ "url": format!("http://localhost{}", ROOT.trim_end_matches('/')) }],
        "paths": paths,
        "components": { "responses": responses, "schemas": schemas },
    })
}

/// Like serde_json's pretty printer, but a value that fits on one line stays on one.
fn print(value: &Value, depth: usize) -> String {
    let (brackets, members): (_, Vec<_>) = match value {
        Value::Array(items) => {
            (["[", "]"], items.iter().map(|item| print(item, depth + 1)).collect())
        }
        Value::Object(fields) => {
            let member = |(key, value)| format!("{}: {}", json!(key), print(value, depth + 1));
            (["{", "}"], fields.iter().map(member).collect())
        }
        scalar => return scalar.to_string(),
    };
    let [open, close] = brackets;
    let line = format!("{open}{}{close}", members.join(", "));
    if line.len() + 2 * depth <= 100 && !line.contains('\n') {
        return line;
    }
    let indent = "  ".repeat(depth);
    format!("{open}\n{indent}  {}\n{indent}{close}", members.join(&format!(",\n{indent}  ")))
}

#[test]
fn generated_openapi_file_is_current() {
    assert_current("../docs/openapi.json", &(print(&document(), 0) + "\n"));
}
