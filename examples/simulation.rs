//! Finds a bug in a small client by trying seeds in a simulated network, and replays it from the seed.
//!
//! The bug: the client assumes that each `on_read` delivers one whole reply. On loopback that is nearly always true.

use maypole::framing::Lines;
use maypole::sim::{self, Faults, Sim};
use maypole::{Closed, Context, Handler, Result, StreamId};
use std::time::Duration;

const QUESTION: u64 = 1_000_000;

/// Answers each line with its square.
struct Server;

impl Handler for Server {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.listen("0.0.0.0:7000")?;
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: maypole::ListenerId) -> Result {
        cx.set_framing(stream, Lines::new(32));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let number: u32 = str::from_utf8(line)?.parse()?;
        cx.write(stream, format!("{}\n", u64::from(number).pow(2)));
        Ok(())
    }
}

struct Client {
    is_fixed: bool,
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let stream = cx.connect("server:7000");
        if self.is_fixed {
            cx.set_framing(stream, Lines::new(32));
        }
        cx.write(stream, format!("{QUESTION}\n"));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, reply: &[u8]) -> Result {
        let square: u64 = str::from_utf8(reply)?.trim_end().parse()?;
        if square != QUESTION * QUESTION {
            return Err(format!("{square} is not the square of {QUESTION}").into());
        }
        cx.close(stream);
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        cx.stop();
        closed.error().map_or(Ok(()), |error| Err(error.to_string().into()))
    }
}

fn ask_once(sim: &mut Sim, is_fixed: bool) -> Result {
    sim.set_faults(Faults::none().split_reads(0.05));
    sim.host("server", |event_loop| _ = event_loop.spawn(Server));
    sim.host("client", move |event_loop| _ = event_loop.spawn(Client { is_fixed }));
    sim.run_for(Duration::from_secs(10))?;
    if sim.is_running("client") { Err("the client had no answer".into()) } else { Ok(()) }
}

fn main() -> Result {
    let failure = sim::explore(0..1000, |sim| ask_once(sim, false)).err().ok_or("no seed found the bug")?;
    println!("{failure}\n");

    let mut replay = Sim::new(failure.seed());
    let error = ask_once(&mut replay, false).err().ok_or("the replay did not fail")?;
    if replay.timeline().fingerprint() != failure.timeline().fingerprint() {
        return Err("the replay took another course".into());
    }
    println!("Seed {} again, with the same timeline: {error}", failure.seed());

    sim::explore(0..1000, |sim| ask_once(sim, true))?;
    println!("With a framing, the client passes every seed.");
    Ok(())
}

#[test]
fn finds_the_bug_replays_it_and_passes_once_it_is_fixed() -> Result {
    main()
}
