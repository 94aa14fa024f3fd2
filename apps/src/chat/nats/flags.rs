//! Where NATS is, and how to log in.

use clap::builder::TypedValueParser;
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::{Credentials, Servers};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::{env, io};

/// Stands for `--nats` without a value. No URL has a space.
const FROM_ENVIRONMENT: &str = "from NATS_URL";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Be one chat with all servers on this NATS, which needs JetStream: nats://HOST:PORT or tls://USER:PASSWORD@HOST.
    /// May be repeated for a cluster. Without a value, the URL is that of NATS_URL
    #[arg(long, value_name = "URL", value_parser = UrlParser, conflicts_with = "record")]
    #[arg(num_args = 0..=1, default_missing_value = FROM_ENVIRONMENT)]
    nats: Vec<String>,

    /// Log in to NATS with this .creds file, or with the NKey seed in this file
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_creds: Option<PathBuf>,
}

/// Unlike `clap`'s own parser, its error does not quote the value, which may have a password.
#[derive(Clone)]
struct UrlParser;

impl TypedValueParser for UrlParser {
    type Value = String;

    fn parse_ref(&self, command: &clap::Command, _: Option<&clap::Arg>, url: &OsStr) -> Result<String, clap::Error> {
        let invalid = |problem: String| command.clone().error(clap::error::ErrorKind::InvalidValue, problem);
        let (source, url) = if url == FROM_ENVIRONMENT {
            ("NATS_URL", env::var_os("NATS_URL").ok_or_else(|| invalid("--nats needs a URL, or NATS_URL".into()))?)
        } else {
            ("--nats", url.into())
        };
        let url = url.to_string_lossy();
        Servers::parse(&url).map_err(|error| invalid(format!("{source}: {error}")))?;
        Ok(url.into())
    }
}

impl Flags {
    /// `None` without `--nats`.
    pub fn servers(&self) -> Result<Option<Servers>, Error> {
        if self.nats.is_empty() {
            return Ok(None);
        }
        let mut servers = Servers::parse(&self.nats.join(",")).map_err(|_| {
            Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), "--nats: only the first URL may differ in its login")
        })?;
        if let Some(path) = &self.nats_creds {
            servers.credentials = Some(Credentials::read(path)?);
        }
        Ok(Some(servers))
    }
}
