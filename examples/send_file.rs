//! Sends a file of any size to each client, in a little memory.
//!
//! `send_file FILE [ADDR]`, and then `nc 127.0.0.1 7000 > copy`.

use maypole::{Closed, Context, Error, EventLoop, Handler, ListenerId, Result, StreamId};
use std::fs::File;
use std::io;
use std::path::PathBuf;

struct Sender {
    path: PathBuf,
    address: String,
}

struct Opened(StreamId, Result<io::Result<File>, Error>);

impl Handler<Opened> for Sender {
    fn on_start(&mut self, cx: &mut Context<Opened>) -> Result {
        let listener = cx.listen(&self.address)?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context<Opened>, stream: StreamId, _: ListenerId) -> Result {
        // Even opening a file can block.
        let path = self.path.clone();
        cx.spawn_job(|| File::open(path), move |file| Opened(stream, file))?;
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Opened>, Opened(stream, file): Opened) -> Result {
        match file? {
            Ok(file) => {
                cx.send_file(stream, file);
                cx.close(stream);
            }
            Err(error) => {
                eprintln!("cannot open {:?}: {error}", self.path);
                cx.abort(stream);
            }
        }
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context<Opened>, stream: StreamId, closed: Closed) -> Result {
        println!("{stream}: {closed}");
        Ok(())
    }
}

fn main() -> Result {
    let mut args = std::env::args();
    let path = PathBuf::from(args.nth(1).ok_or("usage: send_file FILE [ADDR]")?);
    path.metadata().map_err(|error| format!("cannot send {}: {error}", path.display()))?;
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Sender { path, address: args.next().unwrap_or("127.0.0.1:7000".into()) });
    Ok(event_loop.run()?)
}
