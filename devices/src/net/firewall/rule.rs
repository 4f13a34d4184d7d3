//! An entry of an allow-list.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::egress::is_private;

const MAX_NAME_LEN: usize = 253;

/// Something that a guest may reach, as `HOST[:PORT]` or `CIDR[:PORT]`.
///
/// A host is an address, a name, `*.NAME` for all names below one, or `*` for every name. An IPv6
/// address needs brackets before a port.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub struct AllowRule {
    target: Target,
    pub(super) port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Target {
    Network(IpNet),
    /// In lower case. A `*` at its start stands for one or more labels.
    Name(String),
}

pub(super) fn is_label(label: &[u8]) -> bool {
    !label.is_empty()
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

impl AllowRule {
    pub(super) fn has_address(&self, address: IpAddr) -> bool {
        matches!(&self.target, Target::Network(network) if network.contains(&address))
    }

    /// `name` is in lower case, with no dot at its end.
    pub(super) fn has_name(&self, name: &str) -> bool {
        let Target::Name(pattern) = &self.target else { return false };
        pattern.strip_prefix('*').map_or(pattern == name, |suffix| name.ends_with(suffix))
    }
}

impl Target {
    fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(network) = bare.parse().or(bare.parse::<IpAddr>().map(IpNet::from)) {
            return Some(Self::Network(network.trunc()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let labels = name.strip_prefix("*.").unwrap_or(&name);
        // A name that ends in a number is a mistyped address.
        let is_name = labels.split('.').all(|label| is_label(label.as_bytes()))
            && labels.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_err());
        (name == "*" || is_name && name.len() <= MAX_NAME_LEN).then_some(Self::Name(name))
    }

    fn is_never_reachable(&self) -> bool {
        match self {
            Self::Network(network) => {
                is_private(network.network()) && is_private(network.broadcast())
            }
            Self::Name(name) => name == "localhost",
        }
    }
}

impl FromStr for AllowRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let with_port = || {
            let (target, port) = text.rsplit_once(':')?;
            Some((Target::parse(target)?, Some(port.parse().ok().filter(|&port| port != 0)?)))
        };
        let Some((target, port)) =
            Target::parse(text).map(|target| (target, None)).or_else(with_port)
        else {
            return Err(format!(
                "can't allow {text:?}; write a name in ASCII, an address or a network, and no URL, as \
                 in example.com:443, *.example.com, 192.0.2.0/24 or [2001:db8::1]:443"
            ));
        };
        if target.is_never_reachable() {
            return Err(format!(
                "can't allow {text:?}: a guest reaches no link-local address or metadata service, and \
                 the host's loopback only through a host port"
            ));
        }
        Ok(Self { target, port })
    }
}

impl fmt::Display for AllowRule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.target {
            Target::Network(network) => write!(out, "{network}")?,
            Target::Name(name) => write!(out, "{name}")?,
        }
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

impl From<AllowRule> for String {
    fn from(rule: AllowRule) -> Self {
        rule.to_string()
    }
}

impl TryFrom<String> for AllowRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_have_one_normal_form() {
        for (text, normal) in [
            ("Example.COM.:443", "example.com:443"),
            ("*.example.com", "*.example.com"),
            ("*:443", "*:443"),
            ("192.0.2.7/24:80", "192.0.2.0/24:80"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("2001:db8::1:443", "2001:db8::1:443/128"),
            ("[2001:db8::1]:443", "2001:db8::1/128:443"),
        ] {
            assert_eq!(text.parse::<AllowRule>().unwrap().to_string(), normal);
            assert_eq!(normal.parse::<AllowRule>(), text.parse());
        }
        let wrong =
            ["", "https://example.com", "a:0", "a:65536", "192.0.2", "*a.com", "a..b", "é.fr"];
        for text in wrong.iter().chain(&["localhost:80", "127.0.0.1", "::1", "169.254.0.0/16"]) {
            assert!(text.parse::<AllowRule>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_wildcard_covers_whole_labels() {
        let rule: AllowRule = "*.example.com".parse().unwrap();
        assert!(rule.has_name("a.example.com") && rule.has_name("a.b.example.com"));
        for name in ["example.com", "anexample.com", "a.example.com.evil"] {
            assert!(!rule.has_name(name), "{name}");
        }
    }
}
