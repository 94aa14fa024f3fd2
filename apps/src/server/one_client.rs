//! A server that systemd has started for one client, with `Accept=yes`.

use super::Server;
use crate::systemd::{PassedListener, PassedSocket};
use maypole::{Error, Handle, Handler, ShutdownHandle, StreamOptions};
use maypole_handlers::ProxyProtocol;
use maypole_handlers::tls::Tls;

struct ShutDownOnDrop(ShutdownHandle);

impl Drop for ShutDownOnDrop {
    fn drop(&mut self) {
        self.0.shutdown();
    }
}

impl Server {
    /// Gives a passed connection, if there is one, to `handler` on the first loop. The server then ends with that.
    /// Comes before `main_places`.
    pub fn adopt_client<H: Handler>(&mut self, handler: &Handle<H>, options: StreamOptions) -> Result<(), Error> {
        let passed = self.passed.extract_if(.., |passed| matches!(passed.socket(), PassedSocket::Connection(_))).next();
        let Some(PassedSocket::Connection(socket)) = passed.map(PassedListener::into_socket) else { return Ok(()) };
        self.has_other_place = true;
        let tls = self.certificate.as_ref().map(|certificate| certificate.server_config()).transpose()?;
        let shutdown = self.group.first().shutdown_handle();
        self.group.first().with(handler, |_, cx| {
            let stream = cx.adopt(socket)?;
            cx.configure(stream, |_| options.idle_timeout(self.idle_timeout))?;
            cx.set_state(stream, ShutDownOnDrop(shutdown));
            if self.has_proxy {
                cx.add_layer(stream, ProxyProtocol::new());
            }
            if let Some(config) = tls {
                cx.add_layer(stream, Tls::server(config.into()));
            }
            Ok(())
        })?
    }
}
