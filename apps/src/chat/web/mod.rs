//! The door for browsers: it serves the page, and hands each WebSocket to the shard of its loop.

use super::KIB;
use maypole::{Closed, Error, ErrorKind, Handler, HandlerId, ListenerId, Result, StreamId, TimerId};
use maypole_handlers::http::{MOST_HEADERS, RequestHead, Target, httparse};
use maypole_handlers::websocket::{self, Kind, Options, WebSocket};
use std::time::Duration;

/// However slowly it trickles in.
const REQUEST_TIME: Duration = Duration::from_secs(30);
/// A phone leaves its network without a word, and must not keep its own name from itself for long.
const PING_TIME: Duration = Duration::from_secs(20);
const LONGEST_MESSAGE: usize = 64 * KIB;
const UNKNOWN_HOST: &str = "this server does not answer to that name; --web-host adds one\n";

/// Each file's path, type and content.
const FILES: [(&str, &str, &str); 18] = [
    ("/", "text/html", include_str!("index.html")),
    ("/bookmarks.js", "text/javascript", include_str!("bookmarks.js")),
    ("/chat.css", "text/css", include_str!("chat.css")),
    ("/chat.js", "text/javascript", include_str!("chat.js")),
    ("/connection.js", "text/javascript", include_str!("connection.js")),
    ("/dom.js", "text/javascript", include_str!("dom.js")),
    ("/door.js", "text/javascript", include_str!("door.js")),
    ("/lists.js", "text/javascript", include_str!("lists.js")),
    ("/log.js", "text/javascript", include_str!("log.js")),
    ("/menu.js", "text/javascript", include_str!("menu.js")),
    ("/outbox.js", "text/javascript", include_str!("outbox.js")),
    ("/roster.js", "text/javascript", include_str!("roster.js")),
    ("/stamp.js", "text/javascript", include_str!("stamp.js")),
    ("/storage.js", "text/javascript", include_str!("storage.js")),
    ("/text.js", "text/javascript", include_str!("text.js")),
    ("/typed.js", "text/javascript", include_str!("typed.js")),
    ("/session.js", "text/javascript", include_str!("session.js")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

/// The page can load nothing from elsewhere and run nothing that a member wrote, and no other page can frame it.
const HEADERS: &str = "\
Content-Security-Policy: default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r
X-Content-Type-Options: nosniff\r
Cache-Control: no-cache\r
Allow: GET, HEAD\r
Connection: close\r
";

type Context<'a> = maypole::Context<'a, Due>;

/// What it is time for.
#[derive(Debug)]
pub enum Due {
    /// The client's request.
    Request(StreamId),
    /// A member's next ping.
    Ping(StreamId),
}

/// Takes one request from each client. The state of a stream is the timer of its deadline.
#[derive(Debug)]
pub struct Web {
    shard: HandlerId,
    hosts: Vec<String>,
}

impl Web {
    /// `shard` must be on the same loop.
    pub fn new(shard: HandlerId) -> Self {
        Self { shard, hosts: Vec::new() }
    }

    /// The names that it answers to. With none, it answers to all, but over loopback only to local ones.
    #[must_use]
    pub fn hosts(mut self, hosts: Vec<String>) -> Self {
        self.hosts = hosts;
        self
    }
}

fn respond(cx: &mut Context, stream: StreamId, status: &str, kind: &str, body: &str, sends_body: bool) {
    let len = body.len();
    let body = if sends_body { body } else { "" };
    let about_body = format!("Content-Type: {kind}; charset=utf-8\r\nContent-Length: {len}\r\n");
    cx.write(stream, format!("HTTP/1.1 {status}\r\n{about_body}{HEADERS}\r\n{body}"));
    cx.close(stream);
}

impl Handler<Due> for Web {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        let deadline = cx.send_after(REQUEST_TIME, Due::Request(stream));
        cx.tie_timer(deadline, stream);
        cx.set_state(stream, deadline);
        cx.set_framing(stream, RequestHead::new());
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, head: &[u8]) -> Result {
        if let Some(&deadline) = cx.state::<TimerId>(stream) {
            cx.cancel_timer(deadline);
        }
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(head)?;
        let target = match Target::of(&request) {
            Ok(target) => target,
            Err(error) => return self.on_bad_frame(cx, stream, &error),
        };
        let path = target.path();
        let is_own = if self.hosts.is_empty() {
            !cx.peer_addr(stream).is_ok_and(|peer| target.may_be_rebound(peer))
        } else {
            self.hosts.iter().any(|host| target.is_for(host))
        };
        let (status, kind, body) = match (request.method, FILES.iter().find(|(known, ..)| *known == path)) {
            _ if !is_own => ("421 Misdirected Request", "text/plain", UNKNOWN_HOST),
            (Some("GET"), _) if path == "/chat" => {
                let options = Options::new().kind(Kind::Text).lines(true).message_limit(LONGEST_MESSAGE);
                let options = self.hosts.iter().fold(options, Options::allow_host);
                cx.add_layer(stream, WebSocket::upgrade(head, options));
                // One that was refused is closing, and stays here.
                if cx.is_open(stream) {
                    cx.hand_over(stream, self.shard)?;
                    cx.configure(stream, |options| options.read_timeout(2 * PING_TIME))?;
                    let pings = cx.send_every(PING_TIME, move || Due::Ping(stream));
                    cx.tie_timer(pings, stream);
                }
                return Ok(());
            }
            (Some("GET" | "HEAD"), Some(&(_, kind, body))) => ("200 OK", kind, body),
            (Some("GET" | "HEAD"), None) => ("404 Not Found", "text/plain", "the chat is at /\n"),
            _ => ("405 Method Not Allowed", "text/plain", "only GET and HEAD are served\n"),
        };
        respond(cx, stream, status, kind, body, request.method != Some("HEAD"));
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        let is_too_long = error.kind() == ErrorKind::FrameTooLong;
        let status = if is_too_long { "431 Request Header Fields Too Large" } else { "400 Bad Request" };
        respond(cx, stream, status, "text/plain", &format!("{error}\n"), true);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, due: Due) -> Result {
        match due {
            Due::Request(stream) => {
                let text = format!("no request within {REQUEST_TIME:?}\n");
                respond(cx, stream, "408 Request Timeout", "text/plain", &text, true);
            }
            Due::Ping(stream) => websocket::ping(cx, stream),
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        if closed.error().is_some() {
            super::log_close(cx, stream, &closed);
        }
        Ok(())
    }
}
