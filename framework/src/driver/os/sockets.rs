//! The sockets of one loop, at their tokens.

use super::unix_socket::SocketFile;
use crate::driver::{Interest, Token};
use socket2::Socket;
use std::collections::BTreeMap;

pub(super) struct Entry {
    pub socket: Socket,
    /// What the poller has been told; nothing means that it does not know the socket.
    pub watched: Interest,
    /// It may have duplicates. A listener was then made elsewhere, and may have connections that predate its options.
    pub adopted: bool,
}

#[derive(Default)]
pub(super) struct Sockets {
    /// Before the listeners, so that a file never outlives its socket, to be replaced by another server and then removed.
    pub files: BTreeMap<Token, SocketFile>,
    streams: Vec<Option<Entry>>,
    listeners: Vec<Option<Entry>>,
    quic: Vec<Option<Entry>>,
}

impl Sockets {
    #[inline]
    fn list(&mut self, token: Token) -> Option<(&mut Vec<Option<Entry>>, usize)> {
        match token {
            Token::Stream(index) => Some((&mut self.streams, index as usize)),
            Token::Listener(index) => Some((&mut self.listeners, index as usize)),
            Token::Quic(index) => Some((&mut self.quic, index as usize)),
            Token::Watch(_) => None,
        }
    }

    #[inline]
    pub fn get(&mut self, token: Token) -> Option<&mut Entry> {
        self.list(token).and_then(|(list, index)| list.get_mut(index)?.as_mut())
    }

    pub fn insert(&mut self, token: Token, socket: Socket, adopted: bool) {
        if let Some((list, index)) = self.list(token) {
            list.resize_with(list.len().max(index + 1), || None);
            list[index] = Some(Entry { socket, watched: Interest::default(), adopted });
        }
    }

    pub fn remove(&mut self, token: Token) -> Option<Entry> {
        self.files.remove(&token);
        self.list(token).and_then(|(list, index)| list.get_mut(index)?.take())
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.streams.iter().chain(&self.listeners).chain(&self.quic).flatten()
    }
}
