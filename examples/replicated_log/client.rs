//! Clients that append and read, and check every answer against what any client has been told.

use crate::protocol::Message;
use maypole::{Context, Handler, Result, StreamId, TimerId};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

/// It outlasts the clients' crashes.
#[derive(Default)]
pub struct History {
    /// By their indices.
    acknowledged: BTreeMap<usize, u64>,
    /// For each request, how long the log was known to be when it was sent.
    requests: Vec<usize>,
}

impl History {
    pub fn len(&self) -> usize {
        self.acknowledged.last_key_value().map_or(0, |(index, _)| index + 1)
    }
}

pub struct Client {
    nodes: [SocketAddr; 3],
    history: Rc<RefCell<History>>,
    socket: Option<StreamId>,
}

impl Client {
    pub fn new(nodes: [SocketAddr; 3], history: Rc<RefCell<History>>) -> Self {
        Self { nodes, history, socket: None }
    }
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.set_interval(INTERVAL);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        // The host may be out of descriptors.
        self.socket = self.socket.or_else(|| cx.bind_udp("0.0.0.0:0").ok());
        let Some(socket) = self.socket else { return Ok(()) };
        let mut history = self.history.borrow_mut();
        let len = history.len();
        history.requests.push(len);
        let number = history.requests.len() as u64;
        let request = if cx.random(0..2) == 0 { Message::Append(number) } else { Message::Read(number) };
        // Only a node that takes itself for the leader answers.
        for node in self.nodes {
            cx.send_to(socket, node, postcard::to_stdvec(&request)?);
        }
        Ok(())
    }

    fn on_datagram(&mut self, cx: &mut Context, _: StreamId, _: SocketAddr, data: &[u8]) -> Result {
        let mut history = self.history.borrow_mut();
        let answer = postcard::from_bytes(data)?;
        cx.note(format_args!("{answer:?}"));
        match answer {
            Message::Appended { value, index } => {
                let earlier = *history.acknowledged.entry(index).or_insert(value);
                assert!(
                    earlier == value,
                    "the log has lost what was acknowledged: entry {index} was {earlier}, and is {value}"
                );
            }
            Message::Length { request, len } => {
                let known = history.requests[request as usize - 1];
                assert!(len >= known, "the log has lost what was acknowledged: a read gives {len} entries of {known}");
            }
            _ => {}
        }
        Ok(())
    }
}
