//! Seeds a second on one thread, beside turmoil: `cargo bench -p maypole-benches --features sim --bench seeds`.
//!
//! In each seed three clients ask an echo server over TCP, for 10 s of simulated time, with 1 to 20 ms of latency. Each
//! waits for its answer, and then for the pause.

use maypole::sim::{Faults, Sim};
use maypole::{Context, Handler, Result, StreamId};
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turmoil::net::{TcpListener, TcpStream};

const CLIENTS: [&str; 3] = ["a", "b", "c"];
const LENGTH: Duration = Duration::from_secs(10);
const LATENCY: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(20)];
const QUESTION: [u8; 16] = [1; 16];
const SEEDS: u64 = 50;

type Answers = Rc<Cell<u64>>;

struct Client {
    pause: Duration,
    answers: Answers,
}

impl Handler<StreamId> for Client {
    fn on_start(&mut self, cx: &mut Context<StreamId>) -> Result {
        let stream = cx.connect("server:7");
        self.on_message(cx, stream)
    }

    fn on_message(&mut self, cx: &mut Context<StreamId>, stream: StreamId) -> Result {
        cx.write(stream, QUESTION);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<StreamId>, stream: StreamId, answer: &[u8]) -> Result {
        assert_eq!(answer, QUESTION);
        self.answers.update(|count| count + 1);
        cx.send_after(self.pause, stream);
        Ok(())
    }
}

fn maypole(seed: u64, pause: Duration, answers: &Answers) {
    let mut sim = Sim::new(seed);
    sim.set_faults(Faults::none().latency(LATENCY[0]..=LATENCY[1]));
    sim.host("server", |event_loop| {
        let echo = event_loop.spawn(maypole_handlers::Echo);
        event_loop.with(&echo, |_, cx| cx.listen("0.0.0.0:7")).flatten().unwrap();
    });
    for name in CLIENTS {
        let answers = answers.clone();
        sim.host(name, move |event_loop| _ = event_loop.spawn(Client { pause, answers: answers.clone() }));
    }
    sim.run_for(LENGTH).unwrap();
}

async fn echo(mut stream: TcpStream) -> std::io::Result<()> {
    let mut buffer = QUESTION;
    loop {
        stream.read_exact(&mut buffer).await?;
        stream.write_all(&buffer).await?;
    }
}

fn turmoil(seed: u64, pause: Duration, answers: &Answers) {
    let mut builder = turmoil::Builder::new();
    builder
        .rng_seed(seed)
        .min_message_latency(LATENCY[0])
        .max_message_latency(LATENCY[1])
        .simulation_duration(2 * LENGTH);
    let mut sim = builder.build();
    sim.host("server", async || {
        let listener = TcpListener::bind("0.0.0.0:7").await?;
        loop {
            tokio::spawn(echo(listener.accept().await?.0));
        }
    });
    for name in CLIENTS {
        let answers = answers.clone();
        sim.client(name, async move {
            let mut stream = TcpStream::connect("server:7").await?;
            let mut answer = [0; QUESTION.len()];
            while turmoil::elapsed() < LENGTH {
                stream.write_all(&QUESTION).await?;
                stream.read_exact(&mut answer).await?;
                assert_eq!(answer, QUESTION);
                answers.update(|count| count + 1);
                tokio::time::sleep(pause).await;
            }
            Ok(())
        });
    }
    sim.run().unwrap();
}

fn main() {
    println!("| Pause | maypole, seeds/s (answers a seed) | turmoil | Times as fast |\n|---|---|---|---|");
    for pause in [1, 100].map(Duration::from_millis) {
        let [(ours, our_answers), (theirs, their_answers)] = [maypole, turmoil].map(|run| {
            let answers = Answers::default();
            let start = Instant::now();
            for seed in 0..SEEDS {
                run(seed, pause, &answers);
            }
            (SEEDS as f64 / start.elapsed().as_secs_f64(), answers.get() / SEEDS)
        });
        println!("| {pause:?} | {ours:.0} ({our_answers}) | {theirs:.0} ({their_answers}) | {:.1} |", ours / theirs);
    }
}
