//! The server that a URL is for.

use hyper::Uri;
use hyper::http::uri::Authority;
use maypole::{BoxError, Error, ErrorKind};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use std::{fmt, io};
use url::Url;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub is_secure: bool,
    pub authority: Authority,
    /// The server has said that a request needs HTTP/1.1.
    pub needs_http1: bool,
}

pub(super) fn invalid(problem: &str) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), format_args!("cannot use a URL: {problem}"))
}

fn malformed(cause: impl Into<BoxError>) -> Error {
    invalid("it is malformed").caused_by(cause)
}

/// Reads a URL as a browser does.
pub(super) fn parse(url: &str) -> Result<Uri, Error> {
    Url::parse(url).map_err(malformed)?.as_str().try_into().map_err(malformed)
}

/// A `Uri` may have letters that need escapes, or a query without a path.
pub(super) fn make_sendable(url: &mut Uri) -> Result<(), Error> {
    let target = url.path_and_query().map_or("/", |target| target.as_str());
    if !target.is_ascii() || target.starts_with('?') {
        *url = utf8_percent_encode(&url.to_string(), CONTROLS).to_string().try_into().map_err(malformed)?;
    }
    Ok(())
}

impl Origin {
    pub fn of(url: &Uri) -> Result<Self, Error> {
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(invalid("it must begin with http:// or https://"));
        };
        if authority.as_str().contains('@') {
            return Err(invalid("a user and a password belong in the Authorization header"));
        }
        let port = authority.as_str()[authority.host().len()..].trim_start_matches(':');
        if authority.host().is_empty() || !port.is_empty() && authority.port_u16().is_none() {
            return Err(invalid("it needs a host, and any port must be a number up to 65535"));
        }
        Ok(Self { is_secure: scheme == "https", authority: authority.clone(), needs_http1: false })
    }

    /// The host and the port.
    pub fn place(&self) -> String {
        let port = self.authority.port_u16().unwrap_or(if self.is_secure { 443 } else { 80 });
        format!("{}:{port}", self.authority.host())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.is_secure { "https" } else { "http" }, self.authority)
    }
}
