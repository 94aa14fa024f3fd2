//! `Net` for a journal.

use super::format::Entry;
use super::journal::Side;
use super::{Failure, Journal, Op, Source};
use crate::driver::datagrams::SLOT;
use crate::driver::{
    Binding, CloseMode, Detached, FileSender, Net, Origin, Outgoing, Received, SocketOptions, Token, UdpBinding,
    UdpCommand,
};
use socket2::Socket;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

/// More than any driver receives at once.
const LONGEST_BATCH: usize = 32 * 1024 * 1024;

/// A socket on its way to another handler of this loop.
struct Moving(Source, Option<Detached>);

fn would_block<T>() -> io::Result<T> {
    Err(ErrorKind::WouldBlock.into())
}

/// What sockets, pipes and QUIC's streams have in common.
impl Journal {
    #[inline]
    pub fn read_with(
        &self,
        source: Source,
        buffer: &mut [u8],
        real: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let Some(mut player) = self.player() else {
            let result = real(buffer);
            let count = *result.as_ref().unwrap_or(&0);
            self.put(Op::Read, source, &result.as_ref().map(drop).map_err(Failure::of_io), &buffer[..count]);
            return result;
        };
        let Some(entry) = player.take(Op::Read, source) else { return would_block() };
        let Some(result): Option<Result<(), Failure>> = player.decode(&entry.value) else { return would_block() };
        result.map_err(Failure::into_io)?;
        let (now, later) = entry.data.split_at(entry.data.len().min(buffer.len()));
        buffer[..now.len()].copy_from_slice(now);
        let count = now.len();
        if !later.is_empty() {
            player.put_back(Entry { data: later.to_vec(), ..entry });
        }
        Ok(count)
    }

    /// For a call that takes some of `total` bytes or datagrams.
    #[inline]
    pub fn offer(
        &self,
        op: Op,
        source: Source,
        total: usize,
        real: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        let part = self.call_io(op, source, "", || real().map(|count| (count < total).then_some(count)));
        let least = usize::from(op == Op::Sent);
        Ok(part.transpose()?.flatten().map_or(total, |count| count.max(least).min(total)))
    }

    pub fn unsent_with(&self, source: Source, real: impl FnOnce() -> usize) -> usize {
        // So that no file can make a sum of these overflow.
        self.call(Op::Unsent, source, "", real).unwrap_or(0).min(usize::MAX >> 8)
    }

    pub fn take_error_with(&self, source: Source, real: impl FnOnce() -> Option<io::Error>) -> Option<io::Error> {
        self.call_io(Op::Broken, source, "", || real().map_or(Ok(()), Err))?.err()
    }

    pub fn local_addr_with(
        &self,
        source: Source,
        real: impl FnOnce() -> io::Result<SocketAddr>,
    ) -> io::Result<SocketAddr> {
        let known = || self.local_addresses.borrow().get(&source).copied();
        let unknown = (Ipv4Addr::UNSPECIFIED, 0).into();
        self.call_io(Op::LocalAddress, source, "", real).unwrap_or_else(|| Ok(known().unwrap_or(unknown)))
    }

    pub(super) fn control(&self, token: Token, real: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.call_io(Op::Control, self.source(token), "", real).unwrap_or(Ok(()))
    }

    /// The address is left out of the request, so that a replay can be given another.
    fn open_socket(&self, op: Op, token: Token, real: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let (source, address) = self.open(op, 0, "", |_| real().map(|()| self.inner.local_addr(token).ok()))?;
        if let Some(address) = address {
            self.local_addresses.borrow_mut().insert(source, address);
            self.name_source(source, format_args!("the socket on {address}"));
        }
        self.bind(token, source);
        Ok(())
    }

    fn connect_socket(&self, token: Token, to: &str, real: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let (source, ()) = self.open(Op::Connect, 0, to, |_| real())?;
        self.bind(token, source);
        self.name_source(source, format_args!("the connection to {to}"));
        Ok(())
    }

    fn replay_datagrams(&self, source: Source, received: &mut Received) -> io::Result<()> {
        let batch = self.take::<Result<(usize, bool), Failure>>(Op::Receive, source);
        let (count, is_drained) = batch.map_or_else(would_block, |(batch, _)| batch.map_err(Failure::into_io))?;
        received.clear();
        received.buffer.clear();
        while received.datagrams.len() < count
            && received.buffer.len() < LONGEST_BATCH
            && let Some(((from, to), data)) = self.take(Op::Datagram, source)
        {
            let start = received.buffer.len();
            received.buffer.extend(&data[..data.len().min(SLOT)]);
            received.datagrams.push((Origin { from, to }, start..received.buffer.len()));
        }
        received.is_drained = is_drained;
        if received.is_empty() { would_block() } else { Ok(()) }
    }
}

impl Net for Journal {
    fn listen(&self, token: Token, address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        self.open_socket(Op::Listen, token, || self.inner.listen(token, address, binding, options))
    }

    fn listen_unix(&self, token: Token, path: &Path, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        self.open_socket(Op::Listen, token, || self.inner.listen_unix(token, path, binding, options))
    }

    fn accept(&self, listener: Token, stream: Token, options: &SocketOptions) -> io::Result<Option<SocketAddr>> {
        let real = || self.inner.accept(listener, stream, options).map(|peer| (self.new_source(), peer));
        let (source, peer) = self.call_io(Op::Accept, self.source(listener), "", real).unwrap_or_else(would_block)?;
        self.bind(stream, source);
        if let Some(peer) = peer {
            self.name_source(source, format_args!("the connection from {peer}"));
        }
        Ok(peer)
    }

