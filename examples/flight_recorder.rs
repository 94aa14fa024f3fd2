//! A server on two loops runs far past its recording's limit, and crashes on a rare interleaving.
//!
//! cargo run --example flight_recorder -- record flight    runs the server under its own clients until it crashes
//! cargo run --example flight_recorder -- replay flight    the last moments again, up to the same crash

use maypole::{Address, Builder, Context, Error, EventLoop, Handler, RecordOptions, ReplayOptions};
use maypole::{Reply, Result, StreamId};
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;
use std::{env, thread};

const SEATS: u32 = 5000;

#[derive(Serialize, Deserialize)]
enum ToStock {
    HasSeat(Reply<bool>),
    Take,
    NextShow,
}

#[derive(Serialize, Deserialize)]
struct Stock {
    seats: u32,
}

impl Handler<ToStock> for Stock {
    fn on_message(&mut self, _: &mut Context<ToStock>, message: ToStock) -> Result {
        match message {
            ToStock::HasSeat(reply) => reply.send(self.seats > 0),
            ToStock::Take => self.seats = self.seats.checked_sub(1).expect("a seat was sold twice"),
            ToStock::NextShow => self.seats = SEATS,
        }
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context<ToStock>) -> Result<Option<Vec<u8>>> {
        Ok(Some(postcard::to_stdvec(self)?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context<ToStock>, saved: &[u8]) -> Result {
        *self = postcard::from_bytes(saved)?;
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Answer(StreamId, Result<bool, Error>);

/// Asks for a seat and then takes it. In between, the other loop's seller may take the last one.
struct Seller(Address<ToStock>);

impl Handler<Answer> for Seller {
    fn on_read(&mut self, cx: &mut Context<Answer>, client: StreamId, _: &[u8]) -> Result {
        cx.ask(&self.0, ToStock::HasSeat, Duration::from_secs(60), move |answer| Answer(client, answer));
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Answer>, Answer(client, answer): Answer) -> Result {
        let Ok(has_seat) = answer else { return Ok(()) };
        // The stock is gone only after its crash.
        let _ = self.0.send(if has_seat { ToStock::Take } else { ToStock::NextShow });
        cx.write(client, if has_seat { "y" } else { "n" });
        Ok(())
    }

    // It has no state.
    fn save_checkpoint(&self, _: &Context<Answer>) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

fn buy(server: SocketAddr) -> io::Result<()> {
    let mut client = TcpStream::connect(server)?;
    loop {
        client.write_all(b"?")?;
        client.read_exact(&mut [0])?;
    }
}

fn run(builder: Builder) -> Result {
    let mut group = builder.record_serde::<ToStock>().record_serde::<Answer>().build_group(2)?;
    let stock = group.first().spawn(Stock { seats: SEATS }).address();
    let sellers = group.each(move |_, event_loop| event_loop.spawn(Seller(stock.clone())));
    let listener = group.listen("127.0.0.1:0", &sellers)?;
    let address = group.listener_addr(listener)?;
    if !group.first().with(&sellers[0], |_, cx| cx.is_replay())? {
        for _ in 0..2 {
            thread::spawn(move || buy(address));
        }
    }
    Ok(group.run()?)
}

fn main() -> Result {
    let builder = EventLoop::builder();
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode, folder] if mode == "record" => {
            run(builder.flight_recorder_with(folder, &RecordOptions::new().size_limit(64 * 1024)))
        }
        [mode, folder] if mode == "replay" => {
            run(builder.replay_with(folder, &ReplayOptions::new().timeline(io::stdout())))
        }
        _ => Err("usage: flight_recorder record|replay FOLDER".into()),
    }
}
