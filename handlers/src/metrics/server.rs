use super::{Metrics, lock};
use crate::http::{MOST_HEADERS, RequestHead, Target, httparse};
use maypole::{
    ConnectionLimit, Context, Dump, Error, Handler, ListenOptions, ListenerId, Result, Scope, StreamId, StreamOptions,
};
use std::mem;
use std::time::Duration;

/// For the whole exchange, however slowly it goes.
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// A loop that is stuck for longer is reported with its last reading.
const LOOP_TIME: Duration = Duration::from_secs(1);
const MOST_CLIENTS: usize = 64;
/// Short, since a lingering stream delays the exit, and health checks keep coming.
const LINGER: Duration = Duration::from_millis(50);

/// An HTTP server for metrics and a health check.
///
/// `GET /metrics` returns up-to-date [`Metrics`]. `GET /health` returns 200, or 503 once the loop is shutting down
/// or while another loop of its group is [stuck](maypole::Group::run). Each connection serves one request.
///
/// Spawn it as a top-level handler. It does not keep the loop alive.
#[derive(Debug)]
pub struct Server {
    metrics: Metrics,
    /// The clients of the present round of readings, and whether each wants the body.
    scrapers: Vec<(StreamId, bool)>,
    /// How many loops that round still waits for.
    unanswered: usize,
    shows_dump: bool,
    /// Like `scrapers`, for the dump that is being made. The last part says whether it is to be JSON.
    inspectors: Vec<(StreamId, bool, bool)>,
}

/// The message type of a [`Server`]. Only the server creates these messages.
#[derive(Debug)]
pub struct ServerMessage(Event);

#[derive(Debug)]
enum Event {
    Reading,
    Dump(Dump),
    TooSlow(StreamId),
}

const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const HEADERS: &str = "Allow: GET, HEAD\r\nConnection: close\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\
    Content-Security-Policy: default-src 'self'; frame-ancestors 'none'";
/// Each with its path and its type.
const PAGE: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

fn respond(cx: &mut Scope, stream: StreamId, status: &str, kind: &str, body: &str, sends_body: bool) {
    let len = body.len();
    let body = if sends_body { body } else { "" };
    cx.write(
        stream,
        format!("HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n{HEADERS}\r\nContent-Length: {len}\r\n\r\n{body}"),
    );
    cx.close(stream);
}

fn trouble(cx: &Scope) -> Option<String> {
    let stuck = cx.stuck_loops().first().map(|index| format!("loop {index} is stuck\n"));
    stuck.or_else(|| cx.is_shutting_down().then(|| "shutting down\n".into()))
}

impl Server {
    pub(super) fn new(metrics: Metrics) -> Self {
        Self { metrics, scrapers: Vec::new(), unanswered: 0, shows_dump: false, inspectors: Vec::new() }
    }

    /// Also serves the group's [`Dump`] at `/dump` and `/dump.json`, and a page at `/` that plots each loop's load, lag
    /// and memory. Default: no, since a dump shows clients' addresses.
    ///
    /// The load needs [`measure_time`](maypole::Builder::measure_time). A client on loopback must ask for `localhost` or
    /// an IP address, so that no web page can read the dump through a name of its own.
    #[must_use]
    pub fn inspect(mut self, shows_dump: bool) -> Self {
        self.shows_dump = shows_dump;
        self
    }

    /// Returns the recommended options for this server's listeners.
    ///
    /// The listeners stay open during a shutdown, and allow 64 connections at a time.
    pub fn listen_options() -> ListenOptions {
        let stream = StreamOptions::new().linger(LINGER);
        ListenOptions::new().open_during_shutdown(true).limit(ConnectionLimit::new(MOST_CLIENTS)).stream(stream)
    }

