//! A container's use of resources, from its cgroup in the guest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The numbers in a container's cgroup v2 files, as the guest reports them. A limit of `max` is `u64::MAX`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stats {
    files: BTreeMap<String, String>,
}

fn parse_number(word: &str) -> Option<u64> {
    if word == "max" { Some(u64::MAX) } else { word.parse().ok() }
}

fn fields_of(text: &str) -> impl Iterator<Item = (&str, u64)> {
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    pairs.filter_map(|(key, value)| Some((key, parse_number(value)?)))
}

/// The number after `key` in a text whose lines are each a key and a number.
pub(super) fn field(text: &str, key: &str) -> Option<u64> {
    fields_of(text).find(|(other, _)| *other == key).map(|(_, value)| value)
}

impl Stats {
    /// The files that are read.
    pub const FILES: [&str; 8] = [
        "cpu.stat",
        "memory.current",
        "memory.events",
        "memory.max",
        "memory.peak",
        "memory.stat",
        "pids.current",
        "pids.max",
    ];

    /// Takes the text of each of the [`FILES`](Self::FILES).
    pub(super) fn new(texts: Vec<String>) -> Self {
        Self { files: Self::FILES.map(String::from).into_iter().zip(texts).collect() }
    }

    fn text(&self, file: &str) -> &str {
        self.files.get(file).map_or("", String::as_str)
    }

    /// The number in a file such as `memory.current`, or 0 if there is none.
    pub fn number(&self, file: &str) -> u64 {
        parse_number(self.text(file).trim()).unwrap_or(0)
    }

    /// One number of a file such as `cpu.stat`, or 0 if there is none.
    pub fn field(&self, file: &str, key: &str) -> u64 {
        field(self.text(file), key).unwrap_or(0)
    }

    /// Each key and number of a file such as `memory.stat`.
    pub fn fields(&self, file: &str) -> impl Iterator<Item = (&str, u64)> {
        fields_of(self.text(file))
    }
}
