//! In place of `secure.rs`, in a build without TLS.

use super::connections::Dial;
use super::origin::invalid;
use super::pool::PoolMessage;
use maypole::{ConnectOptions, Context, Scope, StreamId};

#[derive(Default)]
pub(super) struct Secure {}

impl Secure {
    pub fn prepare(&mut self, _: &mut Context<PoolMessage>, dial: Dial) -> Option<(ConnectOptions, Dial)> {
        if dial.origin.is_secure {
            dial.fail(invalid("HTTPS needs the feature `tls-config` of maypole-handlers"));
            return None;
        }
        Some((ConnectOptions::new(), dial))
    }

    pub fn has_agreed_on_http2(_: &Scope, _: StreamId) -> Option<bool> {
        None
    }
}
