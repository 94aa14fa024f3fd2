//! A player's connection, which keeps the host's copy of the world up to date.

use crate::world::{Point, World, numbers};
use maypole::framing::Lines;
use maypole::{Closed, ConnectOptions, Context, Handler, Result, StreamId, StreamOptions};

pub struct Client {
    address: String,
    server: Option<StreamId>,
    heading: Point,
    /// This player's id, once the server has told it.
    pub me: Option<i32>,
}

impl Client {
    pub fn new(address: String) -> Self {
        Self { address, server: None, heading: [0, 0], me: None }
    }

    pub fn steer(&mut self, cx: &mut Context, heading @ [x, y]: Point) {
        if let Some(server) = self.server.filter(|_| heading != self.heading) {
            self.heading = heading;
            cx.write(server, format!("{x} {y}\n"));
        }
    }
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let server =
            cx.connect_with(self.address.as_str(), &ConnectOptions::new().stream(StreamOptions::new().nodelay(true)));
        cx.set_framing(server, Lines::new(16 * 1024));
        self.server = Some(server);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, _: StreamId, line: &[u8]) -> Result {
        let line = str::from_utf8(line)?;
        if let Some(id) = line.strip_prefix("you ") {
            self.me = Some(numbers::<1>(id)?[0]);
            return Ok(());
        }
        let latest = World::parse(line)?;
        Ok(cx.with_host(|world: &mut World, _| *world = latest)?)
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        cx.stop();
        closed.error().map_or(Ok(()), |error| Err(error.to_string().into()))
    }
}
