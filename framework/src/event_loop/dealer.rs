//! A group's own listeners.

use super::group::Group;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::runtime::context::Context;
use crate::runtime::handle::Handle;
use crate::runtime::handler::Handler;
use crate::stream::ListenOptions;
use std::net::SocketAddr;

/// Owns the listeners, so that they outlive a restart of any handler that they serve.
pub(super) struct Dealer;

impl Handler for Dealer {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.run_in_background();
        Ok(())
    }

    // It stays, for listeners that are open during a shutdown.
    fn on_shutdown(&mut self, _: &mut Context) -> Result {
        Ok(())
    }
}

/// # Listening
impl Group {
    /// Listens as [`Scope::listen`](crate::Scope::listen) does, and gives the connections to `handlers` in turn.
    ///
    /// The listener belongs to the group, and does not keep it running. By default it closes at a shutdown.
    /// [`listener_addr`](Self::listener_addr) gives the address for its id.
    ///
    /// Like [`EventLoop::with`](crate::EventLoop::with), it first starts the handlers that the first loop has by then.
    pub fn listen<H: ?Sized, M>(
        &mut self,
        at: impl Into<Endpoint>,
        handlers: &[Handle<H, M>],
    ) -> Result<ListenerId, Error> {
        self.listen_with(at, handlers, &ListenOptions::new())
    }

    /// Like [`listen`](Self::listen), with options.
    pub fn listen_with<H: ?Sized, M>(
        &mut self,
        at: impl Into<Endpoint>,
        handlers: &[Handle<H, M>],
        options: &ListenOptions,
    ) -> Result<ListenerId, Error> {
        let at = at.into();
        if handlers.is_empty() {
            return Err(Error::invalid(format_args!("cannot listen on {at}: no handler would get its connections")));
        }
        let options = options.clone().deal_to(handlers.iter().map(Handle::address));
        let first = &mut self.local[0];
        let dealer = self.dealer.get_or_insert_with(|| first.spawn(Dealer));
        first.with(dealer, |_, cx| cx.listen_with(at, &options))?
    }

    /// The address of a TCP listener of the group's or of its first loop, with the real port if it asked for 0.
    pub fn listener_addr(&mut self, listener: ListenerId) -> Result<SocketAddr, Error> {
        self.local[0].state.listeners.local_addr(listener.0)
    }
}
