//! What a request asks for, and of whom.

use super::authority::{Authority, default_port};
use maypole::{Error, ErrorKind};
use std::net::SocketAddr;

/// The host, path and query of a request, whether its first line has a path or a whole URL.
///
/// ```
/// use maypole_handlers::http::{Target, httparse};
///
/// let mut headers = [httparse::EMPTY_HEADER; 4];
/// let mut request = httparse::Request::new(&mut headers);
/// request.parse(b"GET http://Example.COM:80/%7Eann?page=2 HTTP/1.1\r\nHost: example.com\r\n\r\n")?;
/// let target = Target::of(&request)?;
/// assert_eq!((target.path(), target.query()), ("/~ann", Some("page=2")));
/// assert!(target.is_for("example.com"));
/// # Ok::<(), maypole::BoxError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Target {
    pub(crate) authority: Option<Authority>,
    path: String,
    query: Option<String>,
}

fn malformed(problem: &str) -> Error {
    Error::new(ErrorKind::Protocol, problem)
}

impl Target {
    /// Parses the target and the `Host` header of `request`.
    ///
    /// Fails if either is malformed, if there is more than one `Host` header, or if a request of HTTP/1.1 has none.
    /// Respond to such a request with status 400.
    pub fn of(request: &httparse::Request<'_, '_>) -> Result<Self, Error> {
        let mut authority = host_header(request)?;
        let mut rest = request.path.unwrap_or_default();
        if request.method == Some("CONNECT") {
            authority = Some(Authority::parse(rest).ok_or_else(|| malformed("CONNECT needs a host and a port"))?);
            rest = "";
        } else if !rest.starts_with('/') && (request.method, rest) != (Some("OPTIONS"), "*") {
            let url = Authority::of_url(rest).filter(|(scheme, ..)| default_port(scheme).is_some());
            let (_, named, path) = url.ok_or_else(|| malformed("the target is neither a path nor an HTTP URL"))?;
            // The URL's host takes the place of the header's.
            authority = Some(named);
            rest = path;
        }
        let (path, query) = rest.split_once('?').map_or((rest, None), |(path, query)| (path, Some(query.to_owned())));
        Ok(Self { authority, path: if path.is_empty() { "/".into() } else { decode_unreserved(path) }, query })
    }

    /// Returns the path, which may contain `..`. Only the percent-escapes of letters, digits and `-._~` are decoded.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the query string after the `?`, exactly as it was sent.
    pub fn query(&self) -> Option<&str> {
        self.query.as_deref()
    }

    /// Returns whether the request is addressed to `host`, in any equivalent spelling.
    ///
    /// `example.com` matches any port, and `example.com:8000` matches only that port. So does a URL.
    ///
    /// Respond with status 421 to requests for hosts that are not yours. This protects against DNS rebinding, in which
    /// an attacker's web page points its own host name at your server.
    pub fn is_for(&self, host: &str) -> bool {
        let (Some(asked), Some(own)) = (&self.authority, Authority::typed(host.trim())) else { return false };
        // A request with no port matches both 80 and 443, because a proxy in front may have changed the scheme.
        let has_port = |port| asked.port.map_or([80, 443].contains(&port), |asked| asked == port);
        asked.host == own.host && own.port.is_none_or(has_port)
    }

    /// Returns whether a request from `peer` may come from a web page that has pointed its own name at this machine.
    ///
    /// That is so if `peer` is on loopback, and the host is neither an IP address, `localhost` nor a name under that.
    /// Respond with status 421, unless the request [is for](Self::is_for) a name of yours.
    pub fn may_be_rebound(&self, peer: SocketAddr) -> bool {
        peer.ip().to_canonical().is_loopback() && self.authority.as_ref().is_some_and(|asked| !asked.is_local())
    }
}

fn host_header(request: &httparse::Request<'_, '_>) -> Result<Option<Authority>, Error> {
    let mut lines = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let value = match lines.next() {
        Some(header) => header.value.trim_ascii(),
        None if request.version == Some(0) => return Ok(None),
        None => return Err(malformed("the Host header is missing")),
    };
    if lines.next().is_some() {
        return Err(malformed("there is more than one Host header"));
    }
    if value.is_empty() {
        return Ok(None);
    }
    str::from_utf8(value)
        .ok()
        .and_then(Authority::parse)
        .map(Some)
        .ok_or_else(|| malformed("the Host header is malformed"))
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

/// Undoes the escapes that mean nothing, such as `%7E` for `~`. The others stay, since `%2F` is not `/`.
fn decode_unreserved(text: &str) -> String {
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
