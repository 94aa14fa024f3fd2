//! An echo server with a loop on each core. One listener distributes the connections among the loops.
//!
//! `group [ADDR]`

use maypole::{Group, Result};
use maypole_handlers::{Echo, ShutdownOnCtrlC};

fn main() -> Result {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut group = Group::new(std::thread::available_parallelism()?.get())?;

    // Each handler is made on its own loop's thread, so it need not be `Send`.
    let echoes = group.each(|_, event_loop| event_loop.spawn(Echo));
    // A shutdown of one loop is a shutdown of all.
    group.first().spawn(ShutdownOnCtrlC);

    let listener = group.listen(address, &echoes)?;
    println!("listening on {}", group.listener_addr(listener)?);
    Ok(group.run()?)
}
