//! Where to listen or connect.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// Where to listen or connect: `"host:port"`, `("host", port)`, a [`SocketAddr`], or several to try in order.
///
/// Unlike [`std::net::ToSocketAddrs`], making one looks nothing up, so the loop can do that off its thread.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint(pub(crate) Place);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Place {
    Addresses(Vec<SocketAddr>),
    /// `host:port`, not yet checked.
    Name(String),
}

impl From<&str> for Endpoint {
    fn from(text: &str) -> Self {
        text.parse::<SocketAddr>().map_or_else(|_| Self(Place::Name(text.to_owned())), Self::from)
    }
}

impl From<String> for Endpoint {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Endpoint {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<(&str, u16)> for Endpoint {
    fn from((host, port): (&str, u16)) -> Self {
        match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).into(),
            Err(_) => format!("{host}:{port}").into(),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        vec![address].into()
    }
}

impl From<Vec<SocketAddr>> for Endpoint {
    fn from(addresses: Vec<SocketAddr>) -> Self {
        Self(Place::Addresses(addresses))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Name(name) => write!(f, "{}", name.escape_debug()),
            Place::Addresses(addresses) if addresses.is_empty() => f.write_str("an empty list"),
            Place::Addresses(addresses) => {
                f.write_str(&addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(" or "))
            }
        }
    }
}
