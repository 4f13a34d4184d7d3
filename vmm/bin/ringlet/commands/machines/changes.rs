//! `ringlet diff` and `ringlet apply`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use ringlet::machines::{Change, ChangeKind, Changes, Machine, Version};
use similar::TextDiff;

/// A larger file counts as binary.
const MAX_TEXT_LEN: u64 = 8 << 20;
/// After this long on one file, the patch is still right but may be longer than need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

/// The guest chooses names, so one that isn't plain is quoted.
fn quoted(path: &Path) -> String {
    let escaped = format!("{path:?}");
    match path.to_str() {
        Some(plain) if escaped.len() == plain.len() + 2 => plain.into(),
        _ => escaped,
    }
}

/// The path on the host, relative to the working directory if it lies in that.
fn shown_path(change: &Change) -> std::path::PathBuf {
    let path = change.directory.join(&change.path);
    let relative = std::env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok());
    relative.unwrap_or(&path).into()
}

fn summary(change: &Change) -> String {
    let letter = match change.kind() {
        ChangeKind::Added => 'A',
        ChangeKind::Modified => 'M',
        ChangeKind::Deleted => 'D',
    };
    let mut line = format!("{letter} {}", quoted(&shown_path(change)));
    match (&change.host, &change.guest) {
        (_, Version::Directory { .. }) | (Version::Directory { .. }, Version::Absent) => {
            line += "/"
        }
        (_, Version::Symlink(target)) => line += &format!(" -> {}", quoted(target.as_ref())),
        _ => {}
    }
    if let (Version::File { mode: old, .. }, Version::File { mode: new, .. })
    | (Version::Directory { mode: old }, Version::Directory { mode: new }) =
        (&change.host, &change.guest)
        && old != new
    {
        line += &format!(" (mode {old:o} to {new:o})");
    }
    if change.is_conflict {
        line += " (also changed on the host)";
    }
    line
}

/// The changed lines, in the unified format.
fn patch(changes: &Changes, change: &Change) -> Result<String> {
    const BINARY: &str = "(binary, or too large to show)\n";
    let is_large =
        |version: &Version| matches!(version, Version::File { len, .. } if *len > MAX_TEXT_LEN);
    if is_large(&change.host) || is_large(&change.guest) {
        return Ok(BINARY.into());
    }
    let contents = changes.contents(change)?;
    if contents[0] == contents[1] {
        return Ok(String::new());
    }
    let as_text = |bytes| String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let [Some(old), Some(new)] = contents.map(as_text) else { return Ok(BINARY.into()) };
    let name = |side: &str, version: &Version| match version {
        Version::File { .. } => quoted(&Path::new(side).join(&change.path)),
        _ => "/dev/null".into(),
    };
    let lines = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
    let text = lines
        .unified_diff()
        .header(&name("a", &change.host), &name("b", &change.guest))
        .to_string();
    if !io::stdout().is_terminal() {
        return Ok(text);
    }
    // An escape sequence could hide a line from the person who is checking it.
    let is_unsafe = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    Ok(text.replace("\r\n", "\n").replace(is_unsafe, "\u{fffd}"))
}

pub fn diff(machine: &Machine, with_patch: bool) -> Result<()> {
    let changes = machine.changes()?;
    let mut out = BufWriter::new(io::stdout());
    for change in changes.list() {
        writeln!(out, "{}", summary(change))?;
        if with_patch {
            out.write_all(patch(&changes, change)?.as_bytes())?;
        }
    }
    Ok(out.flush()?)
}

pub fn apply(machine: &Machine, force: bool) -> Result<()> {
    let changes = machine.changes()?;
    let report: String = changes.list().iter().map(|change| summary(change) + "\n").collect();
    changes.apply(force)?;
    Ok(io::stdout().write_all(report.as_bytes())?)
}
