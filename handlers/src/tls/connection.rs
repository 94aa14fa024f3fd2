//! Either side of rustls's unbuffered connection, which works in the loop's buffers and keeps none of its own.

use maypole::Link;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, InsufficientSizeError, UnbufferedStatus, WriteTraffic,
};
use rustls::{CommonState, Error};
use std::fmt;
use std::ops::Deref;

/// The most plaintext in one record.
pub(super) const FULL_RECORD: usize = 16 * 1024;
/// The most that the usual ciphers add to a record.
const RECORD_OVERHEAD: usize = 29;

pub(super) enum Connection {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// What to send once rustls is ready for it.
#[derive(Clone, Copy)]
pub(super) enum Outgoing<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

/// What one call to rustls has done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Delivered,
    Encoded,
    Flushed,
    PeerClosed,
    Finished,
}

/// How far rustls has come in some input.
#[derive(Default)]
pub(super) struct Progress {
    /// The rest holds a part of a handshake message. rustls has changed it, and must be given it again.
    pub used: usize,
    pub has_delivered: bool,
    pub has_peer_closed: bool,
    pub failure: Option<Error>,
}

impl Connection {
    /// Delivers what `input` decrypts to, and sends what rustls answers. Then it sends `outgoing`.
    pub fn run(&mut self, link: &mut Link, input: &mut [u8], outgoing: Outgoing<'_>) -> Progress {
        let mut progress = Progress::default();
        loop {
            let (used, step) = self.step(link, &mut input[progress.used..], outgoing);
            progress.used += used;
            match step {
                Ok(Step::Delivered) => {
                    progress.has_delivered = true;
                    if progress.used == input.len() && !self.wants_write() {
                        return progress;
                    }
                }
                // Another call would count early data that was skipped against its limit again.
                Ok(Step::Flushed) if self.is_handshaking() && matches!(outgoing, Outgoing::Nothing) => return progress,
                Ok(Step::Encoded | Step::Flushed) => {}
                Ok(Step::PeerClosed) => {
                    progress.has_peer_closed = true;
                    progress.used = input.len();
                }
                Ok(Step::Finished) => return progress,
                Err(error) => {
                    self.send_alert(link);
                    progress.failure = Some(error);
                    return progress;
                }
            }
        }
    }

    /// rustls hands over what it has queued before it looks at any input.
    #[cold]
    fn send_alert(&mut self, link: &mut Link) {
        while self.wants_write() && self.step(link, &mut [], Outgoing::Nothing).1.is_ok() {}
    }

    fn step(&mut self, link: &mut Link, input: &mut [u8], outgoing: Outgoing<'_>) -> (usize, Result<Step, Error>) {
        match self {
            Self::Client(client) => act(client.process_tls_records(input), link, outgoing),
            Self::Server(server) => act(server.process_tls_records(input), link, outgoing),
        }
    }
}

/// Does what rustls asks for, and returns how much input it has finished with.
fn act<Side>(
    status: UnbufferedStatus<'_, '_, Side>,
    link: &mut Link,
    outgoing: Outgoing<'_>,
) -> (usize, Result<Step, Error>) {
    let mut used = status.discard;
    let step = status.state.and_then(|state| match state {
        ConnectionState::ReadTraffic(mut traffic) => {
            while let Some(record) = traffic.next_record().transpose()? {
                link.deliver(record.payload);
                used += record.discard;
            }
            Ok(Step::Delivered)
        }
        ConnectionState::WriteTraffic(traffic) => encrypt(traffic, link, outgoing).map(|()| Step::Finished),
        ConnectionState::EncodeTlsData(record) => encode(record, link).map(|()| Step::Encoded),
        ConnectionState::TransmitTlsData(records) => {
            records.done();
            Ok(Step::Flushed)
        }
        ConnectionState::PeerClosed => Ok(Step::PeerClosed),
        ConnectionState::BlockedHandshake | ConnectionState::Closed => Ok(Step::Finished),
        state => Err(Error::General(format!("rustls is in the state {state:?}, which this layer never asks for"))),
    });
    (used, step)
}

fn encode<Side>(mut record: EncodeTlsData<'_, Side>, link: &mut Link) -> Result<(), Error> {
    let mut room = 0;
    loop {
        match link.send_with(room, |output| record.encode(output)) {
            Err(EncodeError::InsufficientSize(InsufficientSizeError { required_size })) => room = required_size,
            result => return result.map_err(|_| Error::EncryptError),
        }
    }
}

fn encrypt<Side>(mut traffic: WriteTraffic<'_, Side>, link: &mut Link, outgoing: Outgoing<'_>) -> Result<(), Error> {
    // It takes more room with a key update, or if the configuration has smaller records.
    let mut room = match outgoing {
        Outgoing::Data(data) => data.len() + data.len().div_ceil(FULL_RECORD) * RECORD_OVERHEAD,
        Outgoing::Nothing | Outgoing::CloseNotify => 0,
    };
    loop {
        let sent = match outgoing {
            Outgoing::Nothing => Ok(()),
            Outgoing::Data(data) => link.send_with(room, |output| traffic.encrypt(data, output)),
            Outgoing::CloseNotify => link.send_with(room, |output| traffic.queue_close_notify(output)),
        };
        match sent {
            Err(EncryptError::InsufficientSize(InsufficientSizeError { required_size })) => room = required_size,
            result => return result.map_err(|_| Error::EncryptError),
        }
    }
}

impl Deref for Connection {
    type Target = CommonState;

    fn deref(&self) -> &CommonState {
        match self {
            Self::Client(client) => client,
            Self::Server(server) => server,
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Client(_) => "Client",
            Self::Server(_) => "Server",
        })
    }
}
