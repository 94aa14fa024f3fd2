//! `Net` on the operating system.

use super::sockets::Entry;
use super::{FileSender, OsDriver, inject, sendfile, socket, udp, unix_socket};
use crate::driver::{
    Binding, CloseMode, Detached, Net, Outgoing, PEEK_SIZE, Received, SocketOptions, Token, UdpBinding, UdpCommand,
};
use socket2::Socket;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::path::Path;

impl Net for OsDriver {
    fn listen(&self, token: Token, address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        self.insert(token, socket::listen(address, binding, options)?, false);
        Ok(())
    }

    fn listen_unix(&self, token: Token, path: &Path, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        let (socket, file) = unix_socket::listen(path, binding, options)?;
        // As with an adopted listener, its connections do not inherit its options.
        self.insert(token, socket, true);
        self.sockets.borrow_mut().files.insert(token, file);
        Ok(())
    }

    fn accept(&self, listener: Token, stream: Token, options: &SocketOptions) -> io::Result<Option<SocketAddr>> {
        let (socket, peer) = self.with(listener, |entry| socket::accept(&entry.socket, entry.adopted, options))?;
        self.insert(stream, socket, false);
        Ok(peer)
    }

    fn connect(
        &self,
        token: Token,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<()> {
        self.insert(token, socket::connect(to, from, options)?, false);
        Ok(())
    }

    fn connect_unix(&self, token: Token, path: &Path, options: &SocketOptions) -> io::Result<()> {
        unix_socket::connect(path, options).map(|socket| self.insert(token, socket, false))
    }

    fn is_connected(&self, token: Token) -> io::Result<bool> {
        self.with(token, |entry| socket::is_connected(&entry.socket))
    }

    #[inline(always)]
    fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        match self.sockets.borrow_mut().get(token) {
            Some(entry) => socket::read(&entry.socket, buffer),
            None => self.pipes.borrow_mut().read(token, buffer),
        }
    }

    fn has_input(&self, token: Token) -> bool {
        self.with(token, |entry| entry.socket.peek(&mut [MaybeUninit::uninit()])).is_ok()
            || self.pipes.borrow_mut().has_input(token)
    }

    fn unread(&self, token: Token) -> usize {
        // A pipe tells only whether it has any.
        let in_pipe = |_| if self.pipes.borrow_mut().has_input(token) { PEEK_SIZE } else { 0 };
        self.with(token, |entry| entry.socket.peek(&mut [MaybeUninit::uninit(); PEEK_SIZE])).unwrap_or_else(in_pipe)
    }

    fn take_error(&self, token: Token) -> Option<io::Error> {
        self.with(token, |Entry { socket, .. }| {
            // Windows tells of a reset only in a transfer.
            let from_peek = || socket.peek(&mut [MaybeUninit::uninit()]).err();
            Ok(socket.take_error()?.or_else(from_peek).filter(|error| error.kind() != io::ErrorKind::WouldBlock))
        })
        .ok()?
    }

    #[inline(always)]
    fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.sockets.borrow_mut().get(token) {
            Some(entry) => socket::write(&entry.socket, slices),
            None => self.pipes.borrow_mut().write(token, slices),
        }
    }

    fn file_sender(&self, token: Token) -> Option<FileSender> {
        let mut sockets = self.sockets.borrow_mut();
        let entry = sockets.get(token).filter(|_| sendfile::IS_AVAILABLE)?;
        // Closing the socket no longer takes it out of the poller.
        entry.adopted = true;
        entry.socket.try_clone().ok().map(FileSender)
    }

    fn unsent(&self, token: Token) -> usize {
        let in_socket = self.with(token, |entry| Ok(socket::unsent(&entry.socket)));
        in_socket.unwrap_or_else(|_| self.pipes.borrow_mut().unsent(token))
    }

    fn shutdown_write(&self, token: Token) -> io::Result<()> {
        let mut sockets = self.sockets.borrow_mut();
        let Some(Entry { socket, .. }) = sockets.get(token) else {
            return self.pipes.borrow_mut().shutdown_write(token);
        };
        socket::shutdown_write(socket)
    }

    fn bind_udp(&self, token: Token, at: SocketAddr, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()> {
        let socket = udp::bind(at, binding, options)?;
        self.batching.borrow_mut().prepare(&socket);
        self.insert(token, socket, false);
        Ok(())
    }

    fn adopt_udp(&self, token: Token, socket: Socket, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()> {
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        udp::prepare(&socket, address, binding, options)?;
        self.batching.borrow_mut().prepare(&socket);
        self.insert(token, socket, true);
        Ok(())
    }

    fn control_udp(&self, token: Token, command: UdpCommand) -> io::Result<()> {
        self.with(token, |entry| udp::command(&entry.socket, command))
    }

    fn send(&self, token: Token, datagrams: &[Outgoing<'_>]) -> io::Result<usize> {
        inject::before(inject::Call::Send)?;
        self.with(token, |entry| self.batching.borrow_mut().send(&entry.socket, datagrams))
    }

    fn receive(&self, token: Token, received: &mut Received, most: usize) -> io::Result<()> {
        self.with(token, |entry| self.batching.borrow_mut().receive(&entry.socket, received, most))
    }

    fn configure(&self, token: Token, options: &SocketOptions) -> io::Result<()> {
        self.with(token, |entry| socket::unless_peer_has_closed(socket::configure(&entry.socket, options)))
    }

    fn local_addr(&self, token: Token) -> io::Result<SocketAddr> {
        self.with(token, |entry| entry.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into()))
    }

    fn adopt(&self, token: Token, socket: Socket, options: &SocketOptions) -> io::Result<()> {
        socket::unless_peer_has_closed(socket::prepare(&socket, options))?;
        self.insert(token, socket, true);
        Ok(())
    }

    #[cfg(unix)]
    fn duplicate(&self, token: Token) -> Option<Socket> {
        self.with(token, |entry| entry.socket.try_clone()).ok()
    }

    fn release(&self, token: Token) -> io::Result<Socket> {
        let Entry { socket, .. } = self.take_out(token)?;
        socket.set_nonblocking(false)?;
        Ok(socket)
    }

    fn detach(&self, token: Token) -> io::Result<Detached> {
        Ok(Box::new(self.take_out(token)?))
    }

    fn attach(&self, token: Token, socket: Detached) {
        if let Ok(entry) = socket.downcast::<Entry>() {
            self.insert(token, entry.socket, entry.adopted);
        }
    }

    fn close(&self, token: Token, mode: CloseMode) {
        let Some(entry) = self.sockets.borrow_mut().remove(token) else {
            return match token {
                Token::Stream(index) => self.pipes.borrow_mut().close(index),
                Token::Listener(_) | Token::Quic(_) => {}
                Token::Watch(index) => self.foreign.borrow_mut().remove(index),
            };
        };
        if entry.adopted || !self.poll.forgets_closed_sockets() {
            self.unwatch(&entry);
        }
        if mode == CloseMode::Reset {
            socket::reset_on_close(&entry.socket);
        }
    }
}
