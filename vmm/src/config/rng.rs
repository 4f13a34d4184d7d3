//! The config of the entropy device.

use serde::{Deserialize, Serialize};

use super::Source;

/// The entropy device.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Rng", default)]
pub(crate) struct RngConfig {
    /// The file that the device reads.
    #[serde(rename = "src")]
    pub source: Source,
    /// Whether the guest has the device.
    #[serde(rename = "enabled")]
    pub enabled: bool,
}

impl Default for RngConfig {
    fn default() -> Self {
        Self { source: Source::from_path("/dev/urandom"), enabled: true }
    }
}
