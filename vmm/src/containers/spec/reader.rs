//! Reads OCI JSON without dropping any setting silently.
//!
//! The parsed value is serialized again and compared with the input. A field that didn't survive is an
//! error if it restricts the container, and a warning otherwise.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::containers::error::warn_ignored;

const MAX_FILE_LEN: u64 = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';
/// An unsupported field counts as a restriction if its path begins or ends with one of these strings.
const RESTRICTIONS: [&str; 10] = [
    "hooks.startContainer",
    "linux.intelRdt",
    "linux.memoryPolicy",
    "linux.resources.",
    "linux.seccomp.",
    "process.execCPUAffinity",
    "process.ioPriority",
    "process.scheduler",
    "].gidMappings",
    "].uidMappings",
];
/// Exceptions to [`RESTRICTIONS`]. Each asks for what a VM does anyway, or only lifts a restriction.
const HARMLESS: [&str; 6] = [
    "linux.resources.memory.checkBeforeUpdate",
    "linux.resources.memory.disableOOMKiller",
    "linux.resources.memory.swappiness",
    "linux.resources.memory.useHierarchy",
    "linux.seccomp.listenerMetadata",
    "linux.seccomp.listenerPath",
];

/// Reads a file that holds the field `field_path` of `config.json`, or all of it if that is empty.
pub fn read<T: DeserializeOwned + Serialize>(path: &Path, field_path: &str) -> Result<T> {
    let read = || {
        let mut json = Vec::new();
        File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut json)?;
        ensure!(json.len() as u64 <= MAX_FILE_LEN, "it has more than 16 MiB");
        parse(&json, field_path)
    };
    read().with_context(|| format!("can't use {}", path.display()))
}

pub fn parse<T: DeserializeOwned + Serialize>(json: &[u8], field_path: &str) -> Result<T> {
    let mut input =
        serde_json::from_str(str::from_utf8(json)?.trim_start_matches(BYTE_ORDER_MARK))?;
    remove_nulls(&mut input);
    let parsed = T::deserialize(&input)?;

    let mut dropped = Vec::new();
    find_dropped_fields(&input, &serde_json::to_value(&parsed)?, field_path, &mut dropped);
    let (refused, ignored): (Vec<_>, Vec<_>) =
        dropped.into_iter().partition(|field| is_restriction(field));
    ensure!(
        refused.is_empty(),
        "ringlet-oci can't enforce {}; leave that out, or use another runtime",
        refused.join(", ")
    );
    if !ignored.is_empty() {
        warn_ignored(ignored.join(", "), "ringlet-oci has no such feature");
    }
    Ok(parsed)
}

fn is_restriction(field: &str) -> bool {
    let matches = |pattern: &&str| field.starts_with(pattern) || field.ends_with(pattern);
    RESTRICTIONS.iter().any(matches) && !HARMLESS.contains(&field)
}

/// Engines written in Go encode an empty list as `null`.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// Whether a value asks for nothing, as Go's zero values and the limit -1 do.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_unset),
        Value::Array(items) => items.is_empty(),
        _ => *value == false || *value == "" || *value == 0 || *value == -1,
    }
}

fn find_dropped_fields(input: &Value, parsed: &Value, path: &str, dropped: &mut Vec<String>) {
    match input {
        Value::Object(fields) => {
            for (name, value) in fields.iter().filter(|(_, value)| !is_unset(value)) {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                match parsed.get(name) {
                    Some(parsed) => find_dropped_fields(value, parsed, &path, dropped),
                    None => dropped.push(path),
                }
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                find_dropped_fields(item, &parsed[index], &format!("{path}[{index}]"), dropped);
            }
        }
        _ => {}
    }
}
