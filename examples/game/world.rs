//! The game's state and rules.

use maypole::Result;
use std::collections::BTreeMap;
use std::time::Duration;

pub const STEP: Duration = Duration::from_nanos(1_000_000_000 / 60);
pub const SIZE: Point = [640, 400];
pub const RADIUS: i32 = 16;
const SPEED: i32 = 4;

pub type Point = [i32; 2];

#[derive(Default)]
pub struct Player {
    pub at: Point,
    /// -1, 0 or 1 along each axis.
    pub heading: Point,
    pub score: i32,
    /// In a player's copy of the world, the step that `at` is from. Zero until it has one.
    pub step: u64,
}

#[derive(Default)]
pub struct World {
    pub steps: u64,
    pub coin: Point,
    pub players: BTreeMap<i32, Player>,
}

pub fn anywhere() -> Point {
    SIZE.map(|size| fastrand::i32(2 * RADIUS..size - 2 * RADIUS))
}

/// Exactly `N` numbers, with spaces between.
pub fn numbers<const N: usize>(text: &str) -> Result<[i32; N]> {
    let numbers = text.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>().ok();
    Ok(numbers.and_then(|numbers| numbers.try_into().ok()).ok_or_else(|| format!("{text:?} is not {N} numbers"))?)
}

impl World {
    /// Returns the players who have scored.
    pub fn step(&mut self) -> Vec<i32> {
        self.steps += 1;
        let mut scorers = Vec::new();
        for (&id, player) in &mut self.players {
            player.at =
                [0, 1].map(|axis| (player.at[axis] + player.heading[axis] * SPEED).clamp(RADIUS, SIZE[axis] - RADIUS));
            if (0..2).all(|axis| (player.at[axis] - self.coin[axis]).abs() <= RADIUS) {
                player.score += 1;
                self.coin = anywhere();
                scorers.push(id);
            }
        }
        scorers
    }
}
