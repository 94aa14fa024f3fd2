//! The HTTP exchange that opens a WebSocket.

use super::Options;
use super::deflate::{self, Agreement};
use super::frame::Role;
use super::origin;
use super::session::Session;
use super::terms::{Key, Terms};
use crate::http::{MOST_HEADERS, RequestHead, Target, has_token, is_worth_parsing, items};
use maypole::framing::Framing;
use maypole::{BoxError, Error, ErrorKind, Link, Result};

use tungstenite::client::IntoClientRequest;
use tungstenite::error::{ProtocolError, SubProtocolError};
use tungstenite::handshake::client::generate_request;
use tungstenite::handshake::derive_accept_key;
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, create_response};
use tungstenite::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use tungstenite::http::{Response, StatusCode};
use url::Url;

/// How many bytes were consumed, and the open connection. `None` until the peer's head is whole.
pub(super) type Outcome = Result<Option<(usize, Session)>>;

/// What both ends have sent.
struct Exchange<'a> {
    path: String,
    peers_headers: &'a HeaderMap,
    answer_headers: &'a HeaderMap,
    deflate: Option<Agreement>,
}

impl Exchange<'_> {
    fn into_session(self, role: Role, options: &Options) -> Session {
        let mut key = None;
        let mut headers = String::new();
        for (name, value) in self.peers_headers {
            if role == Role::Server && name == header::SEC_WEBSOCKET_KEY {
                key = key.or(Key::try_from(value.as_bytes()).ok());
            } else {
                headers.extend([name.as_str(), ":", &String::from_utf8_lossy(value.as_bytes()), "\n"]);
            }
        }
        let terms = Terms {
            role,
            kind: options.kind,
            is_lines: options.is_lines,
            message_limit: options.message_limit,
            deflate: self.deflate,
            path: self.path.into(),
            protocol: text(self.answer_headers, header::SEC_WEBSOCKET_PROTOCOL).map(Into::into),
            headers: headers.into(),
        };
        Session::new(terms, key.unwrap_or_default())
    }
}

/// One that is not text counts as an extension that nobody knows.
fn extensions(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers.get_all(header::SEC_WEBSOCKET_EXTENSIONS).iter().map(|list| list.to_str().unwrap_or("?"))
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn refusal(cause: impl Into<BoxError>) -> BoxError {
    Error::new(ErrorKind::Protocol, "WebSocket: the handshake failed").caused_by(cause).into()
}

fn add_headers(headers: &mut HeaderMap, options: &Options) -> Result {
    for (name, value) in &options.headers {
        let malformed = || format!("the header {name:?} has a malformed name or value");
        let name = HeaderName::try_from(name).map_err(|_| malformed())?;
        let value = HeaderValue::from_bytes(value).map_err(|_| malformed())?;
        if name == header::HOST {
            headers.insert(name, value);
        } else {
            headers.append(name, value);
        }
    }
    Ok(())
}

const UNKNOWN_HOST: &str = "this server does not answer to that name; `Options::allow_host` adds one";

/// Answers the request at the start of `input`, of which the last call saw `seen` bytes.
pub(super) fn answer(link: &mut Link, options: &Options, input: &[u8], seen: usize) -> Outcome {
    let head = &input[..input.len().min(RequestHead::new().max_len())];
    let too_long = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    match RequestHead::new().find(head, seen.min(head.len())) {
        Ok(Some(_)) => {}
        Ok(None) if head.len() == input.len() => return Ok(None),
        Ok(None) => return refuse(link, too_long, format!("the limit of a request is {} bytes", head.len())),
        Err(error) => {
            let is_too_long = error.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::FrameTooLong);
            return refuse(link, if is_too_long { too_long } else { StatusCode::BAD_REQUEST }, error);
        }
    }
    let mut lines = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut raw = httparse::Request::new(&mut lines);
    raw.parse(head)?;
    let target = match Target::of(&raw) {
        Ok(target) => target,
        Err(error) => return refuse(link, StatusCode::BAD_REQUEST, error),
    };
    if !options.hosts.is_empty() && !options.hosts.iter().any(|host| target.is_for(host)) {
        return refuse(link, StatusCode::MISDIRECTED_REQUEST, UNKNOWN_HOST);
    }
    if let Some(problem) = ambiguity(raw.headers) {
        return refuse(link, StatusCode::BAD_REQUEST, problem);
    }
    let parsed = Request::try_parse(head).and_then(|parsed| {
        let (len, request) = parsed.ok_or(ProtocolError::HandshakeIncomplete)?;
        Ok((len, create_response(&with_single_tokens(&request, raw.headers))?, request))
    });
    let (len, mut response, request) = match parsed {
        Ok(parts) => parts,
        Err(tungstenite::Error::Protocol(
            error @ (ProtocolError::MissingConnectionUpgradeHeader
            | ProtocolError::MissingUpgradeWebSocketHeader
            | ProtocolError::MissingSecWebSocketVersionHeader),
        )) => return refuse(link, StatusCode::UPGRADE_REQUIRED, error),
        Err(error) => return refuse(link, StatusCode::BAD_REQUEST, error),
    };
    for origin in request.headers().get_all(header::ORIGIN) {
        let text = origin.to_str().unwrap_or("null");
        if origin::is_listed(text, &options.origins) {
            continue;
        }
        if !origin::is_own(text, &target) {
            return refuse(link, StatusCode::FORBIDDEN, format!("the origin {origin:?} is not allowed"));
        }
        if options.hosts.is_empty() && link.peer_addr().is_some_and(|peer| target.may_be_rebound(peer)) {
            return refuse(link, StatusCode::MISDIRECTED_REQUEST, UNKNOWN_HOST);
        }
    }
    let is_offered =
        |ours: &&String| items(raw.headers, "Sec-WebSocket-Protocol").any(|offer| offer == ours.as_bytes());
    if let Some(protocol) = options.protocols.iter().find(is_offered) {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, protocol.parse()?);
    } else if options.requires_protocol {
        let problem = format!("one of these subprotocols is required: {}", options.protocols.join(", "));
        return refuse(link, StatusCode::BAD_REQUEST, problem);
    }
    let accepted = options.compression.and_then(|ours| deflate::accept(extensions(request.headers()), ours));
    if let Some((_, answer)) = &accepted {
        response.headers_mut().insert(header::SEC_WEBSOCKET_EXTENSIONS, answer.parse()?);
    }
    add_headers(response.headers_mut(), options)?;
    send_head(link, &response);
    let exchange = Exchange {
        path: request
            .uri()
            .query()
            .map_or(request.uri().path().into(), |query| format!("{}?{query}", request.uri().path())),
        peers_headers: request.headers(),
        answer_headers: response.headers(),
        deflate: accepted.map(|(agreement, _)| agreement),
    };
    Ok(Some((len, exchange.into_session(Role::Server, options))))
}

