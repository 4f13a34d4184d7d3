//! `--env` and `--env-file`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// More than Linux gives a program by default.
const MAX_FILE_LEN: u64 = 2 << 20;

/// The value is `None` for a name alone that the host doesn't have.
pub type Variable = (OsString, Option<OsString>);

pub fn parse_variable(text: OsString) -> Result<Variable, &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("write NAME=VALUE, or NAME")?;
    let value = match parts.next() {
        Some(value) => Some(value.into()),
        None => env::var_os(name),
    };
    Ok((name.into(), value))
}

/// As in Docker, a value is the rest of its line, with any quotes and spaces.
fn parse_file(bytes: &[u8]) -> Result<Vec<Variable>> {
    if bytes.contains(&0) {
        bail!("it has NUL bytes, as UTF-16 does; save it as UTF-8");
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut variables = Vec::new();
    for (line, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
        let line = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        if line.contains(&b'\r') {
            bail!("line {number} has a carriage return; end each line with LF or CRLF");
        }
        // The message leaves the line out, since it may have a secret.
        match parse_variable(OsStr::from_bytes(line).into()) {
            Ok(variable) if !variable.0.as_bytes().iter().any(u8::is_ascii_whitespace) => {
                variables.push(variable)
            }
            _ => bail!(
                "line {number} must be NAME=VALUE or NAME, with no `export` and no space in the name"
            ),
        }
    }
    Ok(variables)
}

pub fn read_file(path: &Path) -> Result<Vec<Variable>> {
    let read = || {
        let mut bytes = Vec::new();
        if File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_LEN {
            bail!("it is larger than the limit of {} MiB", MAX_FILE_LEN >> 20);
        }
        parse_file(&bytes)
    };
    read().with_context(|| format!("can't read variables from {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let text = "A=1\n\n# comment\n  B=\"two words\" \nC=a=b#c\nUNSET_ON_THE_HOST\nD=";
        let set = |name: &str, value: &str| (name.into(), Some(value.into()));
        let unset = ("UNSET_ON_THE_HOST".into(), None);
        let expected =
            [set("A", "1"), set("B", "\"two words\" "), set("C", "a=b#c"), unset, set("D", "")];
        for saved in [text.into(), text.replace('\n', "\r\n"), format!("\u{feff}{text}\n")] {
            assert_eq!(parse_file(saved.as_bytes()).unwrap(), expected, "{saved:?}");
        }
        for (saved, hint) in [
            (&b"\xff\xfeA\0=\0"[..], "UTF-16"),
            (b"A=1\rB=2\r", "carriage return"),
            (b"\nexport A=1", "line 2 must be"),
            (b"A = 1", "no space"),
            (b"=1", "NAME=VALUE"),
        ] {
            assert!(parse_file(saved).unwrap_err().to_string().contains(hint), "{hint}");
        }
    }
}
