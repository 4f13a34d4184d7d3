//! The JSON that describes an image, and the way from an index to the image for this host.
//!
//! The OCI's formats and Docker's have the same keys, so one set of types reads both.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::error::{Context, fail};
use crate::image::{Defaults, null_as_default};
use crate::limits::{MAX_BYTES, MAX_INDEX_DEPTH, MAX_JSON_BYTES, MAX_LAYERS};

const OS: &str = "linux";
/// This host's architecture, and the variant that each of its CPUs can run.
const ARCHITECTURE: (&str, &str) =
    if cfg!(target_arch = "aarch64") { ("arm64", "v8") } else { ("amd64", "v1") };
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

/// Points to a manifest, a config or a layer.
#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    #[serde(rename = "mediaType", default)]
    media_type: String,
    platform: Option<Platform>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    /// Some tools leave the fields empty.
    fn is_ours(&self) -> bool {
        ["", OS].contains(&&*self.os) && ["", ARCHITECTURE.0].contains(&&*self.architecture)
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }
}

fn missing_platform(offered: BTreeSet<String>) -> io::Error {
    let offered = Vec::from_iter(offered).join(", ");
    io::Error::other(format!(
        "it is for {offered}, and this host needs {OS}/{}; build it for that",
        ARCHITECTURE.0
    ))
}

/// An index, which lists `manifests`, or else a manifest.
#[derive(Deserialize)]
pub struct Document {
    #[serde(default, deserialize_with = "null_as_default")]
    pub manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "null_as_default")]
    layers: Vec<Descriptor>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

/// Reads a document's bytes, up to the limit.
pub fn read_json(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        fail!("it is larger than the limit of {} MiB", MAX_JSON_BYTES >> 20);
    }
    Ok(bytes)
}

/// Skips the byte order mark that some editors add.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    // With serde_json's own conversion, a short document would look like a broken connection.
    serde_json::from_slice(without_bom(bytes)).map_err(io::Error::other)
}

pub fn check_layer_sizes(sizes: impl ExactSizeIterator<Item = u64>) -> io::Result<()> {
    if sizes.len() > MAX_LAYERS {
        fail!("it has {} layers, and the limit is {MAX_LAYERS}; squash some", sizes.len());
    }
    if sizes.fold(0, u64::saturating_add) > MAX_BYTES {
        fail!("its layers are larger than the limit of {} GiB", MAX_BYTES >> 30);
    }
    Ok(())
}

impl Document {
    /// Follows indexes to this host's manifest. `fetch` returns the bytes that have a digest.
    pub fn resolve(
        mut self,
        fetch: impl Fn(&Digest) -> io::Result<Vec<u8>>,
    ) -> io::Result<Manifest> {
        for _ in 0..=MAX_INDEX_DEPTH {
            if let Some(config) = self.config {
                return Manifest::new(config, self.layers);
            }
            let digest = &self.choose_platform()?.digest;
            let read = || {
                let bytes = fetch(digest)?;
                digest.verify(&Digest::of(&bytes))?;
                parse(&bytes)
            };
            self = read().context(format_args!("manifest {}", digest.short()))?;
        }
        fail!("its indexes nest more than {MAX_INDEX_DEPTH} deep");
    }

    fn choose_platform(&self) -> io::Result<&Descriptor> {
        if self.manifests.is_empty() {
            fail!(
                "it lists no image; if it has Docker's schema 1, push it again with a newer tool"
            );
        }
        let rank = |descriptor: &Descriptor| match &descriptor.platform {
            Some(platform) if !platform.is_ours() => None,
            Some(platform) if ["", ARCHITECTURE.1].contains(&&*platform.variant) => Some(0),
            Some(_) => Some(1),
            None => Some(2),
        };
        let suitable = self.manifests.iter().filter(|descriptor| rank(descriptor).is_some());
        suitable.min_by_key(|descriptor| rank(descriptor)).ok_or_else(|| {
            let platforms = self.manifests.iter().flat_map(|descriptor| &descriptor.platform);
            // BuildKit lists attestations under this name.
            let images = platforms.filter(|platform| platform.os != "unknown");
            missing_platform(images.map(Platform::name).collect())
        })
    }
}

impl Manifest {
    fn new(config: Descriptor, layers: Vec<Descriptor>) -> io::Result<Self> {
        if !config.media_type.is_empty() && !CONFIG_TYPES.contains(&&*config.media_type) {
            fail!("it is no container image, but an artifact of the type {:?}", config.media_type);
        }
        if layers.iter().any(|layer| layer.media_type.ends_with("+encrypted")) {
            fail!("its layers are encrypted; decrypt it with `skopeo copy --decryption-key`");
        }
        check_layer_sizes(layers.iter().map(|layer| layer.size))?;
        Ok(Self { config, layers })
    }
}

/// An image's config. Its digest is the image's ID.
#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    #[serde(rename = "config", default, deserialize_with = "null_as_default")]
    pub defaults: Defaults,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    #[serde(default, deserialize_with = "null_as_default")]
    diff_ids: Vec<Digest>,
}

impl Config {
    /// The digests of the uncompressed layers, of which the manifest has `count`.
    pub fn diff_ids(&self, count: usize) -> io::Result<&[Digest]> {
        if !self.platform.is_ours() {
            return Err(missing_platform([self.platform.name()].into()));
        }
        let diff_ids = &self.rootfs.diff_ids;
        if diff_ids.len() != count {
            fail!("its manifest has {count} layers, and its config {}", diff_ids.len());
        }
        Ok(diff_ids)
    }
}
