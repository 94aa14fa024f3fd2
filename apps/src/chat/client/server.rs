//! The client's connection, and with a session the next one after it is lost.

use super::session::Session;
use super::{Context, Message};
use crate::chat::telnet::TelnetLines;
use maypole::framing::Lines;
use maypole::{ConnectOptions, Endpoint, Error, ErrorKind, StreamId};
use std::io;
use std::time::Duration;

/// Well above any that the server sends.
const LONGEST_SERVER_LINE: usize = 64 * 1024;
/// A server that answers none of three pings is lost.
const PING_TIME: Duration = Duration::from_secs(10);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Server {
    pub address: Endpoint,
    options: ConnectOptions,
    /// `None` between two connections.
    pub stream: Option<StreamId>,
    /// `None` for plain lines.
    pub session: Option<Session>,
    /// Before the next connection.
    delay: Duration,
}

/// Whether the error of a connect means that the server has stopped, and not that the way to it is broken.
pub(super) fn has_stopped(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound))
}

impl Server {
    pub fn new(address: Endpoint, options: ConnectOptions, session: Option<Session>) -> Self {
        Self { address, options, stream: None, session, delay: FIRST_DELAY }
    }

    pub fn connect(&mut self, cx: &mut Context, name: &str) {
        let stream = cx.connect_with(self.address.clone(), &self.options);
        self.stream = Some(stream);
        self.set_framing(cx, stream);
        let hello = self.session.as_mut().map_or(name.into(), |session| session.hello(cx.system_time()));
        self.write(cx, &hello);
    }

    /// A session gets a line that was cut off again, and whole.
    fn set_framing(&self, cx: &mut Context, stream: StreamId) {
        if self.session.as_ref().is_some_and(Session::has_begun) {
            cx.set_framing(stream, TelnetLines::without_commands(LONGEST_SERVER_LINE).whole_only());
        } else {
            cx.set_framing(stream, Lines::new(LONGEST_SERVER_LINE));
        }
    }

    /// The welcome has come.
    pub fn start_pings(&mut self, cx: &mut Context) -> Result<(), Error> {
        self.delay = FIRST_DELAY;
        let Some(stream) = self.stream.filter(|_| self.session.is_some()) else { return Ok(()) };
        self.set_framing(cx, stream);
        let pings = cx.send_every(PING_TIME, || Message::Ping);
        cx.tie_timer(pings, stream);
        cx.configure(stream, |options| options.read_timeout(3 * PING_TIME))
    }

    pub fn connect_later(&mut self, cx: &mut Context) {
        // With jitter, so that a server that restarts does not get everyone back at once.
        let delay = self.delay * cx.random(50..101) as u32 / 100;
        cx.send_after(delay, Message::Reconnect);
        self.delay = (2 * self.delay).min(LONGEST_DELAY);
    }

    pub fn write(&self, cx: &mut Context, line: &str) {
        if let Some(stream) = self.stream {
            cx.write(stream, format!("{line}\n"));
        }
    }

    /// A session keeps the line until the server has taken it.
    pub fn say(&mut self, cx: &mut Context, line: &str) {
        match &mut self.session {
            Some(session) => session.add(line),
            None => self.write(cx, line),
        }
        self.send_waiting(cx);
    }

    pub fn send_waiting(&mut self, cx: &mut Context) {
        while self.stream.is_some()
            && let Some(line) = self.session.as_mut().and_then(Session::next_to_send)
        {
            self.write(cx, &line);
        }
    }
}
