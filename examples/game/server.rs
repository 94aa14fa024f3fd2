//! The server steps the world, sends it to everyone, and serves the network until the next step is due.

use crate::players::Players;
use crate::protocol;
use crate::world::{STEP, World, anywhere};
use maypole::{ConnectionLimit, Context, EventLoop, Result, Status};
use maypole_handlers::ShutdownOnCtrlC;
use maypole_handlers::tls::{Fingerprint, ServerKey};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

const MOST_PLAYERS: usize = 256;

fn listen(cx: &mut Context, address: &str) -> Result<(SocketAddr, Fingerprint)> {
    let address = address.to_socket_addrs()?.next().ok_or("the name has no address")?;
    let key = if address.ip().is_loopback() { protocol::local_key()? } else { ServerKey::generate()? };
    let mut tls = key.server_config()?;
    tls.alpn_protocols = vec![protocol::ALPN.into()];
    let listener =
        cx.listen_quic(address, tls.into(), &protocol::options().limit(ConnectionLimit::new(MOST_PLAYERS)))?;
    Ok((cx.listener_addr(listener)?, key.fingerprint()))
}

pub fn serve(address: &str, bots: u8) -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    let players = event_loop.spawn(Players::default());
    let (address, key) = event_loop.with(&players, |_, cx| listen(cx, address))??;
    println!("listening on {address}");
    if !address.ip().is_loopback() {
        println!("players need --key {key}");
    }
    std::thread::spawn(move || {
        crate::bots::play(address, key, bots).unwrap_or_else(|error| eprintln!("bots: {error}"))
    });

    let mut world = World { coin: anywhere(), ..World::default() };
    let mut next_step = Instant::now() + STEP;
    let mut frame_start = Instant::now();
    let mut frames = Vec::new();
    while event_loop.run_until_with(next_step, &mut world)? != Status::Finished {
        let now = Instant::now();
        frames.push(now - std::mem::replace(&mut frame_start, now));
        // After a long hitch the game goes on from now, and does not race to catch up.
        next_step = (next_step + STEP).max(now);
        // During a shutdown the handler has stopped before the loop has.
        _ = event_loop.with(&players, |players, cx| players.step(cx, &mut world));
        if frames.len() == 60 {
            report(world.players.len(), std::mem::take(&mut frames));
        }
    }
    Ok(())
}

fn report(players: usize, mut frames: Vec<Duration>) {
    frames.sort();
    let shortest = frames[0];
    let median = frames[frames.len() / 2];
    let longest = frames[frames.len() - 1];
    println!("{players} players: frames took {shortest:.2?} to {longest:.2?}, median {median:.2?}");
}
