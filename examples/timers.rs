//! A repeating timer, a watchdog timer that each tick resets, and a timer that delivers a message.

use maypole::{Context, EventLoop, Handler, Result, TimerId};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_millis(250);

struct Silence;

#[derive(Default)]
struct Countdown {
    left: u32,
    watchdog: Option<TimerId>,
}

impl Handler<Silence> for Countdown {
    fn on_start(&mut self, cx: &mut Context<Silence>) -> Result {
        cx.set_interval(TICK);
        self.watchdog = Some(cx.send_after(PATIENCE, Silence));
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<Silence>, ticker: TimerId) -> Result {
        println!("{}", self.left);
        self.left -= 1;
        if self.left == 0 {
            cx.cancel_timer(ticker);
        }
        if let Some(watchdog) = self.watchdog {
            cx.reset_timer(watchdog, PATIENCE);
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Silence>, _: Silence) -> Result {
        println!("no tick for {PATIENCE:?}: done");
        cx.stop();
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Countdown { left: 5, ..Countdown::default() });
    Ok(event_loop.run()?)
}
