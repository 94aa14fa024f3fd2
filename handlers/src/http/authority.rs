//! Hosts and ports in one spelling, so that equal ones compare equal.

use url::{Host, Url};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Authority {
    pub host: Host,
    pub port: Option<u16>,
}

impl Authority {
    /// `None` unless it is `host` or `host:port`. User information is refused, since it serves only to mislead.
    pub fn parse(text: &str) -> Option<Self> {
        if text.contains(['@', '/', '?', '#', '\t', '\r', '\n', ' ']) {
            return None;
        }
        // Drop an IPv6 zone, such as `%eth0`. It names an interface of the sender, and means nothing here.
        let zone = text.find('%').zip(text.find(']')).and_then(|(start, end)| text.get(start..end));
        let text = text.replacen(zone.unwrap_or_default(), "", 1);
        // Use an unknown scheme, because `Url` drops a port that is the default for a scheme that it knows.
        let url = Url::parse(&format!("any://{text}")).ok()?;
        let name = url.host_str()?;
        let host = Host::parse(name.strip_suffix('.').unwrap_or(name)).ok()?;
        Some(Self { host, port: url.port() })
    }

    /// For a setting, which may also be a URL, or an IPv6 address without brackets.
    pub fn typed(text: &str) -> Option<Self> {
        match (Self::of_url(text), text.parse()) {
            (Some((_, authority, _)), _) => Some(authority),
            (_, Ok(address)) => Some(Self { host: Host::Ipv6(address), port: None }),
            _ => Self::parse(text),
        }
    }

    /// Whether no one else's DNS can decide where it leads.
    pub fn is_local(&self) -> bool {
        match &self.host {
            Host::Domain(name) => name == "localhost" || name.ends_with(".localhost"),
            Host::Ipv4(_) | Host::Ipv6(_) => true,
        }
    }

    /// Splits a URL into its scheme, its authority with the port that holds, and the rest as it was written.
    pub fn of_url(url: &str) -> Option<(String, Self, &str)> {
        let (scheme, rest) = url.split_once("://")?;
        let scheme = scheme.to_ascii_lowercase();
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let Self { host, port } = Self::parse(authority)?;
        let port = port.or(default_port(&scheme));
        Some((scheme, Self { host, port }, rest))
    }
}

pub(crate) fn default_port(scheme: &str) -> Option<u16> {
    match scheme {
        "http" | "ws" => Some(80),
        "https" | "wss" => Some(443),
        _ => None,
    }
}
