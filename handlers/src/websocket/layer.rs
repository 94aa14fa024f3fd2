use super::close::{self, CloseFrame};
use super::frame::Role;
use super::handshake::{self, Answer, Asked};
use super::session::Session;
use super::{Control, Kind, Options, view};
use maypole::{Decoded, Ending, Error, ErrorKind, Layer, Link, Result};
use std::any::Any;
use std::mem;

/// How far the handshake has come.
#[derive(Debug)]
enum Stage {
    Asking { host: String, path: String },
    AwaitingAnswer { asked: Box<Asked>, seen: usize },
    AwaitingRequest { seen: usize },
    Upgrading(Vec<u8>),
}

#[derive(Debug)]
enum State {
    Opening(Box<(Options, Stage)>),
    Open(Session),
}

/// A layer that implements the client or server side of a WebSocket connection.
///
/// Get it with [`Scope::layer`](maypole::Scope::layer) to inspect the connection. It answers pings automatically.
///
/// Closing or half-closing the stream sends a close frame. When the peer's close frame arrives, the loop calls
/// `on_eof`. The answering close frame is not sent until the stream is closed, so the handler can still write replies.
///
/// A connection that ends without a close frame fails with [`Truncated`](ErrorKind::Truncated). If the peer violates
/// the protocol, it receives the matching status code, and the stream fails with [`Protocol`](ErrorKind::Protocol).
#[derive(Debug)]
pub struct WebSocket {
    state: State,
}

impl WebSocket {
    /// Creates the server side of a new connection.
    ///
    /// It reads a handshake request for any path, with at most 16 KiB and 100 headers. A request that is not a
    /// WebSocket handshake receives an HTTP error.
    pub fn server(options: Options) -> Self {
        Self::new(options, Stage::AwaitingRequest { seen: 0 })
    }

    /// Like [`server`](Self::server), but for a request that the handler has already read with
    /// [`RequestHead`](crate::http::RequestHead).
    ///
    /// Use this to route the request or check its credentials first. Call `clear_framing` too, or messages are taken
    /// for HTTP. `on_handshake` is not called for this layer.
    pub fn upgrade(request: &[u8], options: Options) -> Self {
        Self::new(options, Stage::Upgrading(request.to_vec()))
    }

    /// Creates the client side, which requests `path`, such as `/feed?since=5`, from `host`, such as
    /// `example.com:8000`.
    pub fn client(host: &str, path: &str, options: Options) -> Self {
        Self::new(options, Stage::Asking { host: host.into(), path: path.into() })
    }

    fn new(options: Options, stage: Stage) -> Self {
        Self { state: State::Opening(Box::new((options, stage))) }
    }

    #[inline]
    fn session(&self) -> Option<&Session> {
        match &self.state {
            State::Open(session) => Some(session),
            State::Opening(_) => None,
        }
    }

    /// The loop keeps writes until the layer is ready.
    #[inline]
    fn session_to_write(&mut self) -> Result<&mut Session> {
        match &mut self.state {
            State::Open(session) => Ok(session),
            State::Opening(_) => Err("a write came before the end of the handshake".into()),
        }
    }

    /// Returns the requested path, with its query. It is empty until the handshake has finished.
    pub fn path(&self) -> &str {
        self.session().map_or("", |session| &session.terms.path)
    }

    /// Returns the first header called `name` that the peer sent in the handshake. The name is case-insensitive.
    pub fn header(&self, name: &str) -> Option<&str> {
        let session = self.session()?;
        if session.terms.role == Role::Server && name.eq_ignore_ascii_case("Sec-WebSocket-Key") {
            return str::from_utf8(&session.key).ok();
        }
        session.terms.header(name)
    }

    /// Returns the negotiated [subprotocol](Options::protocol).
    pub fn protocol(&self) -> Option<&str> {
        self.session()?.terms.protocol.as_deref()
    }

    /// Returns the kind of the message that `on_read` is currently receiving.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.session().map_or(Kind::Binary, |session| session.kind)
    }

    /// Returns whether the latest [`ping`](super::ping) is unanswered. A paused stream does not read the pong.
    pub fn awaits_pong(&self) -> bool {
        self.session().is_some_and(|session| session.awaits_pong)
    }

    /// Returns the status code and reason from the peer's close frame.
    ///
    /// They are available from `on_eof` on. The code is 1005 if the peer sent no code.
    pub fn close_status(&self) -> Option<(u16, &str)> {
        self.session()?.peers_close().map(|frame| (frame.code, &*frame.reason))
    }

    fn shake_hands(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        let State::Opening(opening) = &mut self.state else { return Ok(0) };
        let (options, stage) = &mut **opening;
        let outcome = match mem::replace(stage, Stage::AwaitingRequest { seen: input.len() }) {
            Stage::AwaitingRequest { seen } => handshake::answer(link, options, input, seen)?,
            Stage::AwaitingAnswer { asked, seen } => match asked.read_answer(options, input, seen)? {
                Answer::Final(len, session) => Some((len, session)),
                Answer::Interim(len) => {
                    *stage = Stage::AwaitingAnswer { asked, seen: 0 };
                    return Ok(len);
                }
                Answer::Partial => {
                    *stage = Stage::AwaitingAnswer { asked, seen: input.len() };
                    None
                }
            },
            Stage::Asking { .. } | Stage::Upgrading(_) => return Err("input came before the start".into()),
        };
        let Some((len, session)) = outcome else { return Ok(0) };
        self.state = State::Open(session);
        Ok(len)
    }
}