/// What a request must not leave in doubt.
fn ambiguity(headers: &[httparse::Header<'_>]) -> Option<String> {
    let is_repeated = |name: &&str| items(headers, name).nth(1).is_some();
    if let Some(name) = ["Sec-WebSocket-Key", "Sec-WebSocket-Version"].into_iter().find(is_repeated) {
        return Some(format!("there is more than one {name}"));
    }
    // It would be taken for frames.
    let has_body = items(headers, "Transfer-Encoding").next().is_some()
        || items(headers, "Content-Length").flatten().any(|&digit| digit != b'0');
    has_body.then(|| "the request has a body".into())
}

/// `tungstenite` looks at one line of each header, and takes no list of protocols.
fn with_single_tokens(request: &Request, headers: &[httparse::Header<'_>]) -> Request {
    let mut plain = request.clone();
    for (name, token) in [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "websocket")] {
        if has_token(headers, name.as_str(), token) {
            plain.headers_mut().insert(name, HeaderValue::from_static(token));
        }
    }
    plain
}

/// tungstenite's own function takes only values in ASCII.
fn send_head(link: &mut Link, response: &Response<()>) {
    link.send(format!("HTTP/1.1 {}\r\n", response.status()).as_bytes());
    for (name, value) in response.headers() {
        link.send(&[name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    link.send(b"\r\n");
}

fn refuse(link: &mut Link, status: StatusCode, cause: impl Into<BoxError>) -> Outcome {
    let cause = cause.into();
    let body = format!("{cause}\n");
    let mut response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; charset=utf-8")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_LENGTH, body.len())
        .header(header::CONNECTION, "close");
    if status == StatusCode::UPGRADE_REQUIRED {
        response = response.header(header::UPGRADE, "websocket").header(header::SEC_WEBSOCKET_VERSION, 13);
    }
    send_head(link, &response.body(())?);
    link.send(body.as_bytes());
    Err(refusal(cause))
}

/// What the answer to a client's request is checked against.
#[derive(Debug)]
pub(super) struct Asked {
    path: String,
    accept_key: String,
    protocols: Vec<String>,
}

/// The head at the start of a client's input.
pub(super) enum Answer {
    Partial,
    /// One of this length that only says "go on", such as 103.
    Interim(usize),
    Final(usize, Session),
}

pub(super) fn ask(link: &mut Link, options: &Options, host: &str, path: &str) -> Result<Asked> {
    let is_whole = |url: &String| path.starts_with('/') && !host.contains('/') && !url.contains(char::is_control);
    let request = Some(format!("ws://{host}{path}")).filter(is_whole);
    let encode = |url: String| if url.is_ascii() { Some(url) } else { Url::parse(&url).ok().map(String::from) };
    let mut request = request.and_then(encode).and_then(|url| url.into_client_request().ok()).ok_or_else(|| {
        format!("expected a host such as example.com:8000 and a path such as /feed, not {host:?} and {path:?}")
    })?;
    if !options.protocols.is_empty() {
        request.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, options.protocols.join(", ").parse()?);
    }
    if let Some(compression) = options.compression {
        request.headers_mut().insert(header::SEC_WEBSOCKET_EXTENSIONS, deflate::offer(compression).parse()?);
    }
    // From the loop, so that a replay asks with the key that the recorded answer is for.
    let nonce: Vec<_> = (0..16).map(|_| link.random(0..256) as u8).collect();
    request.headers_mut().insert(header::SEC_WEBSOCKET_KEY, data_encoding::BASE64.encode(&nonce).parse()?);
    add_headers(request.headers_mut(), options)?;

    let offers = request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().flat_map(HeaderValue::to_str);
    let protocols = offers.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    let (head, key) = generate_request(request)?;
    link.send(&head);
    Ok(Asked { path: path.to_owned(), accept_key: derive_accept_key(key.as_bytes()), protocols })
}

impl Asked {
    /// The last call saw `seen` bytes of `input`.
    pub fn read_answer(&self, options: &Options, input: &[u8], seen: usize) -> Result<Answer> {
        let head = &input[..input.len().min(RequestHead::new().max_len())];
        if head.len() == input.len() && !is_worth_parsing(head, seen) {
            return Ok(Answer::Partial);
        }
        let mut lines = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut answer = httparse::Response::new(&mut lines);
        let mut parser = httparse::ParserConfig::default();
        let len = match parser.allow_obsolete_multiline_headers_in_responses(true).parse_response(&mut answer, head) {
            Ok(httparse::Status::Complete(len)) => len,
            Ok(httparse::Status::Partial) if head.len() == input.len() => return Ok(Answer::Partial),
            Ok(httparse::Status::Partial) => {
                return Err(refusal(format!("the limit of an answer is {} bytes", head.len())));
            }
            Err(error) => return Err(refusal(format!("the answer is not HTTP/1: {error}"))),
        };
        match StatusCode::from_u16(answer.code.unwrap_or_default()).map_err(refusal)? {
            StatusCode::SWITCHING_PROTOCOLS => {
                Ok(Answer::Final(len, self.check(options, answer.headers).map_err(refusal)?))
            }
            status if status.is_informational() => Ok(Answer::Interim(len)),
            status => Err(refusal(format!("the server answered {status}"))),
        }
    }

    fn check(&self, options: &Options, lines: &[httparse::Header<'_>]) -> Result<Session> {
        let mut headers = HeaderMap::new();
        for line in lines {
            // A header that is folded over several lines means the same with spaces.
            let value: Vec<_> =
                line.value.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte }).collect();
            headers.append(HeaderName::try_from(line.name)?, HeaderValue::from_bytes(value.trim_ascii())?);
        }
        if let Some(problem) = self.find_problem(lines) {
            return Err(tungstenite::Error::Protocol(problem).to_string().into());
        }
        let deflate = deflate::check_answer(extensions(&headers), options.compression)?;
        let exchange = Exchange { path: self.path.clone(), peers_headers: &headers, answer_headers: &headers, deflate };
        Ok(exchange.into_session(Role::Client, options))
    }

    fn find_problem(&self, lines: &[httparse::Header<'_>]) -> Option<ProtocolError> {
        if !has_token(lines, "Upgrade", "websocket") {
            return Some(ProtocolError::MissingUpgradeWebSocketHeader);
        }
        if !has_token(lines, "Connection", "Upgrade") {
            return Some(ProtocolError::MissingConnectionUpgradeHeader);
        }
        if !items(lines, "Sec-WebSocket-Accept").eq([self.accept_key.as_bytes()]) {
            return Some(ProtocolError::SecWebSocketAcceptKeyMismatch);
        }
        let problem = match items(lines, "Sec-WebSocket-Protocol").collect::<Vec<_>>()[..] {
            [] if self.protocols.is_empty() => return None,
            [chosen] if self.protocols.iter().any(|offer| offer.as_bytes() == chosen) => return None,
            [] => SubProtocolError::NoSubProtocol,
            _ if self.protocols.is_empty() => SubProtocolError::ServerSentSubProtocolNoneRequested,
            _ => SubProtocolError::InvalidSubProtocol,
        };
        Some(ProtocolError::SecWebSocketSubProtocolError(problem))
    }
}
