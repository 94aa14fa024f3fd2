//! Reads the URL of NATS. Its secrets are taken out here, so that no error or log further on can have them.

use super::options::Credentials;
use async_nats::ServerAddr;
use maypole::{Error, ErrorKind};
use percent_encoding::percent_decode_str;
use std::io;

const EXPECTED: &str = "a NATS URL looks like nats://HOST:PORT or tls://USER:PASSWORD@HOST, with any of , / ? # % @ in a \
                        password percent-encoded";

pub(super) struct Servers {
    pub addresses: Vec<ServerAddr>,
    pub credentials: Option<Credentials>,
}

impl Servers {
    pub fn parse(urls: &str) -> Result<Self, Error> {
        // It quotes nothing, since any part of a wrong URL may be a password.
        Self::try_parse(urls).ok_or_else(|| Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), EXPECTED))
    }

    fn try_parse(urls: &str) -> Option<Self> {
        let mut servers = Self { addresses: Vec::new(), credentials: None };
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
                // Otherwise what came before may be the start of a password with a comma, and no host.
                if !servers.addresses.is_empty() && credentials != servers.credentials {
                    return None;
                }
                servers.credentials = credentials;
            }
            url.set_password(None).and(url.set_username("")).ok()?;
            servers.addresses.push(ServerAddr::from_url(url).ok()?);
        }
        (!servers.addresses.is_empty()).then_some(servers)
    }

    pub fn describe(&self) -> String {
        self.addresses.iter().map(|address| address.clone().into_inner().to_string()).collect::<Vec<_>>().join(", ")
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
