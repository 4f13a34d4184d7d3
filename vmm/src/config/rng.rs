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
}

impl Default for RngConfig {
    fn default() -> Self {
        Self { source: Source::from_path("/dev/urandom") }
    }
}
