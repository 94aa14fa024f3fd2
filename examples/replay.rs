//! A crash that depends on timing: recorded once, replayed at will, and then the test of its fix.
//!
//! cargo run --example replay -- record crash.rec     runs the server under its own clients until it crashes
//! cargo run --example replay -- replay crash.rec     the same crash, with a timeline; try it under a debugger
//! cargo run --example replay -- fixed crash.rec      the fixed server, with the same input

use maypole::{Builder, Closed, Context, EventLoop, Handler, ReplayOptions, Result, StreamId, framing};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;
use std::{env, thread};

const WORK: Duration = Duration::from_millis(2);

/// Answers each order a moment later, and forgets that its client may have left by then.
struct Shop {
    orders: BTreeMap<StreamId, String>,
    is_fixed: bool,
}

impl Handler<StreamId> for Shop {
    fn on_accept(&mut self, cx: &mut Context<StreamId>, client: StreamId, _: maypole::ListenerId) -> Result {
        cx.set_framing(client, framing::Lines::new(100));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<StreamId>, client: StreamId, order: &[u8]) -> Result {
        self.orders.insert(client, String::from_utf8_lossy(order).into());
        cx.send_after(WORK, client);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<StreamId>, client: StreamId) -> Result {
        if self.is_fixed && !self.orders.contains_key(&client) {
            return Ok(());
        }
        cx.write(client, format!("here is your {}\n", self.orders[&client]));
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context<StreamId>, client: StreamId, _: Closed) -> Result {
        self.orders.remove(&client);
        Ok(())
    }
}

/// Most of them wait for long enough.
fn visit(shop: SocketAddr) -> io::Result<()> {
    loop {
        let mut client = TcpStream::connect(shop)?;
        client.write_all(b"tea\n")?;
        thread::sleep(WORK * fastrand::u32(0..50) / 10);
    }
}

fn run(builder: Builder, is_fixed: bool) -> Result {
    let mut event_loop = builder.build()?;
    let shop = event_loop.spawn(Shop { orders: BTreeMap::new(), is_fixed });
    event_loop.with(&shop, |_, cx| -> Result {
        let listener = cx.listen("127.0.0.1:0")?;
        let address = cx.listener_addr(listener)?;
        if !cx.is_replay() {
            thread::spawn(move || visit(address));
        }
        Ok(())
    })??;
    Ok(event_loop.run()?)
}

fn main() -> Result {
    let builder = EventLoop::builder();
    let options = ReplayOptions::new().timeline(io::stdout());
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode, file] if mode == "record" => run(builder.record(file), false),
        [mode, file] if mode == "replay" => run(builder.replay_with(file, &options), false),
        [mode, file] if mode == "fixed" => run(builder.replay_with(file, &options.check_output(false)), true),
        _ => Err("usage: replay record|replay|fixed FILE".into()),
    }
}
