//! Generates the files in `help/` from the config's types, and tests that they are current.

use std::path::Path;
use std::{env, fs};

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cloud_hypervisor::{RATE_LIMIT_KEYS, flag_value};
use super::deserializer::{Syntax, from_flag};
use crate::config::{
    Balloon, CpuConfig, Disk, MemoryConfig, Network, Passthrough, Platform, Pmem, RateLimitGroup,
    RngConfig, Share, TokenBucket, Vsock, VsockForward,
};

/// The width of a key with its value, and that of a description. clap indents both by 10.
const KEY_WIDTH: usize = 26;
const TEXT_WIDTH: usize = 60;
/// Ends the descriptions of the fields that Cloud Hypervisor lacks, which only the API's users need.
const OWN_FIELD: &str = " Ringlet's own.";

/// Fails if the file at `path`, relative to this crate, lacks these `contents`. With
/// `RINGLET_GENERATE=1` in the environment, writes the file instead.
pub fn assert_current(path: &str, contents: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if env::var_os("RINGLET_GENERATE").is_some() {
        fs::write(&path, contents).unwrap();
    }
    let is_current = fs::read_to_string(&path).unwrap() == contents;
    assert!(is_current, "{} is out of date; run `make generate`", path.display());
}

/// The values of an enum, which schemars lists in one of three ways.
pub fn enum_values(schema: &Value) -> Vec<&str> {
    let mut values = Vec::from_iter(schema["const"].as_str());
    values.extend(items(&schema["enum"]).flat_map(Value::as_str));
    values.extend(items(&schema["oneOf"]).chain(items(&schema["anyOf"])).flat_map(enum_values));
    values
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The keys that the parser takes, in order. It lists them when it refuses a key.
fn accepted_keys<T: DeserializeOwned>(syntax: Syntax) -> Vec<String> {
    let error = from_flag::<T>("?", syntax, Default::default()).err().unwrap().to_string();
    error.split_once("the options are ").unwrap().1.split(", ").map(Into::into).collect()
}

fn placeholder(key: &str, schema: &Value) -> String {
    let has_type =
        |name: &str| schema["type"] == name || items(&schema["type"]).any(|other| other == name);
    let choices = enum_values(schema);
    match schema["x-flag-value"].as_str() {
        Some(placeholder) => placeholder.into(),
        None if has_type("boolean") => "on|off".into(),
        None if has_type("integer") => "N".into(),
        None if schema["items"]["type"] == "string" => "TEXT|[TEXT,...]".into(),
        None if has_type("array") => "N|[N,...]".into(),
        None if choices.is_empty() => "TEXT".into(),
        None => {
            let capitalize = |word: &str| word[..1].to_uppercase() + &word[1..];
            let enumeration: String = key.split('_').map(capitalize).collect();
            let spell = |choice: &str| flag_value(&enumeration, String::leak(choice.into()));
            choices.into_iter().map(spell).collect::<Vec<_>>().join("|")
        }
    }
}

/// The default as a flag spells it, unless it is off, zero or empty.
fn default_value(schema: &Value) -> Option<String> {
    match &schema["default"] {
        Value::Bool(true) => Some("on".into()),
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => match number.as_u64()? {
            0 => None,
            bytes if schema["x-flag-value"] == "SIZE" => Some(format!("{}M", bytes >> 20)),
            number => Some(number.to_string()),
        },
        _ => None,
    }
}

fn wrap<'a>(words: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= TEXT_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}

fn help<T: DeserializeOwned + JsonSchema>(syntax: Syntax) -> String {
    let schema = SchemaSettings::draft2020_12().into_generator().into_root_schema_for::<T>();
    let fields = schema.get("properties").unwrap().as_object().unwrap();
    let bucket = schemars::schema_for!(TokenBucket);
    let mut lines = Vec::new();
    for key in accepted_keys::<T>(syntax) {
        let has_key = |field: &str| {
            syntax.key(&T::schema_name(), String::leak(field.into())) == Some(key.as_str())
        };
        let in_bucket = RATE_LIMIT_KEYS.iter().find(|[flat, ..]| *flat == key);
        let field = match in_bucket {
            Some([_, _, field]) => &bucket.get("properties").unwrap()[field],
            None => fields.iter().find(|(field, _)| has_key(field)).unwrap().1,
        };
        let tokens = if key.starts_with("bw_") { "bytes" } else { "operations" };
        let description = field["description"].as_str().expect("each option has a doc comment");
        let description = description.replace("tokens", tokens);
        let spell = |value: String| match placeholder(&key, field).contains('|') {
            true => value.to_lowercase(),
            false => value,
        };
        let default = default_value(field).map(|value| format!("[default: {}]", spell(value)));
        let words = description.trim_end_matches(OWN_FIELD).split_whitespace();

        let mut left = format!("{key}={}", placeholder(&key, field));
        if left.len() > KEY_WIDTH {
            lines.push(format!("  {}", std::mem::take(&mut left)));
        }
        for text in wrap(words.chain(default.as_deref())) {
            lines.push(format!("  {:KEY_WIDTH$}  {text}", std::mem::take(&mut left)));
        }
    }
    lines.join("\n")
}

#[test]
fn generated_help_is_current() {
    for (flag, text) in [
        ("balloon", help::<Balloon>(Syntax::Flag)),
        ("cpus", help::<CpuConfig>(Syntax::Flag)),
        ("device", help::<Passthrough>(Syntax::Flag)),
        ("disk", help::<Disk>(Syntax::Flag)),
        ("fs", help::<Share>(Syntax::Flag)),
        ("memory", help::<MemoryConfig>(Syntax::Flag)),
        ("net", help::<Network>(Syntax::Flag)),
        ("pmem", help::<Pmem>(Syntax::Flag)),
        ("platform", help::<Platform>(Syntax::Flag)),
        ("rate-limit-group", help::<RateLimitGroup>(Syntax::Flag)),
        ("rng", help::<RngConfig>(Syntax::Flag)),
        ("share", help::<Share>(Syntax::Mount)),
        ("vsock", help::<Vsock>(Syntax::Flag)),
        ("vsock-forward", help::<VsockForward>(Syntax::Flag)),
    ] {
        assert_current(&format!("src/options/help/{flag}.txt"), &text);
    }
}
