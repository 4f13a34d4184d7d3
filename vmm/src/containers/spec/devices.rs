//! `linux.devices`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub path: PathBuf,
    pub r#type: String,
    pub major: u32,
    pub minor: u32,
    pub file_mode: Option<u32>,
    pub uid: u32,
    pub gid: u32,
}