    fn scrape(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, sends_body: bool) {
        // A request behind this one, or the client's EOF, must not come before the answer.
        cx.pause(stream);
        self.scrapers.push((stream, sends_body));
        if self.unanswered > 0 {
            return;
        }
        let collectors = lock(&self.metrics.0.collectors).clone();
        self.unanswered = collectors.len();
        for collector in collectors {
            cx.ask(&collector, |reply| reply, LOOP_TIME, |_| ServerMessage(Event::Reading));
        }
        self.answer_if_ready(cx);
    }

    fn dump(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, sends_body: bool, is_json: bool) {
        cx.pause(stream);
        if self.inspectors.is_empty() {
            cx.dump_group(|dump| ServerMessage(Event::Dump(dump)));
        }
        self.inspectors.push((stream, sends_body, is_json));
    }

    fn send_dump(&mut self, cx: &mut Scope, dump: &Dump) {
        for (stream, sends_body, is_json) in mem::take(&mut self.inspectors) {
            let (kind, body) = if is_json { ("application/json", dump.to_json()) } else { (TEXT, dump.to_string()) };
            respond(cx, stream, "200 OK", kind, &body, sends_body);
        }
    }

    fn answer_if_ready(&mut self, cx: &mut Scope) {
        if self.unanswered == 0 {
            let text = self.metrics.text();
            for (stream, sends_body) in mem::take(&mut self.scrapers) {
                respond(cx, stream, "200 OK", TEXT, &text, sends_body);
            }
        }
    }
}

impl Handler<ServerMessage> for Server {
    fn on_start(&mut self, cx: &mut Context<ServerMessage>) -> Result {
        cx.run_in_background();
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, RequestHead::new());
        let deadline = cx.send_after(CLIENT_TIME, ServerMessage(Event::TooSlow(stream)));
        cx.tie_timer(deadline, stream);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, head: &[u8]) -> Result {
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(head)?;
        let sends_body = request.method != Some("HEAD");
        let target = match Target::of(&request) {
            Ok(target) => target,
            Err(error) => return self.on_bad_frame(cx, stream, &error),
        };
        let file = PAGE.iter().find(|(path, ..)| self.shows_dump && *path == target.path());
        let is_rebound = cx.peer_addr(stream).is_ok_and(|peer| target.may_be_rebound(peer));
        let (status, kind, body) = match (target.path(), file) {
            _ if !matches!(request.method, Some("GET" | "HEAD")) => {
                ("405 Method Not Allowed", TEXT, "try GET\n".into())
            }
            ("/metrics", _) => {
                self.scrape(cx, stream, sends_body);
                return Ok(());
            }
            ("/health", _) => match trouble(cx) {
                Some(trouble) => ("503 Service Unavailable", TEXT, trouble),
                None => ("200 OK", TEXT, "ok\n".into()),
            },
            _ if self.shows_dump && is_rebound => {
                ("421 Misdirected Request", TEXT, "ask for localhost or an IP address\n".into())
            }
            (path @ ("/dump" | "/dump.json"), _) if self.shows_dump => {
                self.dump(cx, stream, sends_body, path == "/dump.json");
                return Ok(());
            }
            (_, Some(&(_, kind, body))) => ("200 OK", kind, body.into()),
            _ => ("404 Not Found", TEXT, "try /metrics or /health\n".into()),
        };
        respond(cx, stream, status, kind, &body, sends_body);
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, error: &Error) -> Result {
        respond(cx, stream, "400 Bad Request", TEXT, &format!("{error}\n"), true);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<ServerMessage>, ServerMessage(event): ServerMessage) -> Result {
        match event {
            Event::Reading => {
                self.unanswered -= 1;
                self.answer_if_ready(cx);
            }
            Event::Dump(dump) => self.send_dump(cx, &dump),
            Event::TooSlow(stream) => cx.abort(stream),
        }
        Ok(())
    }

    // Keep running, so that health checks learn of the shutdown.
    fn on_shutdown(&mut self, _: &mut Context<ServerMessage>) -> Result {
        Ok(())
    }
}
