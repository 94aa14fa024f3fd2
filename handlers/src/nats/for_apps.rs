//! What `maypole-apps` needs for its own use of JetStream. It has the types of async-nats, so it is no API, and can
//! change in any release.

use super::url::Servers;
use super::{Options, client};
use async_nats::{Client, ConnectOptions};
use maypole::Error;

pub fn check_url(url: &str) -> Result<(), Error> {
    Servers::parse(url).map(drop)
}

pub async fn connect(url: &str, adjust: impl FnOnce(ConnectOptions) -> ConnectOptions) -> Result<Client, Error> {
    let servers = Servers::parse(url)?;
    let settings = adjust(client::login(&Options::new(), servers.credentials.clone()));
    client::dial(settings, servers).await
}
