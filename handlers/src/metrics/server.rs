use super::{Metrics, lock};
use crate::http::{MOST_HEADERS, RequestHead, Target, httparse};
use maypole::{
    ConnectionLimit, Context, Error, Handler, ListenOptions, ListenerId, Result, Scope, StreamId, StreamOptions,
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
/// `GET /metrics` returns up-to-date [`Metrics`]. `GET /health` returns 200, or 503 once the loop is shutting down.
/// Each connection serves one request.
///
/// Spawn it as a top-level handler. It does not keep the loop alive.
#[derive(Debug)]
pub struct Server {
    metrics: Metrics,
    /// The clients of the present round of readings, and whether each wants the body.
    scrapers: Vec<(StreamId, bool)>,
    /// How many loops that round still waits for.
    unanswered: usize,
}

/// The message type of a [`Server`]. Only the server creates these messages.
#[derive(Debug)]
pub struct ServerMessage(Event);

#[derive(Debug)]
enum Event {
    Reading,
    TooSlow(StreamId),
}

fn respond(cx: &mut Scope, stream: StreamId, status: &str, body: &str, sends_body: bool) {
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\nConnection: close";
    let len = body.len();
    let body = if sends_body { body } else { "" };
    cx.write(stream, format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {len}\r\n\r\n{body}"));
    cx.close(stream);
}

impl Server {
    pub(super) fn new(metrics: Metrics) -> Self {
        Self { metrics, scrapers: Vec::new(), unanswered: 0 }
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

    fn answer_if_ready(&mut self, cx: &mut Scope) {
        if self.unanswered == 0 {
            let text = self.metrics.text();
            for (stream, sends_body) in mem::take(&mut self.scrapers) {
                respond(cx, stream, "200 OK", &text, sends_body);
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
        let (status, body) = match target.path() {
            _ if !matches!(request.method, Some("GET" | "HEAD")) => ("405 Method Not Allowed", "try GET\n"),
            "/metrics" => {
                self.scrape(cx, stream, sends_body);
                return Ok(());
            }
            "/health" if cx.is_shutting_down() => ("503 Service Unavailable", "shutting down\n"),
            "/health" => ("200 OK", "ok\n"),
            _ => ("404 Not Found", "try /metrics or /health\n"),
        };
        respond(cx, stream, status, body, sends_body);
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, error: &Error) -> Result {
        respond(cx, stream, "400 Bad Request", &format!("{error}\n"), true);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<ServerMessage>, ServerMessage(event): ServerMessage) -> Result {
        match event {
            Event::Reading => {
                self.unanswered -= 1;
                self.answer_if_ready(cx);
            }
            Event::TooSlow(stream) => cx.abort(stream),
        }
        Ok(())
    }

    // Stays, to say so to a health check.
    fn on_shutdown(&mut self, _: &mut Context<ServerMessage>) -> Result {
        Ok(())
    }
}
