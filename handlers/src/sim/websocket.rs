use super::HttpPeer;
use maypole::sim::Peer;
use std::cell::{RefCell, RefMut};
use std::io::Cursor;
use std::mem;
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

/// Fixed, like the mask, so that a seed repeats.
const KEY: &str = "YSBzY3JpcHRlZCBwZWVyLg==";
const MASK: [u8; 4] = [1, 2, 3, 4];
/// Stands for a close without a code.
const NO_CODE: u16 = 1005;

/// One end of a WebSocket, controlled by the test. It answers the handshake, pings and a close whenever it is looked at.
#[derive(Debug)]
pub struct WebSocketPeer {
    http: HttpPeer,
    is_client: bool,
    state: RefCell<State>,
}

#[derive(Debug, Default)]
struct State {
    status: Option<u16>,
    input: Vec<u8>,
    /// What waits for the handshake.
    output: Vec<u8>,
    unfinished: Vec<u8>,
    messages: Vec<Vec<u8>>,
    close_code: Option<u16>,
    has_sent_close: bool,
}

impl WebSocketPeer {
    /// Asks for a WebSocket at `target` on `peer`, with any further `headers`.
    pub fn client(peer: Peer, target: &str, headers: &[(&str, &str)]) -> Self {
        let http = HttpPeer::new(peer);
        let own = [
            ("Connection", "Upgrade"),
            ("Upgrade", "websocket"),
            ("Sec-WebSocket-Version", "13"),
            ("Sec-WebSocket-Key", KEY),
        ];
        http.request("GET", target, &[&own, headers].concat(), "");
        Self { http, is_client: true, state: RefCell::default() }
    }

    /// Accepts the WebSocket that is asked for on `peer`.
    pub fn server(peer: Peer) -> Self {
        Self { http: HttpPeer::new(peer), is_client: false, state: RefCell::default() }
    }

    /// Returns the connection, to pause it or to see how it has ended.
    pub fn peer(&self) -> &Peer {
        self.http.peer()
    }

    /// Returns the status that the handshake has ended with: 101 if the WebSocket has opened.
    pub fn status(&self) -> Option<u16> {
        self.update().status
    }

    /// Sends a text message, once the WebSocket is open.
    pub fn send_text(&self, text: &str) {
        self.send(&mut self.update(), OpCode::Data(Data::Text), text.as_bytes());
    }

    /// Sends a binary message, once the WebSocket is open.
    pub fn send_binary(&self, data: &[u8]) {
        self.send(&mut self.update(), OpCode::Data(Data::Binary), data);
    }

    /// Begins the closing handshake.
    pub fn close(&self, code: u16) {
        self.send(&mut self.update(), OpCode::Control(Control::Close), &code.to_be_bytes());
    }

    /// Returns the messages that have arrived since the last call.
    pub fn take(&self) -> Vec<Vec<u8>> {
        mem::take(&mut self.update().messages)
    }

    /// [`take`](Self::take) as text, with U+FFFD for what is not UTF-8.
    pub fn take_text(&self) -> Vec<String> {
        self.take().iter().map(|message| String::from_utf8_lossy(message).into()).collect()
    }

    /// Returns the code that the other end has closed with, or 1005 for a close that had none.
    pub fn close_code(&self) -> Option<u16> {
        self.update().close_code
    }

    fn send(&self, state: &mut State, opcode: OpCode, data: &[u8]) {
        if !state.has_sent_close {
            let header = FrameHeader { opcode, mask: self.is_client.then_some(MASK), ..FrameHeader::default() };
            Frame::from_payload(header, data.to_vec().into())
                .format(&mut state.output)
                .expect("a vector takes any frame");
        }
        state.has_sent_close |= opcode == OpCode::Control(Control::Close);
        self.flush(state);
    }

    fn flush(&self, state: &mut State) {
        if state.status == Some(101) && !state.output.is_empty() {
            self.peer().write(mem::take(&mut state.output));
        }
    }

    fn shake_hands(&self) -> Option<u16> {
        let message = self.http.take()?;
        if self.is_client {
            let is_proven = message.header("sec-websocket-accept") == Some(&derive_accept_key(KEY.as_bytes()));
            assert!(message.status != 101 || is_proven, "a wrong Sec-WebSocket-Accept");
            return Some(message.status);
        }
        let key = derive_accept_key(message.header("sec-websocket-key").expect("a request for a WebSocket").as_bytes());
        self.http.respond(
            101,
            &[("Connection", "Upgrade"), ("Upgrade", "websocket"), ("Sec-WebSocket-Accept", &key)],
            "",
        );
        Some(101)
    }

    fn update(&self) -> RefMut<'_, State> {
        let mut state = self.state.borrow_mut();
        state.status = state.status.or_else(|| self.shake_hands());
        if state.status == Some(101) {
            self.flush(&mut state);
            let mut input = mem::take(&mut state.input);
            input.extend(self.http.take_rest());
            let mut rest = &input[..];
            while let Some((header, payload)) = next_frame(&mut rest) {
                self.take_frame(&mut state, &header, payload);
            }
            input.drain(..input.len() - rest.len());
            state.input = input;
        }
        state
    }

    fn take_frame(&self, state: &mut State, header: &FrameHeader, payload: Vec<u8>) {
        match header.opcode {
            OpCode::Data(_) => {
                state.unfinished.extend(payload);
                state.messages.extend(header.is_final.then(|| mem::take(&mut state.unfinished)));
            }
            OpCode::Control(Control::Ping) => self.send(state, OpCode::Control(Control::Pong), &payload),
            OpCode::Control(Control::Close) => {
                state.close_code = Some(payload.first_chunk().map_or(NO_CODE, |&code| u16::from_be_bytes(code)));
                self.send(state, header.opcode, &payload);
                self.peer().shutdown_write();
            }
            OpCode::Control(_) => {}
        }
    }
}

fn next_frame(input: &mut &[u8]) -> Option<(FrameHeader, Vec<u8>)> {
    let mut cursor = Cursor::new(*input);
    let (header, len) = FrameHeader::parse(&mut cursor).expect("a malformed WebSocket frame")?;
    let (payload, rest) = input[cursor.position() as usize..].split_at_checked(len as usize)?;
    *input = rest;
    let mask = header.mask.unwrap_or_default();
    Some((header, payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect()))
}
