//! Where a UDP socket comes from.

use super::{CloseMode, Driver, SocketOptions, Token, UdpBinding};
use crate::base::endpoint::Endpoint;
use std::net::{SocketAddr, UdpSocket};
use std::{fmt, io};

pub(crate) enum UdpSource {
    Bind(Endpoint),
    Adopt(UdpSocket),
}

impl UdpSource {
    /// What it is connected to already.
    pub fn peer(&self) -> Option<SocketAddr> {
        if let Self::Adopt(socket) = self { socket.peer_addr().ok() } else { None }
    }

    /// Gives `token` the socket. Returns the address that was asked for, whose port may be 0.
    pub fn open(
        self,
        driver: &dyn Driver,
        token: Token,
        binding: &UdpBinding,
        options: &SocketOptions,
    ) -> io::Result<SocketAddr> {
        match self {
            Self::Bind(endpoint) => endpoint.bind_first(driver, |at| driver.bind_udp(token, at, binding, options)),
            Self::Adopt(socket) => {
                driver.adopt_udp(token, socket.into(), binding, options)?;
                driver.local_addr(token).inspect_err(|_| driver.close(token, CloseMode::Fin))
            }
        }
    }
}

impl fmt::Display for UdpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bind(endpoint) => endpoint.fmt(f),
            Self::Adopt(_) => f.write_str("an adopted socket"),
        }
    }
}
