use crate::http::{MOST_HEADERS, httparse};
use httparse::Status;
use maypole::sim::Peer;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

/// A request or a response that an [`HttpPeer`] has received.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HttpMessage {
    /// A request's method. A response has none.
    pub method: String,
    /// A request's path and query.
    pub target: String,
    /// A response's status. A request has 0.
    pub status: u16,
    /// The headers, with their names in lower case.
    pub headers: Vec<(String, String)>,
    /// The body, without the framing of chunks.
    pub body: Vec<u8>,
}

impl HttpMessage {
    /// Returns the first header of this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(its, _)| its.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }

    /// Returns the body as text, with U+FFFD for what is not UTF-8.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

/// One end of a connection of HTTP/1.1, controlled by the test.
#[derive(Debug)]
pub struct HttpPeer {
    peer: Peer,
    input: RefCell<Vec<u8>>,
    /// For each request that has no response yet, whether it is `HEAD`.
    asked: RefCell<VecDeque<bool>>,
    /// How much of the next message's body is known to be chunks before the last.
    walked: Cell<usize>,
}

impl HttpPeer {
    /// Speaks HTTP on `peer`, as a client or as a server.
    pub fn new(peer: Peer) -> Self {
        Self { peer, input: RefCell::default(), asked: RefCell::default(), walked: Cell::new(0) }
    }

    /// Returns the connection, to pause it or to see how it has ended.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Sends a request. It adds `Content-Length`, and `Host: localhost` unless `headers` has a host.
    pub fn request(&self, method: &str, target: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        let has_host = headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host"));
        let host = if has_host { "" } else { "\r\nHost: localhost" };
        self.asked.borrow_mut().push_back(method == "HEAD");
        self.send(format!("{method} {target} HTTP/1.1{host}"), headers, Some(body.as_ref()));
    }

    /// Sends a response. It adds `Content-Length` if the status may have a body.
    pub fn respond(&self, status: u16, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        self.send(format!("HTTP/1.1 {status} "), headers, may_have_body(status).then_some(body.as_ref()));
    }

    fn send(&self, mut head: String, headers: &[(&str, &str)], body: Option<&[u8]>) {
        head.extend(headers.iter().flat_map(|(name, value)| ["\r\n", name, ": ", value]));
        head.extend(body.map(|body| format!("\r\nContent-Length: {}", body.len())));
        self.peer.write([head.as_bytes(), b"\r\n\r\n", body.unwrap_or_default()].concat());
    }

    /// Returns the next message once its head has arrived, with its body so far. Use it for a stream of events.
    pub fn peek(&self) -> Option<HttpMessage> {
        self.parse(false).map(|(message, _)| message)
    }

    /// Takes the next message, if all of it has arrived.
    pub fn take(&self) -> Option<HttpMessage> {
        let (message, len) = self.parse(true)?;
        self.input.borrow_mut().drain(..len?);
        self.walked.set(0);
        if message.status >= 200 {
            self.asked.borrow_mut().pop_front();
        }
        Some(message)
    }

    /// What has arrived after the messages that were taken.
    pub(super) fn take_rest(&self) -> Vec<u8> {
        [self.input.take(), self.peer.take()].concat()
    }

    /// With its length, if it is whole. A test may call `take` for each packet, so that looks only at what is new.
    fn parse(&self, must_be_whole: bool) -> Option<(HttpMessage, Option<usize>)> {
        let mut input = self.input.borrow_mut();
        input.extend(self.peer.take());
        let asked = self.asked.borrow().front().copied();
        let (mut message, head_len) = parse_head(&input, asked.is_some()).expect("a malformed HTTP head")?;
        let rest = &input[head_len..];
        let stated_len = message.header("content-length").map(|len| len.parse().expect("a malformed Content-Length"));
        let mut parts = Vec::new();
        let body_len = match stated_len {
            _ if asked.is_some_and(|is_head| is_head || !may_have_body(message.status)) => Some(0),
            _ if message.header("transfer-encoding").is_some() => {
                if must_be_whole {
                    find_chunks(rest, &self.walked, |_| ())?;
                }
                find_chunks(rest, &Cell::new(0), |chunk| parts.push(chunk))
            }
            None if asked.is_none() => Some(0),
            len => {
                parts.push(&rest[..len.unwrap_or(usize::MAX).min(rest.len())]);
                len.map_or(self.peer.has_eof(), |len| len <= rest.len()).then_some(parts[0].len())
            }
        };
        if body_len.is_some() || !must_be_whole {
            message.body = parts.concat();
        }
        Some((message, body_len.map(|len| head_len + len)))
    }
}

fn may_have_body(status: u16) -> bool {
    !matches!(status, ..200 | 204 | 304)
}

fn parse_head(input: &[u8], is_response: bool) -> Result<Option<(HttpMessage, usize)>, httparse::Error> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut message = HttpMessage::default();
    let parsed = if is_response {
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(input)?;
        message.status = response.code.unwrap_or_default();
        parsed
    } else {
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(input)?;
        message.method = request.method.unwrap_or_default().into();
        message.target = request.path.unwrap_or_default().into();
        parsed
    };
    let Status::Complete(len) = parsed else { return Ok(None) };
    for header in headers.iter().take_while(|header| !header.name.is_empty()) {
        message.headers.push((header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into()));
    }
    Ok(Some((message, len)))
}

/// Goes on from the chunk at `start`, and moves that on. Returns how much of `input` all take, once the last is there.
fn find_chunks<'a>(input: &'a [u8], start: &Cell<usize>, mut on_chunk: impl FnMut(&'a [u8])) -> Option<usize> {
    loop {
        let Status::Complete((head_len, len)) =
            httparse::parse_chunk_size(input.get(start.get()..)?).expect("a malformed chunk")
        else {
            return None;
        };
        let at = start.get() + head_len;
        if len == 0 {
            let mut trailers = [httparse::EMPTY_HEADER; MOST_HEADERS];
            let parsed = httparse::parse_headers(&input[at..], &mut trailers).expect("malformed trailers");
            return parsed.is_complete().then(|| at + parsed.unwrap().0);
        }
        on_chunk(&input[at..at.saturating_add(len as usize).min(input.len())]);
        start.set(at.saturating_add(len as usize).saturating_add(2));
    }
}
