//! The loads for WebSocket, TLS, UDP and files. They speak with `servers::Load` as those in `load.rs` do, and check
//! every byte.

use super::cli::Work;
use super::load::{Server, await_go};
use super::protocols::{CERTIFICATE, FILE_PERIOD, FILE_SIZE, file_pattern};
use maypole::Result;
use maypole_handlers::tls::client_config_trusting;
use maypole_handlers::tls::rustls::{ClientConfig, ClientConnection, StreamOwned};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

const UPGRADE: &str = "GET /chat HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
                       Sec-WebSocket-Key: AAECAwQFBgcICQoLDA0ODw==\r\nSec-WebSocket-Version: 13\r\n\r\n";
/// The first byte of a frame that is a whole message of text, as most real traffic is.
const TEXT_FRAME: u8 = 0x81;
const PING_FRAME: u8 = 0x89;
const MASKED: u8 = 0x80;
/// In the place of a frame's length, it says that the next two bytes have it.
const LONG: u8 = 126;
const MASK: [u8; 4] = [0x12, 0x34, 0x56, 0x78];

/// How messages travel.
enum Protocol {
    WebSocket,
    /// A message is a line.
    Tls(Arc<ClientConfig>),
}

impl Protocol {
    fn tls() -> Result<Self> {
        Ok(Self::Tls(client_config_trusting(CERTIFICATE)?.into()))
    }

    fn encode(&self, message: &[u8]) -> Vec<u8> {
        if let Self::Tls(_) = self {
            return [message, b"\n"].concat();
        }
        let mut frame = vec![TEXT_FRAME];
        if message.len() < LONG.into() {
            frame.push(MASKED | message.len() as u8);
        } else {
            frame.push(MASKED | LONG);
            frame.extend(u16::try_from(message.len()).unwrap().to_be_bytes());
        }
        frame.extend(MASK);
        frame.extend(message.iter().zip(MASK.iter().cycle()).map(|(byte, mask)| byte ^ mask));
        frame
    }

    /// The first message and the bytes after it, if all of it is there.
    fn decode<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        if let Self::Tls(_) = self {
            let end = bytes.iter().position(|&byte| byte == b'\n')?;
            return Some((&bytes[..end], &bytes[end + 1..]));
        }
        let (message, rest) = match bytes {
            [_, LONG, high, low, rest @ ..] => rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())?,
            [_, len @ ..LONG, rest @ ..] => rest.split_at_checked((*len).into())?,
            [] | [_] | [_, LONG, ..] => return None,
            _ => panic!("a frame is masked, or longer than any that was sent"),
        };
        if bytes[0] == PING_FRAME {
            return self.decode(rest);
        }
        assert_eq!(bytes[0], TEXT_FRAME, "a frame is no whole message of text");
        Some((message, rest))
    }
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

struct Client {
    stream: Stream,
    unread: Vec<u8>,
}

impl Client {
    fn socket(&self) -> &TcpStream {
        match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_ref(),
        }
    }

    fn send(&mut self, bytes: &[u8]) {
        let sent = match &mut self.stream {
            Stream::Plain(socket) => socket.write_all(bytes),
            Stream::Tls(stream) => stream.write_all(bytes).and_then(|()| stream.flush()),
        };
        sent.expect("write");
    }

    fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let len = match &mut self.stream {
            Stream::Plain(socket) => socket.read(buffer)?,
            Stream::Tls(stream) => stream.read(buffer)?,
        };
        assert!(len > 0, "the server closed a connection");
        self.unread.extend_from_slice(&buffer[..len]);
        Ok(())
    }

    /// Passes each whole message that has been read to `check`, and counts them.
    fn take_messages(&mut self, protocol: &Protocol, check: impl Fn(&[u8])) -> usize {
        let mut rest = &self.unread[..];
        let mut count = 0;
        while let Some((message, after)) = protocol.decode(rest) {
            check(message);
            count += 1;
            rest = after;
        }
        self.unread.drain(..self.unread.len() - rest.len());
        count
    }
}

