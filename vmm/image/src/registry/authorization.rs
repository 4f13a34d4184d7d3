//! Answers a registry's challenge, with a password or with a token from its token server.

use std::io;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use docker_credential::DockerCredential;
use http_auth::{ChallengeParser, ChallengeRef};
use parking_lot::Mutex;
use serde::Deserialize;
use ureq::http::header;

use super::http::{BodyReader, Client, Response};
use super::logins::{self, Login};
use crate::error::{Context, fail};
use crate::manifest::{parse, read_json};
use crate::reference::Remote;

pub struct Authorization<'a> {
    remote: &'a Remote,
    /// Looked for only when the registry asks, since a credential helper may prompt the user.
    login: OnceLock<Option<Login>>,
    header: Mutex<Option<String>>,
}

/// Servers send either key, or both.
#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
}

fn parameter(challenge: &ChallengeRef, name: &str) -> Option<String> {
    let (_, value) = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.to_unescaped())
}

impl<'a> Authorization<'a> {
    pub fn new(remote: &'a Remote) -> Self {
        Self { remote, login: OnceLock::new(), header: Mutex::default() }
    }

    /// The value of the `Authorization` header, once there has been a challenge.
    pub fn header(&self) -> Option<String> {
        self.header.lock().clone()
    }

    fn login(&self) -> Option<&Login> {
        self.login.get_or_init(|| logins::find(self.remote)).as_ref()
    }

    /// What the user can do about a refusal.
    pub fn remedy(&self) -> String {
        let registry = &self.remote.registry;
        match self.login() {
            Some(Login { file, .. }) => format!(
                "check the image's name, or renew the login in {} with `docker login {registry}` or \
                 `podman login {registry}`",
                file.display()
            ),
            None => format!(
                "check the image's name, or log in with `docker login {registry}` or \
                 `podman login {registry}`"
            ),
        }
    }

    /// Renews the [`header`](Self::header). If a token server refuses, this returns its response.
    pub fn answer(&self, refusal: &Response, client: &Client) -> io::Result<Option<Response>> {
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE);
        let texts = headers.iter().filter_map(|value| value.to_str().ok());
        let challenges =
            Vec::from_iter(texts.flat_map(|text| ChallengeParser::new(text).map_while(Result::ok)));
        let find =
            |scheme| challenges.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
        let credential = self.login().map(|login| &login.credential);
        if let Some(challenge) = find("Bearer") {
            let response = self.request_token(challenge, credential, client)?;
            if !response.status().is_success() {
                return Ok(Some(response));
            }
            let reply =
                read_json(BodyReader::new(response)).and_then(|bytes| parse::<Token>(&bytes));
            let Token { token, access_token } = reply.context("the token server's reply")?;
            let token = token.into_iter().chain(access_token).find(|token| !token.is_empty());
            *self.header.lock() = token.map(|token| format!("Bearer {token}"));
        } else if let (Some(_), Some(DockerCredential::UsernamePassword(user, password))) =
            (find("Basic"), credential)
        {
            *self.header.lock() = Some(basic(user, password));
        }
        Ok(None)
    }

    fn request_token(
        &self,
        challenge: &ChallengeRef,
        credential: Option<&DockerCredential>,
        client: &Client,
    ) -> io::Result<Response> {
        let Some(realm) = parameter(challenge, "realm") else {
            fail!("{} asks for a token, and names no server for it", self.remote.registry);
        };
        let mut fields = vec![("scope", format!("repository:{}:pull", self.remote.repository))];
        fields.extend(parameter(challenge, "service").map(|service| ("service", service)));
        let response = match credential {
            Some(DockerCredential::IdentityToken(token)) => {
                fields.push(("grant_type", "refresh_token".into()));
                fields.push(("refresh_token", token.clone()));
                fields.push(("client_id", "ringlet".into()));
                client.agent.post(realm).send_form(fields)
            }
            Some(DockerCredential::UsernamePassword(user, password)) => {
                let request = client.agent.get(realm).query_pairs(fields);
                request.header(header::AUTHORIZATION, basic(user, password)).call()
            }
            None => client.agent.get(realm).query_pairs(fields).call(),
        };
        response.map_err(|error| client.explain(error)).context("the token server")
    }
}
