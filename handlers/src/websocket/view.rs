//! What a handler can see of a connection, for a replay that does not run the layer.

use super::Kind;
use super::close::CloseFrame;
use super::deflate::Agreement;
use super::frame::Role;
use super::session::Session;
use super::terms::{Key, Terms};

/// Whether it is a server, is compressed, has got text, and awaits a pong.
type Flags = [bool; 4];

/// With the path, the protocol, the headers, and the peer's close frame.
type View<'a> = (Flags, Key, &'a str, Option<&'a str>, &'a str, Option<(u16, &'a str)>);

pub(super) fn save(session: Option<&Session>) -> Option<Vec<u8>> {
    let view: Option<View<'_>> = session.map(|session| {
        let terms = &session.terms;
        let flags =
            [terms.role == Role::Server, terms.deflate.is_some(), session.kind == Kind::Text, session.awaits_pong];
        let close = session.peers_close().map(|frame| (frame.code, &*frame.reason));
        (flags, session.key, &*terms.path, terms.protocol.as_deref(), &*terms.headers, close)
    });
    postcard::to_stdvec(&view).ok()
}

/// The inner `None` is for a connection in its handshake.
pub(super) fn restore(bytes: &[u8]) -> Option<Option<Session>> {
    let view: Option<View<'_>> = postcard::from_bytes(bytes).ok()?;
    Some(view.map(|([is_server, is_compressed, is_text, awaits_pong], key, path, protocol, headers, close)| {
        let agreement = Agreement { sends_with_context: false, receives_with_context: false, window_bits: 15 };
        let terms = Terms {
            role: if is_server { Role::Server } else { Role::Client },
            kind: Kind::Binary,
            is_lines: false,
            message_limit: 0,
            deflate: is_compressed.then_some(agreement),
            path: path.into(),
            protocol: protocol.map(Into::into),
            headers: headers.into(),
        };
        let mut session = Session::new(terms, key);
        session.kind = if is_text { Kind::Text } else { Kind::Binary };
        session.awaits_pong = awaits_pong;
        if let Some((code, reason)) = close {
            session.set_peers_close(CloseFrame { code, reason: reason.into() });
        }
        session
    }))
}
