//! `Net` on the simulated network.

use super::socket::Holder;
use super::{DetachedSocket, SimDriver, World, unsupported};
use crate::driver::system::descriptor_reserve;
use crate::driver::{
    Binding, CloseMode, Detached, FileSender, Net, Outgoing, Received, SocketOptions, System, Token, UdpBinding,
    UdpCommand,
};
use socket2::Socket;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::path::Path;

impl Net for SimDriver {
    fn listen(&self, token: Token, address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        self.open(token, |world| world.listen(self.host, address, binding, options))
    }

    fn listen_unix(&self, _: Token, _: &Path, _: Binding, _: &SocketOptions) -> io::Result<()> {
        unsupported("a Unix socket")
    }

    fn accept(&self, listener: Token, stream: Token, _: &SocketOptions) -> io::Result<Option<SocketAddr>> {
        let listener = self.with(listener, |_, id| Ok(id))?;
        let limit = self.descriptor_limit();
        self.world.borrow().check_descriptors(self.host, limit - descriptor_reserve(limit))?;
        let mut peer = None;
        self.open(stream, |world| world.accept(listener).inspect(|(_, from)| peer = Some(*from)).map(|(id, _)| id))?;
        Ok(peer)
    }

    fn connect(
        &self,
        token: Token,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<()> {
        self.open(token, |world| world.connect(self.host, to, from, options))
    }

    fn connect_unix(&self, _: Token, _: &Path, _: &SocketOptions) -> io::Result<()> {
        unsupported("a Unix socket")
    }

    fn is_connected(&self, token: Token) -> io::Result<bool> {
        self.with(token, World::is_connected)
    }

    fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(token, |world, id| world.read(id, buffer))
    }

    fn has_input(&self, token: Token) -> bool {
        let has_input = |world: &mut World, id| {
            Ok(world.udp(id).is_ok_and(|udp| !udp.inbox.is_empty()) || world.connection(id)?.has_input())
        };
        self.with(token, has_input).unwrap_or(false)
    }

    fn unread(&self, token: Token) -> usize {
        self.with(token, |world, id| Ok(world.connection(id)?.unread().min(crate::driver::PEEK_SIZE))).unwrap_or(0)
    }

    fn take_error(&self, token: Token) -> Option<io::Error> {
        self.with(token, |world, id| Ok(world.connection(id)?.error.take())).ok()?.map(Into::into)
    }

    fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.with(token, |world, id| world.write(id, slices))
    }

    fn file_sender(&self, _: Token) -> Option<FileSender> {
        None
    }

    fn unsent(&self, token: Token) -> usize {
        self.with(token, |world, id| Ok(world.connection(id)?.unsent())).unwrap_or(0)
    }

    fn shutdown_write(&self, token: Token) -> io::Result<()> {
        self.with(token, World::shutdown_write)
    }

    fn bind_udp(&self, token: Token, at: SocketAddr, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()> {
        self.open(token, |world| world.bind_udp(self.host, at, binding, options))
    }

    fn adopt_udp(&self, _: Token, _: Socket, _: &UdpBinding, _: &SocketOptions) -> io::Result<()> {
        unsupported("a real socket")
    }

    fn control_udp(&self, token: Token, command: UdpCommand) -> io::Result<()> {
        self.with(token, |world, id| world.control_udp(id, command))
    }

    fn send(&self, token: Token, datagrams: &[Outgoing<'_>]) -> io::Result<usize> {
        let Outgoing { route, bytes } = datagrams[0];
        self.with(token, |world, id| world.send_datagram(id, route, bytes)).map(|()| 1)
    }

    fn receive(&self, token: Token, received: &mut Received, _: usize) -> io::Result<()> {
        let (origin, bytes) = self.with(token, World::receive_datagram)?;
        received.set(origin, &bytes);
        Ok(())
    }

    fn configure(&self, token: Token, options: &SocketOptions) -> io::Result<()> {
        self.with(token, |world, id| {
            world.udp(id).map(|udp| udp.configure(options)).or_else(|_| world.configure(id, options))
        })
    }

    fn local_addr(&self, token: Token) -> io::Result<SocketAddr> {
        self.with(token, |world, id| world.local_addr(id))
    }

    fn adopt(&self, _: Token, _: Socket, _: &SocketOptions) -> io::Result<()> {
        unsupported("a real socket")
    }

    fn release(&self, token: Token) -> io::Result<Socket> {
        self.close(token, CloseMode::Reset);
        unsupported("a real socket")
    }

    fn detach(&self, token: Token) -> io::Result<Detached> {
        self.with(token, |world, id| {
            world.process(self.place).descriptors.remove(&token);
            world.sockets.set_holder(id, Holder::Nobody);
            Ok(Box::new(DetachedSocket { id: Some(id), dropped_sockets: world.dropped_sockets.clone() }) as Detached)
        })
    }

    fn attach(&self, token: Token, socket: Detached) {
        if let Some(id) = socket.downcast::<DetachedSocket>().ok().and_then(|mut detached| detached.id.take()) {
            self.world.borrow_mut().give(id, self.place, token);
        }
    }

    fn close(&self, token: Token, mode: CloseMode) {
        let world = &mut *self.world.borrow_mut();
        if let Some(id) = world.process(self.place).descriptors.remove(&token) {
            world.close(id, mode);
        }
    }
}
