//! Answers for calls that a recording lacks, because the handler has changed or a kill has cut its callback off.

use super::answer::Answer;
use super::tape::{Parts, Replaying};
use crate::driver::replay::LATEST;
use crate::recording::calls::Method;
use std::time::Duration;

/// More than any queue holds.
const FULL_QUEUE: usize = 1 << 30;

/// Returns no bytes if the default from `Answer::guess` is good enough.
///
/// A handler may loop until an answer changes, as one that fills a queue or works for some time does. So once it has
/// made very many such calls, time passes ever faster, and its streams take no more.
pub(super) fn guess(parts: &Parts, replaying: &Replaying, method: Method, [first, second]: [u64; 2]) -> Vec<u8> {
    let excess = replaying.playback.excess_misses(method);
    let is_stuck = excess > 0;
    let time = parts.time + Duration::from_nanos(excess.saturating_pow(2).min(LATEST));
    let known = replaying.streams.get(&first);
    let mut bytes = Vec::new();
    match method {
        Method::now => time.put(&mut bytes),
        Method::system_time => (parts.start_date + time).put(&mut bytes),
        Method::random => (first + excess % second.saturating_sub(first).max(1)).put(&mut bytes),
        Method::is_open | Method::can_write => {
            (!is_stuck && known.is_none_or(|known| !known.is_closed)).put(&mut bytes)
        }
        Method::has_backpressure => is_stuck.put(&mut bytes),
        Method::queued if is_stuck => FULL_QUEUE.put(&mut bytes),
        Method::peer_addr => {
            if let Some(peer) = known.and_then(|known| known.peer) {
                Ok(peer).put(&mut bytes);
            }
        }
        _ => {}
    }
    bytes
}
