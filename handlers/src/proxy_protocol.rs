use maypole::{BoxError, Error, ErrorKind, Layer, Link, Result};
use ppp::{PartialResult, v1, v2};
use std::fmt::Display;
use std::net::SocketAddr;

const V1_START: &[u8] = b"PROXY ";
const LONGEST_V1: usize = 107;
const V2_FIXED_LEN: usize = 16;
/// The version and the command of a connection that the proxy makes for itself.
const V2_LOCAL: u8 = 0x20;

/// A layer that reads the PROXY protocol header, version 1 or 2, which HAProxy and other proxies send at the start of a
/// connection. It needs the feature `proxy-protocol`.
///
/// From [`on_handshake`](maypole::Handler::on_handshake) on, the stream's [`peer_addr`](maypole::Scope::peer_addr) is
/// the client's address from the header. If the header has no IP address, as in a health check, the proxy's address is
/// kept. Version 2 fields other than the addresses are skipped.
///
/// A missing or malformed header fails the stream with [`Protocol`](ErrorKind::Protocol). The header must arrive within
/// the [handshake timeout](maypole::StreamOptions::handshake_timeout).
///
/// The layer removes itself after the header, but is still present during `on_handshake`. The stream can therefore be
/// moved or released only from its first `on_read` on.
///
/// Anyone who can connect can claim any address, so make sure that only the proxy can connect.
///
/// ```
/// use maypole::ListenOptions;
/// use maypole_handlers::ProxyProtocol;
///
/// // Before any other layer.
/// let options = ListenOptions::new().layer(ProxyProtocol::new);
/// ```
#[derive(Debug, Default)]
pub struct ProxyProtocol {
    has_header: bool,
}

impl ProxyProtocol {
    /// Creates the layer for a connection whose header has not been read yet.
    pub fn new() -> Self {
        Self::default()
    }
}

struct Header {
    len: usize,
    source: Option<SocketAddr>,
}

fn malformed(cause: impl Display) -> BoxError {
    Error::new(ErrorKind::Protocol, format_args!("PROXY protocol: the header is malformed: {cause}")).into()
}

/// `None` until all of it has come.
fn parse(input: &[u8]) -> Result<Option<Header>> {
    let may_start_with = |start: &[u8]| input.iter().zip(start).all(|(one, other)| one == other);
    if may_start_with(V1_START) {
        parse_v1(input)
    } else if may_start_with(v2::PROTOCOL_PREFIX) {
        parse_v2(input)
    } else {
        Err(Error::new(ErrorKind::Protocol, "PROXY protocol: the connection does not begin with a header").into())
    }
}

fn parse_v1(input: &[u8]) -> Result<Option<Header>> {
    // After this word anything may follow, even a bare line feed.
    let is_unknown = input.starts_with(b"PROXY UNKNOWN ");
    let is_end = |pair: &[u8]| pair[1] == b'\n' && (pair[0] == b'\r' || !is_unknown);
    let Some(end) = input[..input.len().min(LONGEST_V1)].windows(2).position(is_end) else {
        return if input.len() < LONGEST_V1 {
            Ok(None)
        } else {
            Err(malformed(format_args!("it has over {LONGEST_V1} bytes")))
        };
    };
    let line = &input[..end + 2];
    if is_unknown {
        return Ok(Some(Header { len: line.len(), source: None }));
    }
    let source = match v1::Header::try_from(line).map_err(malformed)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    };
    Ok(Some(Header { len: line.len(), source }))
}

fn parse_v2(input: &[u8]) -> Result<Option<Header>> {
    // The family of a local connection and all that follows are to be ignored, which `ppp` does not do.
    if let Some([V2_LOCAL, rest @ ..]) = input.get(v2::PROTOCOL_PREFIX.len()..) {
        let &[_family, high, low, ..] = rest else { return Ok(None) };
        let len = V2_FIXED_LEN + usize::from(u16::from_be_bytes([high, low]));
        return Ok((input.len() >= len).then_some(Header { len, source: None }));
    }
    let header = match v2::Header::try_from(input) {
        Err(error) if error.is_incomplete() => return Ok(None),
        result => result.map_err(malformed)?,
    };
    let source = match header.addresses {
        v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
        v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
        v2::Addresses::Unspecified | v2::Addresses::Unix(_) => None,
    };
    Ok(Some(Header { len: header.len(), source }))
}

impl Layer for ProxyProtocol {
    fn name(&self) -> &'static str {
        "PROXY protocol"
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        if self.has_header {
            link.deliver(input);
            return Ok(input.len());
        }
        let Some(Header { len, source }) = parse(input)? else { return Ok(0) };
        self.has_header = true;
        if let Some(source) = source {
            link.set_peer_addr(source);
        }
        link.remove_layer();
        Ok(len)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        link.send(data);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.has_header
    }

    fn read_eof(&mut self, _: &mut Link, _: &[u8]) -> Result {
        if self.has_header {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Truncated, "PROXY protocol: the connection ended before its header did").into())
    }
}
