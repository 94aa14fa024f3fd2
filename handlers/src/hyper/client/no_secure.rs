//! In place of `secure.rs`, in a build without TLS.

use super::connection::Opened;
use super::origin::{Origin, invalid};
use super::pool::PoolMessage;
use maypole::{ConnectOptions, Context, Scope, StreamId};

#[derive(Default)]
pub(super) struct Secure {}

impl Secure {
    pub fn prepare(
        &mut self,
        _: &mut Context<PoolMessage>,
        origin: &Origin,
        opened: Opened,
    ) -> Option<(ConnectOptions, Opened)> {
        if origin.is_secure {
            let _ = opened.send(Err(invalid("HTTPS needs the feature `tls-config` of maypole-handlers")));
            return None;
        }
        Some((ConnectOptions::new(), opened))
    }

    pub fn has_agreed_on_http2(_: &Scope, _: StreamId) -> Option<bool> {
        None
    }
}
