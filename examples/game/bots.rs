//! Bots that move towards the coin some of the time. They share one frame loop, and connect like any other player.

use crate::client::Client;
use crate::world::{RADIUS, STEP, World};
use maypole::{EventLoop, Result, Status};
use maypole_handlers::tls::Fingerprint;
use std::net::SocketAddr;
use std::time::Duration;

pub fn play(server: SocketAddr, key: Fingerprint, count: u8) -> Result {
    let mut event_loop = EventLoop::new()?;
    let mut world = World::default();
    let spawn = |_| Client::new(&server.to_string(), Some(key)).map(|client| event_loop.spawn(client));
    let bots = (0..count).map(spawn).collect::<Result<Vec<_>>>()?;
    while event_loop.pump_with(Duration::from_millis(8), &mut world)? != Status::Finished {
        for bot in bots.iter().filter(|_| fastrand::u8(..8) == 0) {
            // A bot whose connection has ended is gone.
            _ = event_loop.with(bot, |bot, cx| {
                if let Some(player) = bot.me.and_then(|me| world.players.get(&me)) {
                    bot.steer(cx, [0, 1].map(|axis| ((world.coin[axis] - player.at[axis]) / RADIUS).signum()));
                }
            });
        }
        std::thread::sleep(STEP);
    }
    Ok(())
}
