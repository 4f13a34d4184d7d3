//! The syntax of a CPU topology.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::formats::describe_format;
use crate::arch::Topology;

/// An optional [`Topology`]: `2:4:1:1` in a flag, and an object elsewhere.
pub(super) struct TopologyFormat;
describe_format!(TopologyFormat, "THREADS:CORES:DIES:PACKAGES", {
    "type": "object",
    "required": ["threads_per_core", "cores_per_die", "dies_per_package", "packages"],
    "properties": {
        "threads_per_core": { "type": "integer" },
        "cores_per_die": { "type": "integer" },
        "dies_per_package": { "type": "integer" },
        "packages": { "type": "integer" },
    },
});

#[derive(Deserialize, Serialize)]
#[serde(remote = "Topology", deny_unknown_fields)]
struct Fields {
    #[serde(rename = "threads_per_core")]
    threads: u8,
    #[serde(rename = "cores_per_die")]
    cores: u8,
    #[serde(rename = "dies_per_package")]
    dies: u8,
    #[serde(rename = "packages")]
    packages: u8,
}

const EXPECTED: &str = "a topology is four numbers up to 254, as in 2:4:1:1: threads_per_core, \
                        cores_per_die, dies_per_package and packages";

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum Either {
    Object(#[serde(with = "Fields")] Topology),
    Text(String),
}

impl TopologyFormat {
    pub fn serialize<S: Serializer>(value: &Option<Topology>, out: S) -> Result<S::Ok, S::Error> {
        value.map(Either::Object).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Topology>, D::Error> {
        match Option::deserialize(input).map_err(|_| de::Error::custom(EXPECTED))? {
            None => Ok(None),
            Some(Either::Object(topology)) => Ok(Some(topology)),
            Some(Either::Text(text)) => match Vec::from_iter(text.split(':').map(str::parse))[..] {
                [Ok(threads), Ok(cores), Ok(dies), Ok(packages)] => {
                    Ok(Some(Topology { threads, cores, dies, packages }))
                }
                _ => Err(de::Error::custom(EXPECTED)),
            },
        }
    }
}
