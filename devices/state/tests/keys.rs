//! Checks the rule that lets Rust names change freely: every key is written out.

use std::fs;
use std::path::Path;

/// The fields and variants of serde types in `source`, and whether each names its key. This relies
/// on rustfmt's layout, in which each has a line of its own, after its attributes.
fn members(source: &str) -> Vec<(&str, bool)> {
    let mut members = Vec::new();
    let mut derives_serde = false;
    let mut is_in_body = false;
    let mut has_key = false;
    for line in source.lines() {
        let text = line.trim_start();
        if line.starts_with("#[derive(") {
            derives_serde = line.contains("Serialize") || line.contains("Deserialize");
        } else if line.starts_with("pub ") || line.starts_with("struct") || line.starts_with("enum")
        {
            is_in_body = std::mem::take(&mut derives_serde) && line.ends_with('{');
        } else if line == "}" {
            is_in_body = false;
        } else if text.starts_with("#[") {
            has_key |= text.contains("rename = \"");
        } else if is_in_body && text.starts_with(char::is_alphabetic) {
            // A field of a variant that fits on one line has no place for an attribute.
            let has_inline_fields = text.contains(" { ");
            members.push((text, std::mem::take(&mut has_key) && !has_inline_fields));
        }
    }
    members
}

/// Returns how many keys it has checked.
fn check(path: &Path) -> usize {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| check(&entry.unwrap().path())).sum();
    }
    let source = fs::read_to_string(path).unwrap();
    let members = members(&source);
    for (member, has_key) in &members {
        assert!(has_key, "`{member}` in {} needs #[serde(rename = \"...\")]", path.display());
    }
    members.len()
}

#[test]
fn every_field_and_variant_names_its_key() {
    assert!(check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")) > 100);
}

#[test]
fn a_missing_key_is_found() {
    let source = "#[derive(Serialize)]\npub struct A {\n    #[serde(rename = \"a\")]\n    a: u8,\n    b: u8,\n}";
    assert_eq!(members(source), [("a: u8,", true), ("b: u8,", false)]);
}
