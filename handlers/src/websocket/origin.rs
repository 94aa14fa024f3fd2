//! Which pages may connect.

use crate::http::Target;
use crate::http::authority::{Authority, default_port};

fn parse(origin: &str) -> Option<(String, Authority)> {
    let (scheme, authority, rest) = Authority::of_url(origin.trim().trim_end_matches('/'))?;
    rest.is_empty().then_some((scheme, authority))
}

/// Whether `origin` is the host that the request is for. Its scheme is not compared with this connection's, which a proxy
/// in front may have changed.
pub(super) fn is_own(origin: &str, target: &Target) -> bool {
    let (Some((scheme, page)), Some(own)) = (parse(origin), &target.authority) else { return false };
    page.host == own.host && page.port == own.port.or(default_port(&scheme))
}

pub(super) fn is_listed(origin: &str, allowed: &[String]) -> bool {
    let parsed = parse(origin);
    allowed.iter().any(|allowed| {
        allowed == "*"
            || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin)
            || parsed.is_some() && parse(allowed) == parsed
    })
}
