//! Looks users up in `/etc/passwd` and `/etc/group`, by the rules of Docker and podman.

use std::fs;

use ringlet_agent::protocol::Account;

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// The lines that have an ID, each with its ID and its fields.
fn records(text: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    let lines = lines.map(|line| Vec::from_iter(line.trim().split(':')));
    lines.filter_map(|fields| Some((fields.get(2)?.parse().ok()?, fields)))
}

/// `key` is a name or a number.
fn find<'a>(text: &'a str, key: &str) -> Option<(u32, Vec<&'a str>)> {
    let number = key.parse::<u32>().ok();
    records(text).find(|(id, fields)| number.map_or(fields[0] == key, |number| number == *id))
}

/// To `setresuid`, the highest ID would mean to stay root.
fn check(id: Option<u32>, kind: &str, key: &str, file: &str) -> Result<u32, String> {
    id.or(key.parse().ok())
        .filter(|&id| id != u32::MAX)
        .ok_or_else(|| format!("there is no {kind} {key:?} in {file}; give another, or a number"))
}

/// `spec` is `USER[:GROUP]`. A number needs no entry.
pub fn look_up(spec: &str) -> Result<Account, String> {
    let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
    let user = if user.is_empty() { "0" } else { user };
    let passwd = read("/etc/passwd");
    let groups = read("/etc/group");
    let (id, fields) = find(&passwd, user).unzip();
    let fields = fields.unwrap_or_default();
    let uid = check(id, "user", user, "/etc/passwd")?;
    let home = fields.get(5).filter(|home| !home.is_empty()).unwrap_or(&"/").to_string();
    if !group.is_empty() {
        let gid = check(find(&groups, group).map(|(id, _)| id), "group", group, "/etc/group")?;
        return Ok(Account { uid, gid, groups: vec![gid], home });
    }
    let gid = check(None, "group", fields.get(3).unwrap_or(&"0"), "/etc/group")?;
    let has_member = |group: &[&str]| {
        group.get(3).is_some_and(|list| list.split(',').any(|name| Some(&name) == fields.first()))
    };
    let others = records(&groups).filter(|(id, group)| *id != gid && has_member(group));
    let groups = [gid].into_iter().chain(others.map(|(id, _)| id)).collect();
    Ok(Account { uid, gid, groups, home })
}
