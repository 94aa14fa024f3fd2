//! Which pages may connect.

use crate::http::Target;
use crate::http::authority::{Authority, default_port};

/// With the scheme's default port, if it has one and names none.
#[derive(PartialEq)]
struct Origin {
    scheme: String,
    authority: Authority,
}

impl Origin {
    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().trim_end_matches('/').split_once("://")?;
        let named = Authority::parse(rest)?;
        let authority = Authority { port: named.port.or(default_port(scheme)), ..named };
        Some(Self { scheme: scheme.to_ascii_lowercase(), authority })
    }

    /// The scheme is not compared with this connection's, which a proxy in front may have changed.
    fn is_at(&self, own: &Authority) -> bool {
        self.authority.host == own.host && self.authority.port == own.port.or(default_port(&self.scheme))
    }
}

/// Whether `origin` is the host that the request is for.
pub(super) fn is_own(origin: &str, target: &Target) -> bool {
    Origin::parse(origin).zip(target.authority.as_ref()).is_some_and(|(origin, own)| origin.is_at(own))
}

pub(super) fn is_listed(origin: &str, allowed: &[String]) -> bool {
    let parsed = Origin::parse(origin);
    allowed.iter().any(|allowed| {
        allowed == "*"
            || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin)
            || parsed.is_some() && Origin::parse(allowed) == parsed
    })
}
