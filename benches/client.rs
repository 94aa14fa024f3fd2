//! The HTTP client beside reqwest on one-thread tokio: `cargo bench -p maypole-benches --bench client`.
//!
//! Each has 32 callers, which wait for one small `GET` at a time. The cost is the CPU time of the client's thread.

use cpu_time::ThreadTime;
use hyper::Response;
use hyper::service::service_fn;
use maypole::{Context, EventLoop, Handler, Result};
use maypole_handlers::hyper::Server;
use maypole_handlers::hyper::client::{Client, Pool};
use std::convert::Infallible;
use std::sync::mpsc;
use std::thread;

const CALLERS: usize = 32;
const REQUESTS: usize = 1000;
const ROUNDS: usize = 5;
const BODY: &str = "hello from the server\n";

fn serve(report: &mpsc::Sender<String>) -> Result {
    let mut event_loop = EventLoop::new()?;
    let server =
        event_loop.spawn(Server::new(service_fn(async |_| Ok::<_, Infallible>(Response::new(BODY.to_owned())))));
    let address = event_loop.with(&server, |_, cx| cx.listen("127.0.0.1:0").and_then(|id| cx.listener_addr(id)))??;
    report.send(format!("http://{address}/"))?;
    Ok(event_loop.run()?)
}

/// How many have not finished.
struct Callers(usize);

impl Handler<Result> for Callers {
    fn on_message(&mut self, cx: &mut Context<Result>, result: Result) -> Result {
        self.0 -= 1;
        if self.0 == 0 {
            cx.stop();
        }
        result
    }
}

fn maypole(url: &'static str, is_http2: bool) -> Result {
    let mut event_loop = EventLoop::new()?;
    let client = Client::new(event_loop.spawn(Pool::new().plain_http2(is_http2)).address());
    let callers = event_loop.spawn(Callers(CALLERS));
    for client in vec![client; CALLERS] {
        let caller = async move {
            for _ in 0..REQUESTS {
                assert_eq!(client.get(url).await?.body(), BODY);
            }
            Ok(())
        };
        event_loop.with(&callers, |_, cx| cx.spawn_future(caller))?;
    }
    Ok(event_loop.run()?)
}

fn reqwest(url: &'static str, is_http2: bool) -> Result {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let builder = reqwest::Client::builder().no_proxy().timeout(std::time::Duration::from_secs(30));
        let client = if is_http2 { builder.http2_prior_knowledge() } else { builder }.build()?;
        let mut callers = tokio::task::JoinSet::new();
        for client in vec![client; CALLERS] {
            callers.spawn(async move {
                for _ in 0..REQUESTS {
                    assert_eq!(client.get(url).send().await?.bytes().await?, BODY);
                }
                Ok(())
            });
        }
        callers.join_all().await.into_iter().collect()
    })
}

fn main() -> Result {
    let (report, started) = mpsc::channel();
    thread::spawn(move || serve(&report));
    let url = &*started.recv()?.leak();
    println!("| Protocol | maypole, µs | ÷ reqwest |\n|---|---|---|");
    for (name, is_http2) in [("HTTP/1.1", false), ("HTTP/2", true)] {
        let cost = |run: fn(&'static str, bool) -> Result| {
            let start = ThreadTime::now();
            run(url, is_http2).map(|()| start.elapsed().as_secs_f64() * 1e6 / (CALLERS * REQUESTS) as f64)
        };
        let mut rounds = (0..ROUNDS).map(|_| Ok((cost(maypole)?, cost(reqwest)?))).collect::<Result<Vec<_>>>()?;
        rounds.sort_by(|one, other| (one.0 / one.1).total_cmp(&(other.0 / other.1)));
        let (ours, theirs) = rounds[ROUNDS / 2];
        println!("| {name} | {ours:.1} | {:.2} |", ours / theirs);
    }
    Ok(())
}
