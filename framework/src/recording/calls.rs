//! What a handler has asked of its context in one callback, and the answers.

use crate::base::text::preview;
use crate::driver::replay::format::{push_value, push_varint};
use std::fmt;
use std::net::SocketAddr;

/// How much of a write is kept. A checksum stands for the rest.
const START_KEPT: usize = 256;
/// A byte from here on is a whole `write_again`, to a stream that is near the last write's.
const FIRST_NEAR: u8 = 128;
/// The byte for the same stream.
const SAME_STREAM: u8 = 192;

macro_rules! methods {
    ($($name:ident)*) => {
        /// Named as in `Scope`. A recording knows each by its place here, so new ones go last.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[expect(non_camel_case_types)]
        pub(crate) enum Method { $($name,)* }

        const METHODS: &[Method] = &[$(Method::$name,)*];
    };
}

methods! {
    write write_again send_to shutdown_write close abort tag states refused state set_state layer
    now system_time random is_shutting_down is_simulated is_recorded stats dump stuck_loops
    spawn stop_when_drained stop_handler run_in_background shutdown shutdown_now watch_signal
    set_timer reset_timer cancel_timer tie_timer spawn_future ask spawn_job resolve cancel_task async_stream
    listen listener_addr close_listener
    connect adopt open_pipe resize_terminal release hand_over move_to write_from send_file pace flushed
    is_open can_write queued in_transit pause resume has_backpressure set_buffered close_after_tasks configure
    set_framing clear_framing add_layer is_handshaking local_addr peer_addr
    bind_udp connect_udp local_addr_for join_multicast leave_multicast
    spawn_process kill_process signal_process watch rewatch unwatch watch_sleep
    listen_quic connect_quic open_quic_stream quic_connection quic_info set_quic_close_code
    open_file append write_at truncate close_file read_at sync_file read_file write_file
    rename remove create_folder sync_folder list_folder metadata
    write_input failed_effect sum state_mut
}

impl Method {
    pub fn is_output(self) -> bool {
        self as u8 <= Self::abort as u8
    }

    pub fn is_on_files(self) -> bool {
        (Self::open_file as u8..=Self::metadata as u8).contains(&(self as u8))
    }

    /// It changes nothing, so asking more or less often is no difference. A log line at another level does that.
    pub fn is_query(self) -> bool {
        use Method::*;
        matches!(self, now | system_time | is_shutting_down | is_simulated | is_recorded | stats | dump | stuck_loops)
            || matches!(self, listener_addr | is_open | can_write | queued | in_transit | has_backpressure | state)
            || matches!(self, is_handshaking | local_addr | peer_addr | local_addr_for | quic_connection | quic_info)
    }

    /// What each argument stands for, if it is a checksum.
    fn checksums(self) -> [Option<&'static str>; 2] {
        use Method::*;
        match self {
            spawn => [Some("type"), None],
            set_framing | add_layer => [None, Some("type")],
            watch_signal => [Some("signal"), None],
            signal_process => [None, Some("signal")],
            spawn_process => [Some("command"), None],
            connect | connect_quic | resolve => [Some("address"), None],
            connect_udp | local_addr_for | join_multicast | leave_multicast => [None, Some("address")],
            open_file | read_file | remove => [Some("path"), None],
            rename => [Some("path"), Some("new path")],
            write_file => [Some("data"), Some("path")],
            append => [None, Some("data")],
            write_at => [None, Some("offset and data")],
            read_at => [None, Some("offset and length")],
            _ => [None, None],
        }
    }

    /// It is no call, and a replay reads it before the callback.
    pub fn is_note(self) -> bool {
        matches!(self, Self::states | Self::refused | Self::failed_effect | Self::sum)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call<'a> {
    pub method: Method,
    /// Most often a stream's number, and a size.
    pub arguments: [u64; 2],
    /// The answer, or what was written.
    pub bytes: &'a [u8],
}

impl Call<'_> {
    #[inline(always)]
    pub fn push_to(self, calls: &mut Vec<u8>) {
        calls.push(self.method as u8);
        push_varint(calls, self.arguments[0]);
        push_varint(calls, self.arguments[1]);
        push_varint(calls, self.bytes.len() as u64);
        calls.extend_from_slice(self.bytes);
    }

    /// The address of a datagram, and the start of what was written.
    pub fn output(&self) -> (Option<SocketAddr>, &[u8]) {
        let (to, kept) = match postcard::take_from_bytes(self.bytes) {
            Ok((to, kept)) if self.method == Method::send_to => (Some(to), kept),
            _ => (None, self.bytes),
        };
        (to, &kept[..kept.len().min(START_KEPT)])
    }
}

/// The one byte for a `write_again`, if there is one.
#[inline(always)]
pub(crate) fn near(stream: u64, last_stream: u64) -> Option<u8> {
    let byte = stream.wrapping_sub(last_stream).wrapping_add(SAME_STREAM.into());
    u8::try_from(byte).ok().filter(|&byte| byte >= FIRST_NEAR)
}

