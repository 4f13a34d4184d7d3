//! The credentials that `podman login` and `docker login` have stored.

use std::path::PathBuf;
use std::{env, fs};

use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};

use crate::manifest::without_bom;
use crate::reference::{DOCKER_HUB, Remote};

/// The key under which Docker stores a login to its hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

pub struct Login {
    pub credential: DockerCredential,
    /// The file that has it, or that names its helper.
    pub file: PathBuf,
}

/// In the order of `containers-auth.json(5)`.
fn files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = |path| env::home_dir().map(|home| home.join(path));
    let runtime = match variable("XDG_RUNTIME_DIR") {
        Some(directory) => directory.join("containers/auth.json"),
        None => format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into(),
    };
    let config = variable("XDG_CONFIG_HOME").or_else(|| in_home(".config"));
    let docker = variable("DOCKER_CONFIG").or_else(|| in_home(".docker"));
    let mut files = vec![variable("REGISTRY_AUTH_FILE").unwrap_or(runtime)];
    files.extend(config.map(|directory| directory.join("containers/auth.json")));
    files.extend(docker.map(|directory| directory.join("config.json")));
    files
}

/// From the most particular to the least. podman can keep a login for a part of a registry.
fn keys(Remote { registry, repository, .. }: &Remote) -> Vec<String> {
    let path = format!("{registry}/{repository}/");
    let mut keys = Vec::from_iter(path.rmatch_indices('/').map(|(end, _)| path[..end].to_owned()));
    if registry == DOCKER_HUB {
        keys.push(DOCKER_HUB_KEY.into());
    }
    keys
}

/// A file that can't be used is passed over with a warning, since the image may need no login.
pub fn find(remote: &Remote) -> Option<Login> {
    for file in files() {
        let Ok(text) = fs::read(&file) else { continue };
        for key in keys(remote) {
            match get_credential_from_reader(without_bom(&text), &key) {
                Ok(DockerCredential::UsernamePassword(user, _)) if user.is_empty() => {}
                Ok(credential) => return Some(Login { credential, file }),
                // A helper fails when it has no login for the key.
                Err(
                    CredentialRetrievalError::NoCredentialConfigured
                    | CredentialRetrievalError::HelperFailure { .. },
                ) => {}
                Err(error) => {
                    tracing::warn!("can't use the logins in {}: {error}", file.display());
                    break;
                }
            }
        }
    }
    None
}
