//! The command line of `join`.

use crate::values;
use maypole::{ConnectOptions, Endpoint, Error};
use maypole_handlers::tls::{self, Tls};
use std::path::PathBuf;
use std::sync::Arc;

/// The flags of `join`.
#[derive(Debug, clap::Args)]
pub struct Flags {
    #[arg(value_name = "ADDR", value_parser = values::address)]
    #[arg(help = "The server: PORT (on loopback), HOST:PORT, [IPV6]:PORT or unix:PATH")]
    pub(super) address: Endpoint,

    /// What the others will call you
    #[arg(long)]
    pub(super) name: String,

    /// Speak TLS, and check the server's certificate against the system's roots
    #[arg(long)]
    tls: bool,

    /// Trust the certificates in this file instead
    #[arg(long, value_name = "PEM", requires = "tls")]
    ca: Option<PathBuf>,

    /// After joining, keep trying to reconnect even if the server has stopped. Piped input then gets history and
    /// reconnects, as a terminal does
    #[arg(long)]
    pub(super) reconnect: bool,
}

impl Flags {
    pub(super) fn connect_options(&self) -> Result<ConnectOptions, Error> {
        let options = ConnectOptions::new();
        if !self.tls {
            return Ok(options);
        }
        let config = Arc::new(self.ca.as_ref().map_or_else(tls::client_config, tls::client_config_trusting)?);
        let host = self.address.host().unwrap_or("localhost".into());
        Ok(options.layer(move || Tls::client(config.clone(), &host)))
    }
}
