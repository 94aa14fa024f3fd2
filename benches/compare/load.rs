//! The loads, on loopback. Every echoed byte is checked.
//!
//! Each prints an empty line when it is ready, waits for a line, and then prints its figures.

use super::cli::Work;
use maypole::Result;
use mio::{Events, Interest, Poll, Token};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

pub struct Server {
    pub port: u16,
    pub pid: u32,
}

impl Server {
    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).expect("connect");
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap(); // leaves no TIME_WAIT
        stream
    }

    #[allow(unsafe_code)]
    pub fn cpu_ns(&self) -> u64 {
        let mut clock = 0;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: each call writes only to the variable that it is lent.
        let results =
            unsafe { [libc::clock_getcpuclockid(self.pid as i32, &mut clock), libc::clock_gettime(clock, &mut time)] };
        assert_eq!(results, [0, 0]);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    pub fn resident_bytes(&self) -> f64 {
        let statm = std::fs::read_to_string(format!("/proc/{}/statm", self.pid)).unwrap();
        let pages: Vec<f64> = statm.split_whitespace().map(|field| field.parse().unwrap()).collect();
        (pages[1] - pages[2]) * rustix::param::page_size() as f64
    }

    /// Repeats `step`, which returns the operations it finished, and prints the server's CPU nanoseconds for each.
    pub fn measure(&self, time: Duration, mut step: impl FnMut() -> usize) {
        let mut run = |time: Duration| {
            let start = Instant::now();
            let cpu = self.cpu_ns();
            let mut done = 0;
            while start.elapsed() < time {
                done += step();
            }
            (self.cpu_ns() - cpu) as f64 / done as f64
        };
        run(Duration::from_millis(100));
        await_go();
        println!("{:.1}", run(time));
    }
}

pub fn await_go() {
    println!();
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

pub fn register(poll: &Poll, streams: Vec<TcpStream>) -> Vec<mio::net::TcpStream> {
    let watch = |(key, stream): (usize, TcpStream)| {
        stream.set_nonblocking(true).unwrap();
        let mut stream = mio::net::TcpStream::from_std(stream);
        poll.registry().register(&mut stream, Token(key), Interest::READABLE | Interest::WRITABLE).unwrap();
        stream
    };
    streams.into_iter().enumerate().map(watch).collect()
}

pub fn wait(poll: &mut Poll, events: &mut Events) {
    poll.poll(events, Some(Duration::from_secs(10))).unwrap();
    assert!(!events.is_empty(), "the server was silent for 10 s");
}

pub fn read_some(stream: &mut impl Read, buffer: &mut [u8]) -> usize {
    match stream.read(buffer) {
        Ok(0) => panic!("the server closed a connection"),
        Ok(n) => n,
        Err(e) if e.kind() == ErrorKind::WouldBlock => 0,
        Err(e) => panic!("read: {e}"),
    }
}

/// Each connection sends `size` bytes, waits for all of them to return, and repeats.
fn echo(server: &Server, connections: usize, size: usize, time: Duration) {
    let pattern: Vec<u8> = (0..size + connections).map(|i| (i % 251) as u8).collect();
    let mut poll = Poll::new().unwrap();
    let mut streams = register(&poll, (0..connections).map(|_| server.connect()).collect());
    let mut progress = vec![(0, 0); connections];
    let mut events = Events::with_capacity(1024);
    let mut buffer = vec![0; 256 * 1024];
    server.measure(time, || {
        wait(&mut poll, &mut events);
        let mut done = 0;
        for key in events.iter().map(|event| event.token().0) {
            let stream = &mut streams[key];
            let (sent, received) = &mut progress[key];
            let message = &pattern[key..key + size];
            while *received < *sent {
                let n = read_some(stream, &mut buffer);
                assert!(message[*received..].starts_with(&buffer[..n]), "the echo differs from what was sent");
                *received += n;
                if n < buffer.len() {
                    break;
                }
            }
            if *received == size {
                *sent = 0;
                *received = 0;
                done += 1;
            }
            if *sent < size {
                *sent += stream.write(&message[*sent..]).unwrap_or(0);
            }
        }
        done
    });
}

fn round_trip(stream: &mut TcpStream, message: &[u8]) {
    let mut back = vec![0; message.len()];
    stream.write_all(message).unwrap();
    stream.read_exact(&mut back).unwrap();
    assert!(back == message, "the echo differs from what was sent");
}

fn idle(server: &Server, connections: usize) {
    round_trip(&mut server.connect(), &[7; 1024]);
    let before = server.resident_bytes();
    let mut streams: Vec<_> = (0..connections).map(|_| server.connect()).collect();
    for stream in streams.iter_mut() {
        round_trip(stream, &[7; 1024]);
    }
    std::thread::sleep(Duration::from_millis(300));
    let each = (server.resident_bytes() - before) / connections as f64;
    await_go();
    println!("{each:.0}");
}

/// Fills one room, with members spread evenly over the servers. In each round that the result is called for, every
/// speaker says `burst` lines, and every other member reads them. It returns how many were delivered.
pub fn chat_rounds(servers: &[Server], members: usize, speakers: usize, burst: usize) -> impl FnMut() -> usize + use<> {
    let join = |key: usize| {
        let mut stream = servers[key % servers.len()].connect();
        stream.write_all(format!("m{key}\n").as_bytes()).unwrap();
        stream
    };
    let mut poll = Poll::new().unwrap();
    let mut streams = register(&poll, (0..members).map(join).collect());
    let mut events = Events::with_capacity(1024);
    let mut buffer = vec![0; 256 * 1024];
    while poll.poll(&mut events, Some(Duration::from_millis(500))).is_ok() && !events.is_empty() {
        for event in &events {
            while read_some(&mut streams[event.token().0], &mut buffer) > 0 {} // greetings and join notices
        }
    }
    let lines = format!("{}\n", "x".repeat(48)).repeat(burst);
    let expected = speakers * burst * (members - 1);
    move || {
        for stream in streams[..speakers].iter_mut() {
            stream.write_all(lines.as_bytes()).unwrap();
        }
        let mut delivered = 0;
        while delivered < expected {
            wait(&mut poll, &mut events);
            for event in &events {
                let n = read_some(&mut streams[event.token().0], &mut buffer);
                delivered += buffer[..n].iter().filter(|&&byte| byte == b'\n').count();
            }
        }
        assert_eq!(delivered, expected, "more lines arrived than were said");
        delivered
    }
}

pub fn run(work: Work, server: Server, time: Duration) -> Result {
    match work {
        Work::Pingpong => echo(&server, 1, 64, time),
        Work::Small => echo(&server, 256, 64, time),
        Work::Crowd => echo(&server, 10_000, 64, time),
        Work::Bulk => echo(&server, 8, 1 << 20, time),
        Work::Churn => server.measure(time, || {
            let mut streams: Vec<_> = (0..64).map(|_| server.connect()).collect();
            for stream in streams.iter_mut() {
                round_trip(stream, &[7; 64]);
            }
            streams.len()
        }),
        Work::Idle => idle(&server, 10_000),
        Work::Chat => server.measure(time, chat_rounds(std::slice::from_ref(&server), 500, 20, 4)),
        _ => super::latency::load(&server, time)?,
    }
    Ok(())
}
