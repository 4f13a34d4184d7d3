//! Images in files: an OCI layout, as a directory or an archive, and the archive of `docker save`.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use serde::Deserialize;

use super::files::{Files, Slice};
use crate::digest::Digest;
use crate::error::{Context, fail};
use crate::image::null_as_default;
use crate::manifest::{Descriptor, Document, check_layer_sizes, parse, read_json};
use crate::reference::{Format, Reference};

const OCI_INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
/// The annotations by which an OCI layout names its images.
const NAME_KEYS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub struct LocalImage {
    pub config: Vec<u8>,
    pub layers: Vec<Slice>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifest {
    config: String,
    #[serde(default, deserialize_with = "null_as_default")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    layers: Vec<String>,
}

/// Splits `PATH[:TAG]`. Both parts may have colons, so the path is the longest one that exists.
fn split_tag(location: &Path) -> (&Path, Option<&str>) {
    let text = location.to_str().filter(|_| !location.exists()).unwrap_or_default();
    let mut splits =
        text.rmatch_indices(':').map(|(at, _)| (Path::new(&text[..at]), &text[at + 1..]));
    splits.find(|(path, _)| path.exists()).map_or((location, None), |(path, tag)| (path, Some(tag)))
}

/// Whether `tag` is the `name`, perhaps in a shorter form, or is its last part.
fn is_named(name: &str, tag: &str) -> bool {
    let in_full =
        |text: &str| text.parse::<Reference>().ok().map(|reference| reference.to_string());
    name == tag
        || name.rsplit_once(':').is_some_and(|(_, last)| last == tag)
        || in_full(name).is_some_and(|name| Some(name) == in_full(tag))
}

fn choose_among<'a>(names: impl Iterator<Item = &'a String>, tag: Option<&str>) -> io::Error {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    io::Error::other(match tag {
        Some(tag) => format!("{tag:?} doesn't single out one of its images, which are {names:?}"),
        None => format!("it doesn't have exactly one image; add a colon and one of {names:?}"),
    })
}

fn read_document(files: &Files, name: &str) -> io::Result<Vec<u8>> {
    read_json(files.open(name)?).context(name.escape_debug())
}

fn names(descriptor: &Descriptor) -> impl Iterator<Item = &String> {
    NAME_KEYS.iter().filter_map(|key| descriptor.annotations.get(*key))
}

impl LocalImage {
    /// A compressed archive is copied into the directory `scratch`.
    pub fn open(format: Format, location: &Path, scratch: &Path) -> io::Result<Self> {
        let (path, tag) = split_tag(location);
        let files = match format {
            Format::OciDirectory if path.metadata()?.is_dir() => Files::Directory(path.into()),
            Format::OciDirectory => fail!("it is no directory; write oci-archive:FILE"),
            Format::OciArchive | Format::DockerArchive => Files::of_archive(path, scratch)?,
        };
        let has = |name| files.open(name).is_ok();
        match format {
            Format::DockerArchive if has(DOCKER_MANIFEST) => Self::from_docker(&files, tag),
            Format::DockerArchive if has(OCI_INDEX) => {
                fail!("it is an OCI archive; write oci-archive:FILE")
            }
            Format::OciArchive if !has(OCI_INDEX) && has(DOCKER_MANIFEST) => {
                fail!("it is in Docker's format; write docker-archive:FILE")
            }
            Format::DockerArchive => {
                fail!(
                    "it has no {DOCKER_MANIFEST}; make it with `docker save`, and not `docker export`"
                )
            }
            Format::OciDirectory | Format::OciArchive => Self::from_oci(&files, tag),
        }
    }

    fn from_oci(files: &Files, tag: Option<&str>) -> io::Result<Self> {
        let mut index: Document = parse(&read_document(files, OCI_INDEX)?).context(OCI_INDEX)?;
        let all = index.manifests.clone();
        if let Some(tag) = tag {
            index.manifests.retain(|descriptor| names(descriptor).any(|name| is_named(name, tag)));
        }
        // Entries with the same names are one image, for several platforms.
        let named = index.manifests.iter().map(|descriptor| Vec::from_iter(names(descriptor)));
        let images = BTreeSet::from_iter(named.filter(|names| !names.is_empty()));
        let digests =
            BTreeSet::from_iter(index.manifests.iter().map(|descriptor| &descriptor.digest));
        if digests.is_empty() || images.len() > 1 && digests.len() > 1 {
            return Err(choose_among(all.iter().flat_map(names), tag));
        }
        let blob = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
        let manifest = index.resolve(|digest| read_document(files, &blob(digest)))?;
        let config = read_document(files, &blob(&manifest.config.digest))?;
        manifest.config.digest.verify(&Digest::of(&config)).context("its config")?;
        let layers = manifest.layers.iter().map(|layer| files.open(&blob(&layer.digest)));
        Ok(Self { config, layers: layers.collect::<io::Result<_>>()? })
    }

    fn from_docker(files: &Files, tag: Option<&str>) -> io::Result<Self> {
        let all: Vec<DockerManifest> =
            parse(&read_document(files, DOCKER_MANIFEST)?).context(DOCKER_MANIFEST)?;
        let is_wanted = |manifest: &&DockerManifest| {
            tag.is_none_or(|tag| manifest.repo_tags.iter().any(|name| is_named(name, tag)))
        };
        let [manifest] = Vec::from_iter(all.iter().filter(is_wanted))[..] else {
            return Err(choose_among(all.iter().flat_map(|manifest| &manifest.repo_tags), tag));
        };
        let layers: Vec<_> =
            manifest.layers.iter().map(|name| files.open(name)).collect::<io::Result<_>>()?;
        check_layer_sizes(layers.iter().map(|layer| layer.len))?;
        Ok(Self { config: read_document(files, &manifest.config)?, layers })
    }
}