/// Turns a `write_input` into the write that it stands for. A callback has one at most.
pub(crate) fn fill_in_input(calls: Vec<u8>, input: &[u8]) -> Vec<u8> {
    let mut cursor = Cursor::default();
    let mut start = 0;
    while let Some(call) = cursor.next(&calls) {
        if call.method == Method::write_input {
            let mut filled = calls[..start].to_vec();
            let mut room = Vec::new();
            let arguments = [call.arguments[0], input.len() as u64];
            Call { method: Method::write, arguments, bytes: digest(None, input, &mut room) }.push_to(&mut filled);
            filled.extend(&calls[cursor.at..]);
            return filled;
        }
        start = cursor.at;
    }
    calls
}

/// The `bytes` of a call that writes `data`.
#[inline]
pub(crate) fn digest<'a>(to: Option<SocketAddr>, data: &'a [u8], room: &'a mut Vec<u8>) -> &'a [u8] {
    if to.is_none() && data.len() <= START_KEPT {
        return data;
    }
    room.clear();
    if let Some(to) = to {
        push_value(room, &to);
    }
    let (start, rest) = data.split_at(data.len().min(START_KEPT));
    room.extend_from_slice(start);
    if !rest.is_empty() {
        room.extend(crc32fast::hash(rest).to_le_bytes());
    }
    room
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [stream, len] = self.arguments;
        match (self.method, self.output()) {
            (Method::write, (_, data)) => write!(f, "a write of {} to stream {stream}", preview(len, data)),
            (Method::send_to, (Some(to), data)) => {
                write!(f, "a datagram of {} from stream {stream} to {to}", preview(len, data))
            }
            (Method::shutdown_write, _) => write!(f, "a half-close of stream {stream}"),
            (Method::close, _) => write!(f, "a close of stream {stream}"),
            (Method::abort, _) => write!(f, "an abort of stream {stream}"),
            (Method::tag, (_, tag)) => {
                let variant = self.arguments[1];
                write!(f, "the tag \"{}\", variant {variant}, for stream {stream}", tag.escape_ascii())
            }
            (method, _) => {
                write!(f, "`{method:?}`")?;
                let count = self.arguments.iter().rposition(|&number| number != 0).map_or(0, |last| last + 1);
                for (place, word) in ["with", "and"].into_iter().enumerate().take(count) {
                    let number = self.arguments[place];
                    match method.checksums()[place] {
                        Some(noun) => write!(f, " {word} the {noun} of checksum {number:x}")?,
                        None => write!(f, " {word} {number}")?,
                    }
                }
                Ok(())
            }
        }
    }
}

/// A place in a callback's calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    at: usize,
    /// Where the write is that `write_again` repeats.
    last_write: usize,
    last_stream: u64,
}

fn parse(calls: &[u8], at: usize) -> Option<(Call<'_>, usize)> {
    let ((method, arguments, bytes), rest): ((u8, _, _), _) = postcard::take_from_bytes(calls.get(at..)?).ok()?;
    Some((Call { method: *METHODS.get(usize::from(method))?, arguments, bytes }, calls.len() - rest.len()))
}

impl Cursor {
    /// `None` at the end, or where the calls make no sense.
    pub fn next<'a>(&mut self, calls: &'a [u8]) -> Option<Call<'a>> {
        let (call, end) = match *calls.get(self.at)? {
            byte @ FIRST_NEAR.. => {
                let stream = self.last_stream.wrapping_add(byte.into()).wrapping_sub(SAME_STREAM.into());
                (Call { method: Method::write_again, arguments: [stream, 0], bytes: &[] }, self.at + 1)
            }
            _ => parse(calls, self.at)?,
        };
        let start = std::mem::replace(&mut self.at, end);
        match call.method {
            Method::write => self.last_write = start,
            Method::write_again => {}
            _ => return Some(call),
        }
        self.last_stream = call.arguments[0];
        let (write, _) = parse(calls, self.last_write)?;
        Some(Call { arguments: [self.last_stream, write.arguments[1]], ..write })
    }
}

pub(crate) fn all(calls: &[u8]) -> impl Iterator<Item = Call<'_>> {
    let mut cursor = Cursor::default();
    std::iter::from_fn(move || cursor.next(calls))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_forms_are_read_as_the_writes_that_they_stand_for() {
        let mut calls = Vec::new();
        Call { method: Method::write_input, arguments: [100, 0], bytes: &[] }.push_to(&mut calls);
        calls.extend([near(163, 100), near(99, 163), near(99, 99)].map(Option::unwrap));
        Call { method: Method::write_again, arguments: [7, 0], bytes: &[] }.push_to(&mut calls);
        calls.extend(near(8, 7));
        let filled = fill_in_input(calls, b"input");
        let writes = Vec::from_iter(all(&filled).map(|call| (call.method, call.arguments, call.bytes)));
        assert_eq!(writes, [100, 163, 99, 99, 7, 8].map(|stream| (Method::write, [stream, 5], &b"input"[..])));
        assert_eq!([near(164, 100), near(35, 100), near(0, u64::MAX / 2)], [None; 3]);
        assert!(METHODS.len() <= FIRST_NEAR.into());
    }
}
