//! An echo server with a loop on each core. One listener distributes the connections among the loops.
//!
//! `group [ADDR]`

use maypole::{Group, Handle, ListenOptions, Result};
use maypole_handlers::{Echo, ShutdownOnCtrlC};

fn main() -> Result {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut group = Group::new(std::thread::available_parallelism()?.get())?;

    // Each handler is made on its own loop's thread, so it need not be `Send`.
    let echoes = group.each(|_, event_loop| event_loop.spawn(Echo));
    // A shutdown of one loop is a shutdown of all.
    group.first().spawn(ShutdownOnCtrlC);

    let options = ListenOptions::new().deal_to(echoes.iter().map(Handle::address));
    let bound = group.first().with(&echoes[0], |_, cx| {
        let listener = cx.listen_with(address, &options)?;
        cx.listener_addr(listener)
    })??;
    println!("listening on {bound}");
    Ok(group.run()?)
}
