//! Splits a flag's `key=value,...` list.
//!
//! The syntax is Cloud Hypervisor's. The crate `serde_keyvalue` has crosvm's instead, which lacks `on`
//! and `off`, and refuses brackets and apostrophes in an unquoted value, such as `affinity=[0@[1]]`.

use super::cloud_hypervisor::{is_ignorable_in_flag, not_supported};

/// The keys whose values are lists in brackets. Elsewhere a bracket is just a part of the value.
const LIST_KEYS: [&str; 3] = ["fd", "affinity", "oem_strings"];
/// The keys for which an empty value asks for the default.
const MAY_BE_EMPTY: [&str; 5] = ["tap", "mac", "ip", "mask", "host_mac"];

/// Returns each key with its value. Double quotes keep commas in a value, as do the brackets of
/// `fd=[3,4]`. A key that is repeated, or not among the `known`, is an error, unless the
/// type `object` can do without it.
pub(super) fn split<'a>(
    text: &'a str,
    object: &str,
    known: &[&str],
) -> Result<Vec<(&'a str, &'a str)>, String> {
    let has_list =
        LIST_KEYS.iter().any(|key| known.contains(key) && text.contains(&format!("{key}=[")));
    let mut is_quoted = false;
    let mut depth = 0;
    let items = text.split(|character| {
        match character {
            '"' => is_quoted = !is_quoted,
            '[' if has_list => depth += 1,
            ']' if has_list => depth -= 1,
            _ => {}
        }
        character == ',' && !is_quoted && depth <= 0
    });

    let mut pairs = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        let (key, value) = item.split_once('=').unwrap_or((item, ""));
        let value = unquote(value).unwrap_or(value);
        if !known.contains(&key) {
            if is_ignorable_in_flag(object, key, value) {
                continue;
            }
            let refusal = not_supported(object, key);
            return Err(format!("{refusal}; the options are {}", known.join(", ")));
        }
        if value.is_empty() && object == "Net" && MAY_BE_EMPTY.contains(&key) {
            continue;
        }
        if value.is_empty() {
            return Err(format!("`{key}` needs a value, as in {key}=..."));
        }
        if pairs.iter().any(|&(earlier, _)| earlier == key) {
            return Err(format!("`{key}` is given twice"));
        }
        pairs.push((key, value));
    }
    if is_quoted {
        return Err("a double quote is not closed".into());
    }
    Ok(pairs)
}

fn unquote(value: &str) -> Option<&str> {
    value.strip_prefix('"')?.strip_suffix('"')
}
