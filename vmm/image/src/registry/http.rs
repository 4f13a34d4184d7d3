//! The connection to a registry: HTTPS, or on loopback also plain HTTP.

use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{HeaderName, header};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, TcpConnector};
use ureq::{Agent, Body, Proxy};

use super::tls::{TlsConnector, certificate_directories};
use crate::error::fail;
use crate::manifest::{parse, read_json};
use crate::reference::{DOCKER_HUB, host_of};

pub type Response = ureq::http::Response<Body>;

/// How long a registry may be silent.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const MAX_MESSAGE_CHARS: usize = 300;

pub struct Client {
    pub agent: Agent,
    /// The scheme and the authority.
    origin: String,
    registry: String,
}

fn is_loopback(registry: &str) -> bool {
    let host = host_of(registry);
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

fn is_not_tls(error: &io::Error) -> bool {
    matches!(tls_error(error), Some(rustls::Error::InvalidMessage(_)))
}

/// Gives the error a kind by which a retry can be decided.
fn to_io(error: ureq::Error) -> io::Error {
    match error {
        ureq::Error::Io(error) => error,
        ureq::Error::Timeout(_) => io::Error::new(ErrorKind::TimedOut, error),
        _ => io::Error::other(error),
    }
}

impl Client {
    pub fn new(registry: &str) -> io::Result<Self> {
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let mut client = Self::with_scheme("https", host, registry)?;
        // As in Docker, a registry on this host needs no TLS.
        if is_loopback(registry)
            && let Err(error) = client.agent.get(format!("{}/v2/", client.origin)).call()
            && is_not_tls(&to_io(error))
        {
            client = Self::with_scheme("http", host, registry)?;
        }
        Ok(client)
    }

    fn with_scheme(scheme: &str, host: &str, registry: &str) -> io::Result<Self> {
        let config = Agent::config_builder()
            .user_agent(concat!("ringlet/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // This also holds for redirects and token servers, so no password travels in the clear.
            .https_only(scheme == "https")
            // ureq would give a token to any port of the same host, or else not even to the registry.
            .max_redirects(0)
            .proxy(Proxy::try_from_env().filter(|_| !is_loopback(registry)))
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT))
            .timeout_per_write(Some(TIMEOUT))
            .build();
        let connector = ConnectProxyConnector::default()
            .chain(TcpConnector::default())
            .chain(TlsConnector::new(registry)?);
        Ok(Self {
            agent: Agent::with_parts(config, connector, DefaultResolver::default()),
            origin: format!("{scheme}://{host}"),
            registry: registry.into(),
        })
    }

    /// Follows redirects. Only the registry itself gets the `authorization`, or can ask for one.
    pub fn get(
        &self,
        path: &str,
        headers: &[(HeaderName, String)],
        authorization: Option<&str>,
    ) -> io::Result<Response> {
        let mut url = format!("{}{path}", self.origin);
        for _ in 0..=MAX_REDIRECTS {
            let is_registry = url.starts_with(&format!("{}/", self.origin));
            let mut request = self.agent.get(&url);
            for (name, value) in headers {
                request = request.header(name, value);
            }
            if let Some(value) = authorization.filter(|_| is_registry) {
                request = request.header(header::AUTHORIZATION, value);
            }
            let mut response = request.call().map_err(|error| self.explain(error))?;
            let location =
                response.headers().get(header::LOCATION).and_then(|url| url.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                if !is_registry {
                    response.headers_mut().remove(header::WWW_AUTHENTICATE);
                }
                return Ok(response);
            };
            // A location that begins with a slash replaces the URL from its path on.
            url = match url.match_indices('/').nth(2) {
                Some((path_start, _)) if location.starts_with('/') => {
                    format!("{}{location}", &url[..path_start])
                }
                _ => location.into(),
            };
        }
        fail!("{} redirects more than {MAX_REDIRECTS} times", self.registry);
    }

    /// The error for a request that got no response, with a remedy where one is known.
    pub fn explain(&self, error: ureq::Error) -> io::Error {
        let error = to_io(error);
        let registry = &self.registry;
        let message = match tls_error(&error) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                let path = certificate_directories(registry).remove(0).join("ca.crt");
                format!(
                    "the certificate of {registry} isn't trusted; if you trust its issuer, put that \
                     one's certificate in {}",
                    path.display()
                )
            }
            _ if is_not_tls(&error) => {
                format!("{registry} has no TLS, which every registry needs but one on loopback")
            }
            _ => format!("can't reach {registry}: {error}"),
        };
        io::Error::new(error.kind(), message)
    }
}

/// A response's body, whose errors have kinds like those of [`Client::explain`].
pub struct BodyReader(ureq::BodyReader<'static>);

impl BodyReader {
    pub fn new(response: Response) -> Self {
        Self(response.into_body().into_reader())
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| to_io(error.into()))
    }
}

/// The status of a failed request, and the registry's own words for it.
pub fn describe(response: Response) -> String {
    #[derive(Deserialize)]
    struct Reply {
        errors: Vec<Cause>,
    }
    #[derive(Deserialize)]
    struct Cause {
        message: String,
    }

    let status = response.status();
    let reply = read_json(BodyReader::new(response)).and_then(|bytes| parse::<Reply>(&bytes));
    match reply.as_ref().ok().and_then(|reply| reply.errors.first()) {
        Some(cause) => {
            let message = String::from_iter(cause.message.chars().take(MAX_MESSAGE_CHARS));
            format!("{status}: {message:?}")
        }
        None => status.to_string(),
    }
}