/// With a tag of an unknown type, it is a plain write.
#[inline(never)]
fn write_control(session: &mut Session, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
    match tag.downcast_ref() {
        None => session.write(link, data)?,
        Some(Control::Ping) => session.send_ping(link),
        Some(&Control::Close { code, reason, len }) if close::may_be_sent(code) => {
            session.end_line(link)?;
            session.send_close(link, &CloseFrame { code, reason: str::from_utf8(&reason[..len])?.into() });
        }
        Some(Control::Close { code, .. }) => {
            let problem = format!("the status code {code} may not be sent");
            return Err(session.fail(link, close::INTERNAL_ERROR, problem.into()));
        }
    }
    Ok(())
}

impl Layer for WebSocket {
    fn name(&self) -> &'static str {
        "WebSocket"
    }

    fn start(&mut self, link: &mut Link) -> Result {
        let State::Opening(opening) = &mut self.state else { return Ok(()) };
        let (options, stage) = &mut **opening;
        match mem::replace(stage, Stage::AwaitingRequest { seen: 0 }) {
            Stage::Asking { host, path } => {
                *stage =
                    Stage::AwaitingAnswer { asked: Box::new(handshake::ask(link, options, &host, &path)?), seen: 0 };
            }
            Stage::Upgrading(request) if request.is_empty() || self.shake_hands(link, &request)? != request.len() => {
                return Err("`upgrade` needs the whole head of one request".into());
            }
            _ => {}
        }
        Ok(())
    }

    fn decode(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Decoded> {
        if let State::Open(session) = &mut self.state
            && let Some(frame) = session.decode_whole(link, input)?
        {
            return Ok(Decoded::Message(frame));
        }
        self.read(link, input).map(Decoded::Consumed)
    }

    #[inline(never)]
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        match &mut self.state {
            _ if input.is_empty() => Ok(0),
            State::Open(session) => session.read(link, input),
            State::Opening(_) => self.shake_hands(link, input),
        }
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        self.session_to_write()?.write(link, data)
    }

    fn write_tagged(&mut self, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
        let session = self.session_to_write()?;
        match tag.downcast_ref() {
            Some(&kind) => session.send_message(link, kind, data),
            None => write_control(session, link, tag, data),
        }
    }

    fn encoding_key(&self, tag: Option<&dyn Any>, data: &[u8]) -> Option<u64> {
        let kind = match tag {
            Some(tag) => Some(*tag.downcast_ref()?),
            None => None,
        };
        self.session()?.encoding_key(kind, data)
    }

    fn buffered(&self) -> usize {
        self.session().map_or(0, Session::buffered)
    }

    fn save_view(&self) -> Option<Vec<u8>> {
        view::save(self.session())
    }

    fn restore_view(view: &[u8]) -> Option<Self> {
        let open = |session| Self { state: State::Open(session) };
        Some(view::restore(view)?.map_or_else(|| Self::server(Options::new()), open))
    }

    fn is_ready(&self) -> bool {
        self.session().is_some()
    }

    fn read_eof(&mut self, _: &mut Link, _: &[u8]) -> Result {
        let when = if self.is_ready() { "without a close frame" } else { "during the handshake" };
        Err(Error::new(ErrorKind::Truncated, format_args!("WebSocket: the connection ended {when}")).into())
    }

    fn has_closing_handshake(&self) -> bool {
        true
    }

    fn finish(&mut self, link: &mut Link, ending: Ending) -> Result {
        let State::Open(session) = &mut self.state else { return Ok(()) };
        // As a message, half a line would look whole.
        if !matches!(ending, Ending::Failed(_)) {
            session.end_line(link)?;
        }
        let code = match ending {
            Ending::Failed(ErrorKind::FrameTooLong) => close::TOO_BIG,
            Ending::Failed(_) => close::INTERNAL_ERROR,
            Ending::OwnerStopped => close::GOING_AWAY,
            _ => close::NORMAL,
        };
        let peers_close = session.peers_close().filter(|_| !matches!(ending, Ending::Failed(_)));
        let frame = peers_close.cloned().unwrap_or(CloseFrame::new(code));
        let outcome = peers_close.map_or(Ok(()), CloseFrame::check);
        session.send_close(link, &frame);
        outcome
    }
}