    fn connect(
        &self,
        token: Token,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<()> {
        self.connect_socket(token, &to.to_string(), || self.inner.connect(token, to, from, options))
    }

    fn connect_unix(&self, token: Token, path: &Path, options: &SocketOptions) -> io::Result<()> {
        self.connect_socket(token, &path.to_string_lossy(), || self.inner.connect_unix(token, path, options))
    }

    fn is_connected(&self, token: Token) -> io::Result<bool> {
        self.call_io(Op::Connected, self.source(token), "", || self.inner.is_connected(token)).unwrap_or(Ok(false))
    }

    fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(self.source(token), buffer, |buffer| self.inner.read(token, buffer))
    }

    fn has_input(&self, token: Token) -> bool {
        self.call(Op::HasInput, self.source(token), "", || self.inner.has_input(token)).unwrap_or(false)
    }

    fn unread(&self, token: Token) -> usize {
        let unread = self.call(Op::Unread, self.source(token), "", || self.inner.unread(token));
        unread.unwrap_or(0).min(crate::driver::PEEK_SIZE)
    }

    fn take_error(&self, token: Token) -> Option<io::Error> {
        self.take_error_with(self.source(token), || self.inner.take_error(token))
    }

    fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let total = slices.iter().map(|slice| slice.len()).sum();
        self.offer(Op::Written, self.source(token), total, || self.inner.write(token, slices))
    }

    /// What a job sent by itself could not be recorded.
    fn file_sender(&self, _: Token) -> Option<FileSender> {
        None
    }

    fn unsent(&self, token: Token) -> usize {
        self.unsent_with(self.source(token), || self.inner.unsent(token))
    }

    fn shutdown_write(&self, token: Token) -> io::Result<()> {
        self.call_io(Op::EndOutput, self.source(token), "", || self.inner.shutdown_write(token)).unwrap_or(Ok(()))
    }

    fn bind_udp(&self, token: Token, at: SocketAddr, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()> {
        self.open_socket(Op::Bind, token, || self.inner.bind_udp(token, at, binding, options))
    }

    fn adopt_udp(&self, token: Token, socket: Socket, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()> {
        self.open_socket(Op::Bind, token, || self.inner.adopt_udp(token, socket, binding, options))
    }

    fn control_udp(&self, token: Token, command: UdpCommand) -> io::Result<()> {
        self.control(token, || self.inner.control_udp(token, command))
    }

    fn send(&self, token: Token, datagrams: &[Outgoing<'_>]) -> io::Result<usize> {
        self.offer(Op::Sent, self.source(token), datagrams.len(), || self.inner.send(token, datagrams))
    }

    fn receive(&self, token: Token, received: &mut Received, most: usize) -> io::Result<()> {
        let source = self.source(token);
        if self.is_replay() {
            return self.replay_datagrams(source, received);
        }
        let result = self.inner.receive(token, received, most);
        let batch = result.as_ref().map(|()| (received.datagrams.len(), received.is_drained));
        self.put(Op::Receive, source, &batch.map_err(Failure::of_io), &[]);
        result?;
        for (origin, range) in &received.datagrams {
            self.put(Op::Datagram, source, &(origin.from, origin.to), &received.buffer[range.clone()]);
        }
        Ok(())
    }

    fn configure(&self, token: Token, options: &SocketOptions) -> io::Result<()> {
        self.control(token, || self.inner.configure(token, options))
    }

    fn local_addr(&self, token: Token) -> io::Result<SocketAddr> {
        self.local_addr_with(self.source(token), || self.inner.local_addr(token))
    }

    fn adopt(&self, token: Token, socket: Socket, options: &SocketOptions) -> io::Result<()> {
        if let Token::Stream(_) = token {
            self.stop("a connection that other code has made was adopted");
        }
        self.open_socket(Op::Listen, token, || self.inner.adopt(token, socket, options))
    }

    fn release(&self, token: Token) -> io::Result<Socket> {
        self.stop("a socket was released, and a replay would have none to give");
        self.bind(token, 0);
        if self.is_replay() { Err(ErrorKind::NotConnected.into()) } else { self.inner.release(token) }
    }

    fn detach(&self, token: Token) -> io::Result<Detached> {
        let source = self.bind(token, 0);
        match &self.side {
            // It may be for another loop.
            Side::Record(writer) if writer.has_ended() => self.inner.detach(token),
            Side::Record(_) => Ok(Box::new(Moving(source, Some(self.inner.detach(token)?)))),
            Side::Replay(_) if self.has_replay_ended() => Err(ErrorKind::NotConnected.into()),
            Side::Replay(_) => Ok(Box::new(Moving(source, None))),
        }
    }

    fn attach(&self, token: Token, socket: Detached) {
        let Moving(source, socket) =
            socket.downcast().map_or_else(|socket| Moving(self.new_source(), Some(socket)), |moving| *moving);
        self.bind(token, source);
        if let Some(socket) = socket {
            self.inner.attach(token, socket);
        }
    }

    fn close(&self, token: Token, mode: CloseMode) {
        self.close_source(self.bind(token, 0));
        self.inner.close(token, mode);
    }
}
