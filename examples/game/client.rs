//! A player's connection, which keeps the host's copy of the world up to date.

use crate::protocol::{self, Event, Positions};
use crate::world::{Point, World};
use maypole::framing::Lines;
use maypole::{Closed, Context, Endpoint, Handler, Result, StreamId};
use maypole_handlers::tls::{Fingerprint, client_config_pinned};
use std::net::{IpAddr, SocketAddr};

pub struct Client {
    address: Endpoint,
    key: Fingerprint,
    connection: Option<StreamId>,
    events: Option<StreamId>,
    heading: Point,
    /// This player's id, once the server has told it.
    pub me: Option<i32>,
}

impl Client {
    /// Only a server on this machine needs no `key`.
    pub fn new(address: &str, key: Option<Fingerprint>) -> Result<Self> {
        let address = Endpoint::from(address);
        let is_local = |host: String| {
            host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        let key = match key {
            Some(key) => key,
            None if address.host().is_some_and(is_local) => protocol::local_key()?.fingerprint(),
            None => return Err(format!("{address} is another machine, so give the key that its server printed").into()),
        };
        Ok(Self { address, key, connection: None, events: None, heading: [0, 0], me: None })
    }

    pub fn steer(&mut self, cx: &mut Context, heading @ [x, y]: Point) {
        if let Some(events) = self.events.filter(|_| heading != self.heading) {
            self.heading = heading;
            cx.write(events, format!("{x} {y}\n"));
        }
    }
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let mut tls = client_config_pinned(self.key)?;
        tls.alpn_protocols = vec![protocol::ALPN.into()];
        let connection = cx.connect_quic(self.address.clone(), tls.into(), &protocol::options());
        let events = cx.open_quic_stream(connection)?;
        cx.set_framing(events, Lines::new(64));
        // The server learns of a stream only from its first bytes.
        cx.write(events, "0 0\n");
        self.connection = Some(connection);
        self.events = Some(events);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, _: StreamId, line: &[u8]) -> Result {
        let event = Event::parse(str::from_utf8(line)?)?;
        Ok(cx.with_host(|world: &mut World, _| match event {
            Event::You(id) => self.me = Some(id),
            Event::Score(id, score) => world.players.entry(id).or_default().score = score,
            Event::Left(id) => _ = world.players.remove(&id),
            Event::Coin(at) => world.coin = at,
        })?)
    }

    fn on_datagram(&mut self, cx: &mut Context, _: StreamId, _: SocketAddr, datagram: &[u8]) -> Result {
        let Positions { step, players } = Positions::parse(str::from_utf8(datagram)?)?;
        Ok(cx.with_host(|world: &mut World, _| {
            for (id, at) in players {
                // A datagram can come after a later one, or before the event that its player has joined.
                if let Some(player) = world.players.get_mut(&id).filter(|player| player.step < step) {
                    player.at = at;
                    player.step = step;
                }
            }
        })?)
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        match self.connection {
            // The connection's own end comes next, and says why.
            Some(connection) if connection != stream => cx.close(connection),
            _ => {
                cx.stop();
                if let Some(error) = closed.error() {
                    return Err(error.to_string().into());
                }
            }
        }
        Ok(())
    }
}
