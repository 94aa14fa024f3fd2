//! Worker threads send messages to a handler. The program handles Ctrl-C itself, with a shutdown handle.

use maypole::{Context, EventLoop, Handler, Result};
use std::thread;
use std::time::Duration;

struct Report {
    worker: u64,
    round: u64,
}

struct Tally(u64);

impl Handler<Report> for Tally {
    fn on_message(&mut self, _: &mut Context<Report>, Report { worker, round }: Report) -> Result {
        self.0 += 1;
        println!("worker {worker} finished round {round}");
        Ok(())
    }

    fn on_stop(&mut self, _: &mut Context<Report>) -> Result {
        println!("{} reports in all", self.0);
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    let tally = event_loop.spawn(Tally(0));

    let shutdown = event_loop.shutdown_handle();
    ctrlc::set_handler(move || shutdown.shutdown())?;
    println!("press Ctrl-C to stop");

    for worker in 1..=3 {
        let address = tally.address();
        thread::spawn(move || {
            for round in 1.. {
                thread::sleep(Duration::from_millis(200 * worker));
                // This waits while the handler is behind, and fails once it has stopped.
                if address.send_blocking(Report { worker, round }).is_err() {
                    break;
                }
            }
        });
    }
    Ok(event_loop.run()?)
}
