//! Restarts a worker that panics, and keeps its queued requests. After too many failures, its parent is notified.

use maypole::{Context, Error, EventLoop, Handler, HandlerId, Reply, Restart, Result};
use std::time::Duration;

struct Divide(u32, Reply<u32>);

struct Divider;

impl Handler<Divide> for Divider {
    fn on_start(&mut self, _: &mut Context<Divide>) -> Result {
        println!("worker started");
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Divide>, Divide(divisor, reply): Divide) -> Result {
        reply.send(100 / divisor);
        Ok(())
    }
}

struct Answer(u32, Result<u32, Error>);

struct Boss;

impl Handler<Answer> for Boss {
    fn on_start(&mut self, cx: &mut Context<Answer>) -> Result {
        let worker = cx.supervise(&Restart::new().limit(1), || Divider).address();
        for divisor in [5, 0, 4, 0] {
            cx.ask(
                &worker,
                |reply| Divide(divisor, reply),
                Duration::from_secs(60),
                move |result| Answer(divisor, result),
            );
        }
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Answer>, Answer(divisor, result): Answer) -> Result {
        match result {
            Ok(quotient) => println!("100 / {divisor} = {quotient}"),
            Err(error) => println!("100 / {divisor}: {error}"),
        }
        Ok(())
    }

    // Without this, the failure would go further up, and come back from `run`.
    fn on_child_stop(&mut self, cx: &mut Context<Answer>, _: HandlerId, result: Result<(), Error>) -> Result {
        result.unwrap_or_else(|failure| println!("{failure}"));
        cx.stop();
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Boss);
    Ok(event_loop.run()?)
}