/// The clients of one server.
struct Crowd<'a> {
    server: &'a Server,
    protocol: Protocol,
    clients: Vec<Client>,
    buffer: Vec<u8>,
}

impl<'a> Crowd<'a> {
    fn new(server: &'a Server, protocol: Protocol) -> Self {
        Self { server, protocol, clients: Vec::new(), buffer: vec![0; 128 * 1024] }
    }

    /// Adds a client, and returns its index.
    fn connect(&mut self) -> usize {
        let socket = self.server.connect();
        let client = match &self.protocol {
            Protocol::WebSocket => self.upgrade(socket),
            Protocol::Tls(config) => {
                let connection = ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
                Client { stream: Stream::Tls(StreamOwned::new(connection, socket).into()), unread: Vec::new() }
            }
        };
        self.clients.push(client);
        self.clients.len() - 1
    }

    fn upgrade(&mut self, socket: TcpStream) -> Client {
        let mut client = Client { stream: Stream::Plain(socket), unread: Vec::new() };
        client.send(UPGRADE.as_bytes());
        loop {
            client.fill(&mut self.buffer).expect("the answer to the upgrade");
            if let Some(at) = client.unread.windows(4).position(|four| four == b"\r\n\r\n") {
                assert!(client.unread.starts_with(b"HTTP/1.1 101"), "the server refused the upgrade");
                client.unread.drain(..at + 4);
                return client;
            }
        }
    }

    /// Waits until one client has had `count` messages.
    fn expect(&mut self, index: usize, count: usize, check: impl Fn(&[u8])) {
        let client = &mut self.clients[index];
        let mut seen = 0;
        while seen < count {
            client.fill(&mut self.buffer).expect("read");
            seen += client.take_messages(&self.protocol, &check);
        }
        assert_eq!(seen, count, "more messages arrived than were sent");
    }

    fn expect_echo(&mut self, index: usize, count: usize, message: &[u8]) {
        self.expect(index, count, |back| assert!(back == message, "the echo differs from what was sent"));
    }

    /// Drops the messages that have arrived, and counts them.
    fn discard(&mut self) -> usize {
        let mut count = 0;
        for client in &mut self.clients {
            client.socket().set_nonblocking(true).unwrap();
            while client.fill(&mut self.buffer).is_ok() {}
            client.socket().set_nonblocking(false).unwrap();
            count += client.take_messages(&self.protocol, |_| {});
        }
        count
    }
}

fn text(size: usize) -> Vec<u8> {
    (0..size).map(|at| b'a' + (at % 23) as u8).collect()
}

/// Every connection sends `burst` messages in one write, and then all read them back.
fn echo(mut crowd: Crowd, connections: usize, size: usize, burst: usize, time: Duration) {
    for _ in 0..connections {
        crowd.connect();
    }
    let message = text(size);
    let bytes = crowd.protocol.encode(&message).repeat(burst);
    crowd.server.measure(time, || {
        for client in &mut crowd.clients {
            client.send(&bytes);
        }
        for index in 0..connections {
            crowd.expect_echo(index, burst, &message);
        }
        connections * burst
    });
}

fn idle(mut crowd: Crowd, connections: usize) {
    let message = text(1024);
    let bytes = crowd.protocol.encode(&message);
    let visit = |crowd: &mut Crowd| {
        let index = crowd.connect();
        crowd.clients[index].send(&bytes);
        crowd.expect_echo(index, 1, &message);
    };
    // What the server allocates for its first client is no cost of each.
    visit(&mut crowd);
    crowd.clients.clear();
    let before = crowd.server.resident_bytes();
    for _ in 0..connections {
        visit(&mut crowd);
    }
    thread::sleep(Duration::from_millis(300));
    let each = (crowd.server.resident_bytes() - before) / connections as f64;
    await_go();
    println!("{each:.0}");
}

