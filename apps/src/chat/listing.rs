//! Lists and kept lines, a page at a time. Each page is made once the asker has taken the one before, so a
//! crowd that asks and does not read costs a page each.

use super::KIB;
use super::text::RoomKey;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use std::fmt::{Display, Write};

/// A list is broken into notices of this many items, which keeps each under the longest line.
const ITEMS_PER_LINE: usize = 20;
/// A page ends with the line that reaches this size.
pub(super) const PAGE_SIZE: usize = 16 * KIB;

/// A list, and the item with which it goes on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Listing {
    /// Those of the asker's room, by their numbers.
    Members(u64),
    Rooms(RoomKey),
    /// The lines of the asker's room after the first id, up to the second.
    History(u64, u64, Stamps),
    /// What a session is to get before it gets lines as they are said.
    Missed(Position),
    /// The same, after the first page.
    MoreMissed(Position),
}

/// How kept lines tell when they were said.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Stamps {
    /// For lines of the last 24 hours, whose time leaves no doubt of the day.
    Time,
    /// A notice names each day too. This is the last that one has named.
    Day(Option<Date>),
    /// As Unix time, for a client that shows it in its own way.
    Seconds,
}

/// The ids after which a session's lines go on.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    pub room: u64,
    pub private: u64,
}

/// Returns the page, and the key of the first item that is not on it.
pub(super) fn page<K>(title: impl Display, items: impl Iterator<Item = (K, impl Display)>) -> (String, Option<K>) {
    let mut text = String::new();
    for (count, (key, item)) in items.enumerate() {
        let is_first_on_line = count % ITEMS_PER_LINE == 0;
        if is_first_on_line && text.len() >= PAGE_SIZE {
            return (text, Some(key));
        }
        // Writing to a `String` cannot fail.
        let _ = if is_first_on_line {
            writeln!(text, "* {title}: {item}")
        } else {
            text.pop();
            writeln!(text, ", {item}")
        };
    }
    (text, None)
}
