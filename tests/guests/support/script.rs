//! Shell scripts, and the named values that they report.

use std::collections::BTreeMap;
use std::ops::Index;

const PRELUDE: &str = include_str!("prelude.sh");

/// The text of a `.sh` file that only defines functions.
#[derive(Clone, Copy)]
pub struct Script(&'static str);

impl Script {
    pub const fn new(text: &'static str) -> Self {
        Self(text)
    }

    /// A whole script that runs `command`, which can use this file's functions and the prelude's.
    pub fn call(self, command: &str) -> String {
        format!("{PRELUDE}\n{}\n{command}\n", self.0)
    }
}

/// The `name=value` lines of a script's output. A name that repeats has a value of several lines.
#[derive(Debug, PartialEq)]
pub struct Values(BTreeMap<String, String>);

impl Values {
    /// Panics at any other kind of line, so that stray output fails a test.
    #[track_caller]
    pub fn parse(output: &str) -> Self {
        let mut values = BTreeMap::<String, String>::new();
        for line in output.lines() {
            let Some((name, value)) = line.split_once('=') else {
                panic!("{line:?} is not name=value, in:\n{output}");
            };
            if let Some(lines) = values.get_mut(name) {
                lines.push('\n');
                lines.push_str(value);
            } else {
                values.insert(name.into(), value.into());
            }
        }
        Self(values)
    }

    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let Ok(number) = self[name].trim().parse() else {
            panic!("`{name}` is not a number, in {:#?}", self.0);
        };
        number
    }

    /// Expects each name to have its value.
    #[track_caller]
    pub fn assert(&self, expected: &[(&str, &str)]) {
        for &(name, value) in expected {
            assert_eq!(&self[name], value, "`{name}` is wrong, in {:#?}", self.0);
        }
    }
}

impl Index<&str> for Values {
    type Output = str;

    #[track_caller]
    fn index(&self, name: &str) -> &str {
        let Some(value) = self.0.get(name) else {
            panic!("`{name}` was not reported, in {:#?}", self.0);
        };
        value
    }
}