/// Every speaker says `burst` lines, and the round ends when every other member has all of them.
fn chat(mut crowd: Crowd, members: usize, speakers: usize, burst: usize, time: Duration) {
    for _ in 0..members {
        let index = crowd.connect();
        crowd.clients[index].send(&crowd.protocol.encode(format!("m{index}").as_bytes()));
    }
    // Greetings and join notices.
    loop {
        thread::sleep(Duration::from_millis(400));
        if crowd.discard() == 0 {
            break;
        }
    }
    let line = text(48);
    let bytes = crowd.protocol.encode(&line).repeat(burst);
    let check = |heard: &[u8]| assert!(heard.starts_with(b"<m") && heard.ends_with(&line), "nobody said that line");
    crowd.server.measure(time, || {
        for speaker in &mut crowd.clients[..speakers] {
            speaker.send(&bytes);
        }
        for index in 0..members {
            let others = if index < speakers { speakers - 1 } else { speakers };
            crowd.expect(index, others * burst, check);
        }
        speakers * burst * (members - 1)
    });
}

/// A server may bind its UDP port just after the TCP port that tells that it has started.
fn await_udp(socket: &UdpSocket) {
    for _ in 0..500 {
        match socket.send(&[0]).and_then(|_| socket.recv(&mut [0])) {
            Ok(_) => return,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => thread::sleep(Duration::from_millis(10)),
            Err(error) => panic!("the first datagram: {error}"),
        }
    }
    panic!("the server has no UDP port after 5 s");
}

/// Every client sends `burst` datagrams, and then all read them back.
fn udp(server: &Server, clients: usize, size: usize, burst: usize, time: Duration) {
    let connect = |_| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(("127.0.0.1", server.port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        socket
    };
    let sockets: Vec<_> = (0..clients).map(connect).collect();
    await_udp(&sockets[0]);
    let turns = || sockets.iter().flat_map(|socket| std::iter::repeat_n(socket, burst));
    let datagram = text(size);
    let mut back = vec![0; 64 * 1024];
    server.measure(time, || {
        for socket in turns() {
            socket.send(&datagram).expect("send");
        }
        for socket in turns() {
            let len = socket.recv(&mut back).expect("a datagram was lost");
            assert!(back[..len] == datagram, "the echo differs from what was sent");
        }
        clients * burst
    });
}

/// The server sends each client the whole file. One operation is a MiB.
fn file(server: &Server, time: Duration) {
    let mut buffer = vec![0; 1 << 20];
    // A copy of the whole file would push the server's memory out of the cache.
    let pattern = file_pattern(buffer.len() + FILE_PERIOD);
    server.measure(time, || {
        let mut socket = server.connect();
        let mut total = 0;
        while let len @ 1.. = socket.read(&mut buffer).expect("read") {
            assert!(pattern[total % FILE_PERIOD..].starts_with(&buffer[..len]), "what arrived differs from the file");
            total += len;
        }
        assert_eq!(total, FILE_SIZE, "what arrived is not as long as the file");
        total >> 20
    });
}

pub fn run(work: Work, server: Server, time: Duration) -> Result {
    let websockets = || Crowd::new(&server, Protocol::WebSocket);
    let tls = || Protocol::tls().map(|protocol| Crowd::new(&server, protocol));
    match work {
        Work::WsSmall => echo(websockets(), 256, 64, 1, time),
        Work::WsBurst => echo(websockets(), 64, 64, 32, time),
        Work::WsLarge => echo(websockets(), 32, 16_000, 1, time),
        Work::WsIdle => idle(websockets(), 4000),
        Work::WsChat => chat(websockets(), 500, 20, 4, time),
        Work::TlsSmall => echo(tls()?, 256, 64, 1, time),
        Work::TlsLarge => echo(tls()?, 32, 16_000, 1, time),
        Work::TlsIdle => idle(tls()?, 4000),
        Work::TlsChat => chat(tls()?, 500, 20, 4, time),
        Work::UdpCrowd => udp(&server, 64, 64, 1, time),
        Work::UdpBurst => udp(&server, 4, 1200, 16, time),
        Work::File => file(&server, time),
        _ => return Err(format!("{} has no load of its own", work.name()).into()),
    }
    Ok(())
}
