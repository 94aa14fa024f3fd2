//! An HTTP/1.1 server with keep-alive and pipelining. The loop gathers the answers to a pipeline into one write.
//!
//! `http [ADDR]`, and then `curl -i 127.0.0.1:8000`.

use maypole::framing::Exactly;
use maypole::{Context, Error, ErrorKind, EventLoop, Handler, ListenOptions, Result, StreamId, StreamOptions};
use maypole_handlers::ShutdownOnCtrlC;
use maypole_handlers::http::{MOST_HEADERS, RequestHead, Target, has_token, httparse, items};
use std::time::Duration;

const LARGEST_BODY: usize = 1024 * 1024;

struct Server {
    address: String,
}

/// The state of a stream: what its next frame is.
#[derive(PartialEq)]
enum Next {
    Head,
    Body,
}

fn respond(cx: &mut Context, stream: StreamId, status: &str, text: &str, is_head: bool, keeps_alive: bool) {
    let len = text.len();
    let body = if is_head { "" } else { text };
    let connection = if keeps_alive { "keep-alive" } else { "close" };
    let headers = "Content-Type: text/plain\r\nAllow: GET, HEAD";
    cx.write(
        stream,
        format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {len}\r\nConnection: {connection}\r\n\r\n{body}"),
    );
    if !keeps_alive {
        cx.close(stream);
    }
}

/// If this is in any doubt, so is where the next request starts.
fn body_len(request: &httparse::Request) -> Result<usize, &'static str> {
    let has = |name| request.headers.iter().any(|header| header.name.eq_ignore_ascii_case(name));
    let mut lengths = items(request.headers, "content-length");
    let digits = lengths.next().unwrap_or(if has("content-length") { b"" } else { b"0" });
    match String::from_utf8_lossy(digits).parse() {
        _ if has("transfer-encoding") => Err("411 Length Required"),
        Ok(len) if len > LARGEST_BODY => Err("413 Content Too Large"),
        Ok(len) if digits.iter().all(u8::is_ascii_digit) && lengths.next().is_none() => Ok(len),
        _ => Err("400 Bad Request"),
    }
}

impl Handler for Server {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let options = StreamOptions::new().idle_timeout(Duration::from_secs(60));
        let listener = cx.listen_with(&self.address, &ListenOptions::new().stream(options))?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: maypole::ListenerId) -> Result {
        cx.set_framing(stream, RequestHead::new());
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, frame: &[u8]) -> Result {
        if cx.state(stream) == Some(&Next::Body) {
            cx.set_state(stream, Next::Head);
            cx.set_framing(stream, RequestHead::new());
            return Ok(());
        }
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(frame)?;
        let says = |name, token| has_token(request.headers, name, token);
        let may_stay =
            if request.version == Some(0) { says("connection", "keep-alive") } else { !says("connection", "close") };
        let body_len = body_len(&request);
        let target = Target::of(&request).ok();
        let (status, text) = match (body_len, request.method, target.as_ref().map(Target::path)) {
            (Err(status), ..) => (status, "a body needs one Content-Length, of at most 1 MiB\n"),
            (_, _, None) => ("400 Bad Request", "the target or the Host header is missing or malformed\n"),
            (_, Some("GET" | "HEAD"), Some("/")) => ("200 OK", "hello from maypole\n"),
            (_, Some("GET" | "HEAD"), _) => ("404 Not Found", "try /\n"),
            _ => ("405 Method Not Allowed", "try GET\n"),
        };
        // A client that asks for leave to send its body, and gets an answer instead, may or may not send it.
        let keeps_alive = may_stay && body_len.is_ok() && !says("expect", "100-continue");
        respond(cx, stream, status, text, request.method == Some("HEAD"), keeps_alive);
        if let Ok(len @ 1..) = body_len {
            cx.set_state(stream, Next::Body);
            cx.set_framing(stream, Exactly::new(len, LARGEST_BODY)?);
        }
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        let status = match error.kind() {
            // Its request has had an answer.
            _ if cx.state(stream) == Some(&Next::Body) => return Ok(()),
            ErrorKind::FrameTooLong => "431 Request Header Fields Too Large",
            _ => "400 Bad Request",
        };
        respond(cx, stream, status, &format!("{error}\n"), false, false);
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    event_loop.spawn(Server { address: std::env::args().nth(1).unwrap_or("127.0.0.1:8000".into()) });
    Ok(event_loop.run()?)
}
