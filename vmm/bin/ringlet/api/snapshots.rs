//! The bodies that name snapshots.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::idle_fields::is_idle;
use crate::options::{List, switch};

/// A directory, with or without `file://` before it. As in Cloud Hypervisor, nothing is escaped.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Url(pub PathBuf);

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_scheme = |it: &str| !it.contains('/');
        let path = match text.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) {
            Some((scheme, path)) => scheme.eq_ignore_ascii_case("file").then_some(path),
            None => Some(text),
        };
        let path = path.filter(|it| !it.is_empty()).map(|it| Self(it.into()));
        path.ok_or_else(|| format!("`{text}` is no directory of this host; write file://DIR"))
    }
}

impl TryFrom<String> for Url {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The server has another working directory.
impl Serialize for Url {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let path = std::path::absolute(&self.0).map_err(serde::ser::Error::custom)?;
        let path =
            path.to_str().ok_or(serde::ser::Error::custom("the API takes paths in UTF-8"))?;
        format!("file://{path}").serialize(serializer)
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    pub destination_url: Url,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_url: Option<Url>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Restore {
    pub source_url: Url,
    #[serde(default)]
    pub resume: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Restore {
    pub fn parse(text: &str, resumes_by_default: bool) -> Result<Self, String> {
        let list = List::parse(text, &["source_url", "resume"])?;
        Ok(Self {
            source_url: list.require("source_url", str::parse)?,
            resume: list.get("resume", switch)?.unwrap_or(resumes_by_default),
            others: BTreeMap::new(),
        })
    }

    /// A field that asks for something that Ringlet lacks.
    pub fn unsupported(&self) -> Option<&str> {
        self.others
            .iter()
            .find(|(name, value)| !is_idle("restore", name, value))
            .map(|it| it.0.as_str())
    }
}
