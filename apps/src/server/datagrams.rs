//! A server's UDP sockets and QUIC listeners.

use super::{Server, is_v6_only};
use maypole::{Endpoint, Error, ErrorKind, Handle, Handler, StreamOptions, UdpOptions};
use std::io;
use std::net::UdpSocket;
use std::sync::Arc;

/// The `FileDescriptorName=` of a passed UDP socket that is for QUIC.
#[cfg(unix)]
const QUIC_NAME: &str = "quic";

/// The places of plain UDP, or of QUIC.
#[derive(Debug)]
pub struct UdpPlaces {
    /// Each with whether it leaves IPv4 to another.
    addresses: Vec<(Endpoint, bool)>,
    passed: Vec<UdpSocket>,
}

impl Server {
    /// The places of plain UDP and of QUIC: these addresses, and the passed UDP sockets. Comes before `main_places`.
    pub fn udp_places(&mut self, udp: &[Endpoint], quic: &[Endpoint]) -> (UdpPlaces, UdpPlaces) {
        let all = [udp, quic].concat();
        let places = |addresses: &[Endpoint], passed| UdpPlaces {
            addresses: addresses.iter().map(|address| (address.clone(), is_v6_only(address, &all))).collect(),
            passed,
        };
        let (for_udp, for_quic) = self.take_passed_udp();
        self.has_other_place |= !for_udp.is_empty() || !for_quic.is_empty();
        (places(udp, for_udp), places(quic, for_quic))
    }

    #[cfg(unix)]
    fn take_passed_udp(&mut self) -> (Vec<UdpSocket>, Vec<UdpSocket>) {
        use crate::systemd::PassedSocket;
        let mut for_udp = Vec::new();
        let mut for_quic = Vec::new();
        for passed in self.passed.extract_if(.., |passed| matches!(passed.socket(), PassedSocket::Udp(_))) {
            let list = if passed.name() == QUIC_NAME { &mut for_quic } else { &mut for_udp };
            if let PassedSocket::Udp(socket) = passed.into_socket() {
                list.push(socket);
            }
        }
        (for_udp, for_quic)
    }

    #[cfg(not(unix))]
    fn take_passed_udp(&mut self) -> (Vec<UdpSocket>, Vec<UdpSocket>) {
        Default::default()
    }

    /// Gives the datagrams of `places` to `handler`, which is on the first loop.
    pub fn bind_udp<H: Handler>(&mut self, places: UdpPlaces, handler: &Handle<H>) -> Result<(), Error> {
        for (address, v6_only) in places.addresses {
            self.bound.push(self.group.first().with(handler, |_, cx| {
                let socket = cx.bind_udp_with(address, &UdpOptions::new().v6_only(v6_only))?;
                cx.local_addr(socket).map(Into::into)
            })??);
        }
        for socket in places.passed {
            self.bound.push(self.group.first().with(handler, |_, cx| {
                let socket = cx.adopt_udp(socket, &UdpOptions::new())?;
                cx.local_addr(socket).map(Into::into)
            })??);
        }
        Ok(())
    }

    /// Gives the QUIC connections of `places` to `handler`, which is on the first loop. Their streams have `options`.
    pub fn listen_quic<H: Handler>(
        &mut self,
        places: UdpPlaces,
        handler: &Handle<H>,
        protocol: &str,
        options: StreamOptions,
    ) -> Result<(), Error> {
        if places.addresses.is_empty() && places.passed.is_empty() {
            return Ok(());
        }
        let Some(certificate) = &self.certificate else {
            let problem = "a passed socket that is named quic needs --tls-cert and --tls-key";
            return Err(Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), problem));
        };
        let mut config = certificate.server_config()?;
        config.alpn_protocols = vec![protocol.into()];
        let config = Arc::new(config);
        let options = self.quic.clone().stream(options.idle_timeout(self.idle_timeout));
        for (address, v6_only) in places.addresses {
            self.bound.push(self.group.first().with(handler, |_, cx| {
                let listener = cx.listen_quic(address, config.clone(), &options.clone().v6_only(v6_only))?;
                cx.listener_addr(listener).map(Into::into)
            })??);
        }
        for socket in places.passed {
            self.bound.push(self.group.first().with(handler, |_, cx| {
                let listener = cx.adopt_quic_listener(socket, config.clone(), &options)?;
                cx.listener_addr(listener).map(Into::into)
            })??);
        }
        Ok(())
    }
}
