//! The server's end of the players' connections.

use crate::protocol::{Event, POSITIONS_AT_ONCE, Positions};
use crate::world::{Player, World, anywhere, numbers};
use maypole::framing::Lines;
use maypole::{Closed, Context, Handler, ListenerId, Result, StreamId};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Players {
    ids: BTreeMap<StreamId, i32>,
    joined: i32,
}

impl Handler for Players {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        self.joined += 1;
        let id = self.joined;
        cx.set_framing(stream, Lines::new(32));
        cx.write(stream, Event::You(id).to_string());
        cx.with_host(|world: &mut World, cx| {
            let scores = world.players.iter().map(|(&id, player)| Event::Score(id, player.score));
            for event in scores.chain([Event::Coin(world.coin)]) {
                cx.write(stream, event.to_string());
            }
            world.players.insert(id, Player { at: anywhere(), ..Player::default() });
        })?;
        self.ids.insert(stream, id);
        self.announce(cx, Event::Score(id, 0));
        Ok(())
    }

    /// A line is a heading, such as `1 0`. Anything else costs that player's connection, and no more.
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let heading = numbers(str::from_utf8(line)?)?.map(i32::signum);
        let steer = |player: &mut Player| player.heading = heading;
        cx.with_host(|world: &mut World, _| world.players.get_mut(&self.ids[&stream]).map(steer))?;
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        if let Some(id) = self.ids.remove(&stream) {
            println!("player {id} left: {closed}");
            cx.with_host(|world: &mut World, _| world.players.remove(&id))?;
            self.announce(cx, Event::Left(id));
            if let Some(connection) = cx.quic_connection(stream) {
                cx.close(connection);
            }
        }
        Ok(())
    }
}

impl Players {
    fn announce(&self, cx: &mut Context, event: Event) {
        let line = event.to_string();
        for &stream in self.ids.keys() {
            cx.write(stream, &line);
        }
    }

    /// Steps the world, and tells everyone.
    pub fn step(&self, cx: &mut Context, world: &mut World) {
        for id in world.step() {
            self.announce(cx, Event::Score(id, world.players[&id].score));
            self.announce(cx, Event::Coin(world.coin));
        }
        let positions: Vec<_> = world.players.iter().map(|(&id, player)| (id, player.at)).collect();
        let datagram = |players: &[_]| Positions { step: world.steps, players: players.to_vec() }.to_string();
        let datagrams: Vec<_> = positions.chunks(POSITIONS_AT_ONCE).map(datagram).collect();
        for &stream in self.ids.keys() {
            // A player who is behind skips this step, so no queue grows.
            if let Some(connection) = cx.quic_connection(stream).filter(|&connection| cx.in_transit(connection) < 4096)
            {
                for datagram in &datagrams {
                    cx.write(connection, datagram);
                }
            }
        }
    }
}
