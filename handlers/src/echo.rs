use maypole::{Context, Handler, Result, StreamId};
use std::net::SocketAddr;

/// Echoes every byte and datagram back to its sender, on all listeners and streams that it is given.
///
/// ```no_run
/// # fn main() -> maypole::Result {
/// let mut event_loop = maypole::EventLoop::new()?;
/// let echo = event_loop.spawn(maypole_handlers::Echo);
/// event_loop.with(&echo, |_, cx| cx.listen("127.0.0.1:7000"))??;
/// # Ok(event_loop.run()?)
/// # }
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Echo;

impl Handler for Echo {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(())
    }

    fn on_datagram(&mut self, cx: &mut Context, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        cx.send_to(socket, from, data);
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}
