//! Hosts and ports in one spelling, so that equal ones compare equal.

use std::net::{Ipv4Addr, Ipv6Addr};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Authority {
    pub host: String,
    pub port: Option<u16>,
}

impl Authority {
    /// `None` unless it is `host` or `host:port`. User information is refused, since it serves only to mislead.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => {
                let (address, port) = rest.split_once(']')?;
                // An interface means something only to the sender.
                let address = address.split_once('%').map_or(address, |(address, _)| address);
                (format!("[{}]", address.parse::<Ipv6Addr>().ok()?), port)
            }
            None => {
                let (name, port) = text.split_at(text.find(':').unwrap_or(text.len()));
                let name = decode_unreserved(name).to_ascii_lowercase();
                let is_allowed = |byte: u8| is_unreserved(byte) || b"%!$&'()*+,;=".contains(&byte);
                let name = name.strip_suffix('.').unwrap_or(&name);
                (Some(name).filter(|name| !name.is_empty() && name.bytes().all(is_allowed))?.to_owned(), port)
            }
        };
        let port = match port {
            "" | ":" => None,
            _ => Some(
                port.strip_prefix(':').filter(|port| port.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()?,
            ),
        };
        Some(Self { host, port })
    }

    /// Whether no one else's DNS can decide where it leads.
    pub fn is_local(&self) -> bool {
        let is_address = self.host.starts_with('[') || self.host.parse::<Ipv4Addr>().is_ok();
        is_address || self.host == "localhost" || self.host.ends_with(".localhost")
    }
}

pub(crate) fn default_port(scheme: &str) -> Option<u16> {
    match scheme.to_ascii_lowercase().as_str() {
        "http" | "ws" => Some(80),
        "https" | "wss" => Some(443),
        _ => None,
    }
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

/// Undoes the escapes that mean nothing, such as `%7E` for `~`. The others stay, since `%2F` is not `/`.
pub(crate) fn decode_unreserved(text: &str) -> String {
    let mut parts = text.split('%');
    let mut decoded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = part.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        // After a stray percent sign, decoding could make a new escape.
        let is_safe = !decoded.as_bytes()[decoded.len().saturating_sub(2)..].contains(&b'%');
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if is_unreserved(byte) && is_safe => {
                decoded.push(byte.into());
                decoded.push_str(&part[2..]);
            }
            _ => decoded.extend(["%", part]),
        }
    }
    decoded
}
