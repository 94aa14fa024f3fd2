//! Workers in several processes, on NATS. Start `workers work [URL]` a few times, and then `workers ask [URL]`.

use maypole::{Context, Error, EventLoop, Handler, Reply, Result};
use maypole_handlers::ShutdownOnCtrlC;
use maypole_handlers::nats::{Nats, Options, Remote};
use std::time::Duration;

const JOBS: u32 = 100;

/// A square, and the process that made it.
type Square = (u64, u32);

enum ToWorker {
    Job(u32, Reply<Square>),
    Trouble(Error),
}

struct Worker(Remote<u32, Square>);

impl Handler<ToWorker> for Worker {
    fn on_start(&mut self, cx: &mut Context<ToWorker>) -> Result {
        self.0.serve(cx, ToWorker::Job, ToWorker::Trouble);
        println!("working as process {}", std::process::id());
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<ToWorker>, message: ToWorker) -> Result {
        match message {
            ToWorker::Job(number, reply) => reply.send((u64::from(number).pow(2), std::process::id())),
            ToWorker::Trouble(error) => eprintln!("{error}"),
        }
        Ok(())
    }
}

struct Answer(u32, Result<Square, Error>);

struct Asker {
    workers: Remote<u32, Square>,
    waiting: u32,
}

impl Handler<Answer> for Asker {
    fn on_start(&mut self, cx: &mut Context<Answer>) -> Result {
        for number in 0..JOBS {
            self.workers.ask(cx, &number, Duration::from_secs(5), move |square| Answer(number, square));
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Answer>, Answer(number, answer): Answer) -> Result {
        let (square, process) = answer?;
        println!("{number} squared is {square}, says process {process}");
        self.waiting -= 1;
        if self.waiting == 0 {
            cx.stop();
        }
        Ok(())
    }
}

fn main() -> Result {
    let mut args = std::env::args().skip(1);
    let role = args.next().unwrap_or_default();
    let url = args.next().unwrap_or("nats://127.0.0.1".into());
    let connect = || Nats::connect(&url, &Options::new())?.remote("square");
    let mut event_loop = EventLoop::new()?;
    match &*role {
        "work" => {
            event_loop.spawn(ShutdownOnCtrlC);
            event_loop.spawn(Worker(connect()?));
        }
        "ask" => _ = event_loop.spawn(Asker { workers: connect()?, waiting: JOBS }),
        _ => return Err("usage: workers work|ask [URL]".into()),
    }
    Ok(event_loop.run()?)
}
