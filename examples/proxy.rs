//! Forwards each client to another server, with backpressure and half-closes.
//!
//! `proxy LISTEN UPSTREAM`, as in `proxy 127.0.0.1:8000 localhost:7000`.

use maypole::{EventLoop, Result};
use maypole_handlers::{Proxy, ShutdownOnCtrlC};

fn main() -> Result {
    let Ok([address, upstream]) = <[String; 2]>::try_from(std::env::args().skip(1).collect::<Vec<_>>()) else {
        return Err("usage: proxy LISTEN UPSTREAM".into());
    };
    // The proxy logs why it could not reach the upstream server.
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    let proxy = event_loop.spawn(Proxy::new(upstream));
    let bound = event_loop.with(&proxy, |_, cx| cx.listen(address).and_then(|id| cx.listener_addr(id)));
    println!("listening on {}", bound??);
    Ok(event_loop.run()?)
}
