//! The messages that a player and the server exchange over QUIC.
//!
//! The player opens one stream, and writes a line such as `1 0` whenever its heading changes. The server writes events
//! to that stream, because every event must arrive. Positions are sent as datagrams, because the next step replaces any
//! that are lost.

use crate::world::{Point, numbers};
use maypole::{QuicOptions, Result};
use maypole_handlers::tls::ServerKey;
use std::fmt;
use std::time::Duration;

pub const ALPN: &[u8] = b"maypole-game";
/// As many as fit in a datagram.
pub const POSITIONS_AT_ONCE: usize = 50;

pub fn options() -> QuicOptions {
    QuicOptions::new().idle_timeout(Duration::from_secs(10)).stream_limit(1)
}

/// The key of a game on loopback. Anyone can read it here, so it must never serve a network.
pub fn local_key() -> Result<ServerKey> {
    Ok(ServerKey::from_secret([0; 32])?)
}

pub enum Event {
    You(i32),
    /// A player is there, with this score.
    Score(i32, i32),
    Left(i32),
    Coin(Point),
}

impl Event {
    pub fn parse(line: &str) -> Result<Self> {
        Ok(match line.split_once(' ').unwrap_or_default() {
            ("you", id) => Self::You(id.parse()?),
            ("score", rest) => numbers(rest).map(|[id, score]| Self::Score(id, score))?,
            ("left", id) => Self::Left(id.parse()?),
            ("coin", at) => Self::Coin(numbers(at)?),
            _ => return Err(format!("{line:?} is no event").into()),
        })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::You(id) => writeln!(f, "you {id}"),
            Self::Score(id, score) => writeln!(f, "score {id} {score}"),
            Self::Left(id) => writeln!(f, "left {id}"),
            Self::Coin([x, y]) => writeln!(f, "coin {x} {y}"),
        }
    }
}

/// Where some of the players are after a step.
pub struct Positions {
    pub step: u64,
    pub players: Vec<(i32, Point)>,
}

impl Positions {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split(',');
        let step = parts.next().unwrap_or_default().parse()?;
        let players = parts.map(|part| numbers(part).map(|[id, x, y]| (id, [x, y]))).collect::<Result<_>>()?;
        Ok(Self { step, players })
    }
}

impl fmt::Display for Positions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.step)?;
        self.players.iter().try_for_each(|(id, [x, y])| write!(f, ",{id} {x} {y}"))
    }
}
