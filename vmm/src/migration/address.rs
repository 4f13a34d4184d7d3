//! The addresses of a migration.

use std::path::Path;

use super::MigrationTls;
use crate::error::{Result, invalid};

pub enum Address<'a> {
    Unix(&'a Path),
    Tcp { host: &'a str, port: u16, tls: &'a MigrationTls },
}

impl<'a> Address<'a> {
    pub fn parse(url: &'a str, tls: Option<&'a MigrationTls>) -> Result<Self> {
        let (scheme, rest) = url.split_once(':').unwrap_or_default();
        if scheme.eq_ignore_ascii_case("unix") && !rest.is_empty() {
            if !matches!(tls, None | Some(MigrationTls::Off)) {
                invalid!("TLS is for tcp: addresses; only its owner can use a unix: socket");
            }
            return Ok(Self::Unix(rest.as_ref()));
        }
        let (host, port) = rest.rsplit_once(':').unwrap_or_default();
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_tcp = scheme.eq_ignore_ascii_case("tcp") && !host.is_empty() && !host.contains('/');
        let (true, Ok(port)) = (is_tcp, port.parse()) else {
            invalid!("{url:?} is no address for a migration; write unix:PATH or tcp:HOST:PORT");
        };
        let Some(tls) = tls else {
            invalid!(
                "a migration carries the guest's secrets and names the receiver's files, so TCP needs \
                 tls_dir=DIR; on a trusted network, give tls=off, or start `ringlet vm` with \
                 --no-migration-tls"
            );
        };
        Ok(Self::Tcp { host, port, tls })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> String {
        match Address::parse(url, Some(&MigrationTls::Off)) {
            Ok(Address::Unix(path)) => path.display().to_string(),
            Ok(Address::Tcp { host, port, .. }) => format!("{host} {port}"),
            Err(_) => "refused".into(),
        }
    }

    #[test]
    fn an_address_is_a_path_or_a_host_with_a_port() {
        assert_eq!(parse("unix:/run/a:b"), "/run/a:b");
        assert_eq!(parse("TCP:example.org:9000"), "example.org 9000");
        assert_eq!(parse("tcp:[::1]:9000"), "::1 9000");
        for url in ["", "unix:", "/run/a", "tcp:host", "tcp::1", "tcp:host:70000", "tcp://host:1"] {
            assert_eq!(parse(url), "refused", "{url}");
        }
    }

    #[test]
    fn tcp_needs_a_choice_about_tls() {
        let error = Address::parse("tcp:host:1", None).err().unwrap();
        assert!(error.to_string().contains("tls_dir"), "{error}");
    }
}
