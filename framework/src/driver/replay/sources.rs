//! The numbers by which a recording knows sockets and the like. Unlike tokens, they are never used twice.

use crate::driver::Token;
use std::collections::BTreeMap;

/// A socket, pipe, process, job, look-up or layer, counted from 1. Zero is none.
pub(crate) type Source = u64;

#[derive(Default)]
pub struct Sources {
    /// By their indices.
    streams: Vec<Source>,
    listeners: Vec<Source>,
    tokens: BTreeMap<Source, Token>,
}

impl Sources {
    #[inline]
    pub fn of(&self, token: Token) -> Source {
        let source = match token {
            Token::Stream(index) => self.streams.get(index as usize),
            Token::Listener(index) => self.listeners.get(index as usize),
            Token::Watch(_) | Token::Quic(_) => None,
        };
        source.copied().unwrap_or(0)
    }

    pub fn token(&self, source: Source) -> Option<Token> {
        self.tokens.get(&source).copied()
    }

    /// Returns the source that the token had.
    pub fn bind(&mut self, token: Token, source: Source) -> Source {
        let (list, index) = match token {
            Token::Stream(index) => (&mut self.streams, index as usize),
            Token::Listener(index) => (&mut self.listeners, index as usize),
            Token::Watch(_) | Token::Quic(_) => return 0,
        };
        list.resize(list.len().max(index + 1), 0);
        let old = std::mem::replace(&mut list[index], source);
        self.tokens.remove(&old);
        if source != 0 {
            self.tokens.insert(source, token);
        }
        old
    }
}
