//! Reads the URL of NATS. Its secrets are taken out here, so that no error or log further on can have them.

use super::Credentials;
use async_nats::ServerAddr;
use maypole::{Error, ErrorKind};
use percent_encoding::percent_decode_str;
use std::io;

const EXPECTED: &str = "a NATS URL looks like nats://HOST:PORT or tls://USER:PASSWORD@HOST, with any of , / ? # % @ in a \
                        password percent-encoded";

/// What a NATS URL says, for a program that has its own client too.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Servers {
    /// One for each server, without any secret.
    pub urls: Vec<String>,
    /// The user and password, or the token.
    pub credentials: Option<Credentials>,
}

impl Servers {
    /// Parses what [`Nats::connect`](super::Nats::connect) takes. The error quotes nothing of it.
    pub fn parse(urls: &str) -> Result<Self, Error> {
        // Any part of a wrong URL may be a password.
        Self::try_parse(urls).ok_or_else(|| Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), EXPECTED))
    }

    fn try_parse(urls: &str) -> Option<Self> {
        let mut servers = Self { urls: Vec::new(), credentials: None };
        for text in urls.split(',').map(str::trim).filter(|text| !text.is_empty()) {
            let mut url = text.parse::<ServerAddr>().ok().filter(|address| !address.is_websocket())?.into_inner();
            if !matches!(url.path(), "" | "/") || url.query().is_some() || url.fragment().is_some() {
                return None;
            }
            if text.contains('@') {
                let user = Some(decode(url.username())).filter(|user| !user.is_empty())?;
                let credentials = Some(match url.password() {
                    Some(password) => Credentials::Password { user, password: decode(password) },
                    None => Credentials::Token(user),
                });
                // Require the same credentials for all servers. Otherwise a password with a comma would be split, and
                // its first part taken for a host.
                if !servers.urls.is_empty() && credentials != servers.credentials {
                    return None;
                }
                servers.credentials = credentials;
            }
            url.set_password(None).and(url.set_username("")).ok()?;
            servers.urls.push(url.into());
        }
        (!servers.urls.is_empty()).then_some(servers)
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
