//! The names of images, as Docker and skopeo spell them.

use std::fmt;
use std::path::{self, PathBuf};
use std::str::FromStr;

use crate::digest::{Digest, is_hex};
use crate::error::Error;

pub const DOCKER_HUB: &str = "docker.io";
const MAX_REPOSITORY_LEN: usize = 255;
const MAX_TAG_LEN: usize = 128;
const MIN_ID_LEN: usize = 4;
/// Transports that skopeo has, and that would otherwise be taken for a repository with a tag.
const OTHER_TRANSPORTS: [&str; 3] = ["containers-storage", "dir", "docker-daemon"];

/// Names an image: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]`,
/// `docker-archive:FILE[:TAG]`, or the first digits of a stored image's ID.
///
/// It is displayed in full, as in `docker.io/library/alpine:latest`.
#[derive(Clone, Debug)]
pub struct Reference {
    pub(crate) location: Location,
    /// The text's digits, if it could be an ID as well.
    pub(crate) id_prefix: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Location {
    Remote(Remote),
    /// The path is absolute, and may end in `:TAG`.
    Local(Format, PathBuf),
}

/// An image in a registry.
#[derive(Clone, Debug)]
pub struct Remote {
    /// A host, and perhaps a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    OciDirectory,
    OciArchive,
    DockerArchive,
}

impl Format {
    const ALL: [Self; 3] = [Self::OciDirectory, Self::OciArchive, Self::DockerArchive];

    fn prefix(self) -> &'static str {
        match self {
            Self::OciDirectory => "oci:",
            Self::OciArchive => "oci-archive:",
            Self::DockerArchive => "docker-archive:",
        }
    }
}

fn is_lower_alphanumeric(character: char) -> bool {
    character.is_ascii_lowercase() || character.is_ascii_digit()
}

/// One part of a repository's path.
fn is_component(text: &str) -> bool {
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(is_lower_alphanumeric)
        && text.ends_with(is_lower_alphanumeric)
        && text.split(is_lower_alphanumeric).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    (1..=MAX_TAG_LEN).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// A registry's host, without its port.
pub fn host_of(registry: &str) -> &str {
    match registry.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() && !port.starts_with('+') => host,
        _ => registry,
    }
}

fn is_registry(text: &str) -> bool {
    let host = host_of(text);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

impl FromStr for Remote {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(digest.parse()?)),
            None => (text, None),
        };
        let (registry, rest) = match text.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => {
                (first.to_ascii_lowercase(), rest)
            }
            _ => (DOCKER_HUB.into(), text),
        };
        if !is_registry(&registry) {
            return Err("a registry is a host and perhaps a port, as in example.com:5000/app");
        }
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        if repository.len() > MAX_REPOSITORY_LEN || !repository.split('/').all(is_component) {
            return Err(
                "a repository has up to 255 lower-case letters and digits, joined by `/._-`",
            );
        }
        if !is_tag(tag) {
            return Err(
                "a tag has 1 to 128 letters, digits and `_.-`, and begins with no `.` or `-`",
            );
        }
        let registry = match &*registry {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
            _ => registry,
        };
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            registry,
            repository: if is_official {
                format!("library/{repository}")
            } else {
                repository.into()
            },
            version: digest.map_or(Version::Tag(tag.into()), Version::Digest),
        })
    }
}

fn parse_location(text: &str) -> Result<Location, &'static str> {
    for format in Format::ALL {
        if let Some(path) = text.strip_prefix(format.prefix()) {
            let path = path::absolute(path).map_err(|_| "a path must follow the colon")?;
            return Ok(Location::Local(format, path.components().collect()));
        }
    }
    let transport = text.split_once(':').map_or("", |(transport, _)| transport);
    if OTHER_TRANSPORTS.contains(&transport) {
        return Err("save the image in a file, and write docker-archive:FILE or oci-archive:FILE");
    }
    if text.starts_with(['/', '.', '~']) || text.ends_with(".tar") || text.ends_with(".tar.gz") {
        return Err("write oci:DIR, oci-archive:FILE or docker-archive:FILE for a path");
    }
    if text.starts_with("http://") || text.starts_with("https://") {
        return Err("leave out the URL's scheme");
    }
    text.strip_prefix("docker://").unwrap_or(text).parse().map(Location::Remote)
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let location = parse_location(text)
            .map_err(|reason| Error::Reference { text: text.into(), reason })?;
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        let id_prefix = (digits.len() >= MIN_ID_LEN && is_hex(digits)).then(|| digits.into());
        Ok(Self { location, id_prefix })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.location {
            Location::Local(format, path) => write!(out, "{}{}", format.prefix(), path.display()),
            Location::Remote(Remote { registry, repository, version }) => match version {
                Version::Tag(tag) => write!(out, "{registry}/{repository}:{tag}"),
                Version::Digest(digest) => write!(out, "{registry}/{repository}@{digest}"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_completed_as_docker_does() {
        let digest = Digest::of(b"");
        for (short, full) in [
            ("alpine", "docker.io/library/alpine:latest"),
            ("docker://index.docker.io/alpine:3.20", "docker.io/library/alpine:3.20"),
            ("a__b/c--d.e", "docker.io/a__b/c--d.e:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("Example.COM:5000/a/b:V1", "example.com:5000/a/b:V1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest"),
            (&format!("ghcr.io/a/b:1@{digest}"), &format!("ghcr.io/a/b@{digest}")),
            ("oci:/a/./b/", "oci:/a/b"),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, hint) in [
            ("", "a repository has"),
            ("Alpine", "lower-case"),
            ("a/../b", "a repository has"),
            ("a/b?c", "a repository has"),
            ("alpine:", "a tag has"),
            ("alpine:3 ", "a tag has"),
            ("alpine@sha256:12", "64 hexadecimal"),
            ("host:port/app", "a registry is"),
            ("https://ghcr.io/a/b", "scheme"),
            ("./app", "oci:DIR"),
            ("app.tar", "docker-archive:FILE"),
            ("oci:", "a path must follow"),
            ("docker-daemon:app:1", "save the image"),
        ] {
            let message = text.parse::<Reference>().unwrap_err().to_string();
            assert!(message.contains(hint), "{message}");
        }
    }
}
