//! The HTTP client, against scripted servers and hyper's.

use crate::prelude::*;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use maypole_handlers::hyper::client::{Body, Client, Pool};
use maypole_handlers::hyper::{Server, alpn_protocols};
use maypole_handlers::sim::HttpPeer;
use maypole_handlers::tls::Tls;
use std::sync::Arc;

type Outcome = Rc<RefCell<Option<Result<String, ErrorKind>>>>;

fn drain(cx: &mut Cx, event: &Event) -> Result {
    if matches!(event, Event::Shutdown) {
        cx.stop_when_drained();
    }
    Ok(())
}

pub struct Setting {
    pub sim: Sim,
    pub server: PeerListener,
    pub client: Client,
}

impl Setting {
    pub fn new(pool: Pool) -> Self {
        Self::with(EventLoop::builder(), pool)
    }

    pub fn with(builder: Builder, pool: Pool) -> Self {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none());
        sim.host_with("client", builder, |event_loop| _ = event_loop.spawn(Probe::new(drain)));
        let client = Client::new(sim.with("client", |event_loop| event_loop.spawn(pool).address()).unwrap());
        Self { server: sim.listen(80), sim, client }
    }

    /// With the options for a listener of the host `server`, which the pool trusts.
    pub fn secure(pool: Pool) -> (Self, ListenOptions) {
        let files = Certificates::with(|params| {
            params.subject_alt_names = rcgen::CertificateParams::new(["server".into()]).unwrap().subject_alt_names
        });
        let mut config = Arc::unwrap_or_clone(files.server());
        config.alpn_protocols = alpn_protocols();
        let config = Arc::new(config);
        (Self::new(pool.tls(files.client())), ListenOptions::new().layer(move || Tls::server(config.clone())))
    }

    pub fn run(&mut self) {
        self.sim.run_for(100 * MS).unwrap();
    }

    pub fn start(&mut self, work: impl Future<Output = Result<String, Error>> + 'static) -> Outcome {
        let outcome = Outcome::default();
        let shared = outcome.clone();
        let work = async move {
            shared.replace(Some(work.await.map_err(|error| error.kind())));
            order(|_| {})
        };
        self.sim.with("client", |event_loop| {
            let probe = event_loop.spawn(Probe::new(drain));
            event_loop.with(&probe, |_, cx| cx.spawn_future(work)).unwrap()
        });
        self.run();
        outcome
    }

    pub fn fetch(&mut self, method: &str, url: &str, body: impl Into<Body>) -> Outcome {
        let request = Request::builder().method(method).uri(url).body(body.into()).unwrap();
        let client = self.client.clone();
        self.start(async move { Ok(String::from_utf8_lossy(client.fetch(request).await?.body()).into()) })
    }

    fn accept(&self) -> HttpPeer {
        HttpPeer::new(self.server.accept().unwrap())
    }

    /// Returns a connection that has served one request.
    fn warm_up(&mut self) -> HttpPeer {
        let outcome = self.fetch("GET", "http://tester/first?a=b", "");
        let peer = self.accept();
        let request = peer.take().unwrap();
        assert_eq!((&*request.target, request.header("host")), ("/first?a=b", Some("tester")));
        peer.respond(404, &[], "first");
        self.run();
        assert_eq!(outcome.take(), Some(Ok("first".into())));
        peer
    }
}

fn streamed(parts: &'static [&'static str]) -> Body {
    let frames = parts.iter().map(|&part| Ok::<_, Error>(Frame::data(Bytes::from(part))));
    Body::stream(StreamBody::new(futures_util::stream::iter(frames)))
}

#[test]
fn only_an_idempotent_request_with_a_whole_body_on_a_used_connection_is_sent_again() {
    for (method, body, is_repeated) in [
        ("GET", "".into(), true),
        ("PUT", "x".into(), true),
        ("POST", "x".into(), false),
        ("PUT", streamed(&["x"]), false),
    ] {
        let mut setting = Setting::new(Pool::new());
        let peer = setting.warm_up();
        let outcome = setting.fetch(method, "http://tester", body);
        let first = peer.take().unwrap();
        assert_eq!(first.target, "/");
        drop(peer);
        setting.run();
        let again = setting.server.accept().map(HttpPeer::new);
        assert_eq!(again.as_ref().map(|peer| peer.take().unwrap()), is_repeated.then_some(first), "{method}");
        // This one is new, so its end is an answer.
        drop(again);
        setting.run();
        assert_eq!(outcome.take(), Some(Err(ErrorKind::Truncated)));
        assert!(setting.server.accept().is_none());
    }
}

#[test]
fn a_shutdown_waits_for_a_fetch_that_no_client_has_asked_for() {
    let mut setting = Setting::new(Pool::new());
    let outcome = setting.fetch("POST", "http://tester/", "entry");
    setting.sim.with("client", |event_loop| event_loop.shutdown_handle().shutdown()).unwrap();
    setting.run();
    setting.accept().respond(200, &[], "saved");
    setting.run();
    assert_eq!((outcome.take(), setting.sim.is_running("client")), (Some(Ok("saved".into())), false));
}

#[test]
fn requests_share_the_connections_that_there_are_descriptors_for() {
    let mut setting = Setting::new(Pool::new());
    setting.sim.limit_descriptors("client", 1);
    let paths = ["/a", "/b", "/c"];
    let outcomes = paths.map(|path| setting.fetch("POST", &format!("http://tester{path}"), ""));
    let peer = setting.accept();
    for _ in paths {
        peer.respond(200, &[], peer.take().unwrap().target);
        setting.run();
    }
    assert_eq!(outcomes.map(|outcome| outcome.take()), paths.map(|path| Some(Ok(path.into()))));

    // An idle connection makes room for one to another server.
    let other = setting.sim.listen(81);
    let _answered_never = setting.fetch("GET", "http://tester:81", "");
    setting.sim.run_for(3 * SECOND).unwrap();
    let _peer = other.accept().unwrap();

    let refused = setting.fetch("GET", "http://tester", "");
    setting.sim.run_for(5 * SECOND).unwrap();
    assert_eq!(refused.take(), Some(Err(ErrorKind::Io(io::ErrorKind::Other))));
}

#[test]
fn requests_wait_for_a_connection_within_their_limit_and_their_time() {
    let mut setting = Setting::new(Pool::new().connection_limit(1).request_limit(3).timeout(5 * SECOND));
    let outcomes = ["a", "b", "c", "d"].map(|path| setting.fetch("GET", &format!("http://tester/{path}"), ""));
    let peer = setting.accept();
    assert_eq!(peer.take().unwrap().target, "/a");
    peer.respond(200, &[], "A");
    setting.run();
    assert_eq!(peer.take().unwrap().target, "/b");
    assert!(setting.server.accept().is_none());
    peer.peer().write("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nB");
    setting.sim.run_for(5 * SECOND).unwrap();
    let late = Err(ErrorKind::ReplyTimeout);
    assert_eq!(
        outcomes.map(|outcome| outcome.take().unwrap()),
        [Ok("A".into()), late.clone(), late, Err(ErrorKind::Overflow)]
    );
    assert!(peer.peer().has_eof());
}

#[test]
fn a_bad_url_server_or_response_is_an_error_and_an_idle_connection_closes() {
    let mut setting = Setting::new(Pool::new().body_limit(4));
    let invalid = ErrorKind::Io(io::ErrorKind::InvalidInput);
    let refused = ErrorKind::Io(io::ErrorKind::ConnectionRefused);
    let urls = [
        ("/path", invalid),
        ("ftp://tester/", invalid),
        ("http://a:b@tester/", invalid),
        ("http://tester:99999/", invalid),
        ("http://tester:81/", refused),
    ];
    for (url, kind) in urls {
        assert_eq!(setting.fetch("GET", url, "").take(), Some(Err(kind)), "{url}");
    }
    let responses = [
        ("Content-Length: 5\r\n\r\n", Err(ErrorKind::Overflow)),
        ("Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n2\r\nde\r\n", Err(ErrorKind::Overflow)),
        ("Content-Length: 4\r\n\r\nabc", Err(ErrorKind::Truncated)),
        ("Content-Length: x\r\n\r\n", Err(ErrorKind::Protocol)),
        ("\r\nabcd", Ok("abcd".into())),
    ];
    for (response, expected) in responses {
        let outcome = setting.fetch("GET", "http://tester/", "");
        setting.accept().peer().write(format!("HTTP/1.1 200 OK\r\n{response}"));
        setting.run();
        assert_eq!(outcome.take(), Some(expected), "{response}");
    }

    let mut setting = Setting::new(Pool::new());
    let peer = setting.warm_up();
    setting.sim.run_for(29 * SECOND).unwrap();
    assert!(!peer.peer().has_eof());
    setting.sim.run_until(9 * SECOND, |_| peer.peer().has_eof()).unwrap();
}

#[test]
fn a_streamed_response_comes_as_fast_as_it_is_taken_and_its_drop_closes_it() {
    let mut setting = Setting::new(Pool::new().body_limit(1));
    let client = setting.client.clone();
    let kept = Rc::new(Cell::new(None));
    let shared = kept.clone();
    let outcome = setting.start(async move {
        let mut body = client.stream(Request::get("http://tester/").body("").unwrap()).await?.into_body();
        let first = body.chunk().await.unwrap().unwrap();
        shared.set(Some(body));
        Ok(String::from_utf8_lossy(&first[..3]).into())
    });
    let peer = setting.accept();
    peer.respond(200, &[], vec![b'x'; 16 * MIB]);
    setting.sim.run_for(10 * SECOND).unwrap();
    assert_eq!(outcome.take(), Some(Ok("xxx".into())));
    assert!(peer.peer().in_transit() > 12 * MIB);
    drop(kept.take());
    setting.sim.run_for(60 * SECOND).unwrap();
    assert_eq!(setting.sim.descriptors("client"), 0);
}

#[test]
fn http2_shares_a_connection_among_100_requests_with_tls_or_without() {
    for url in ["https://server/", "http://server/"] {
        let (mut setting, secure) = Setting::secure(Pool::new().plain_http2(true));
        setting.sim.host("server", move |event_loop| {
            let server = event_loop.spawn(Server::new(service_fn(async |request: Request<Incoming>| {
                let version = request.version();
                let body = request.into_body().collect().await?.to_bytes();
                Ok::<_, hyper::Error>(Response::new(format!("{version:?} {body:?}")))
            })));
            event_loop
                .with(&server, |_, cx| cx.listen("0.0.0.0:80").and(cx.listen_with("0.0.0.0:443", &secure)))
                .unwrap()
                .unwrap();
        });
        let client = setting.client.clone();
        let outcome = setting.start(async move {
            let requests = (0..200).map(|_| client.fetch(Request::post(url).body(streamed(&["a", "b"])).unwrap()));
            let responses = futures_util::future::try_join_all(requests).await?;
            assert!(responses.iter().all(|response| response.body() == responses[0].body()));
            Ok(String::from_utf8_lossy(responses[0].body()).into())
        });
        setting.run();
        assert_eq!(outcome.take(), Some(Ok("HTTP/2.0 b\"ab\"".into())), "{url}");
        assert_eq!(setting.sim.with("server", |event_loop| event_loop.stats().accepts), Some(2));
    }
}

#[test]
fn a_server_gets_the_same_host_target_and_body_in_both_versions() {
    for is_http2 in [false, true] {
        let mut setting = Setting::new(Pool::new().plain_http2(is_http2));
        setting.sim.host("server", |event_loop| {
            let server = event_loop.spawn(Server::new(service_fn(async |request: Request<Incoming>| {
                let host = request.uri().host().or_else(|| request.headers()["host"].to_str().ok());
                let head = format!("{} {}", host.unwrap(), request.uri().path_and_query().unwrap().as_str());
                Ok::<_, hyper::Error>(Response::new(format!("{head} {:?}", request.collect().await?.to_bytes())))
            })));
            event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
        });
        let client = setting.client.clone();
        let outcome = setting.start(async move {
            let own_host = Request::get("http://server?a=é").header("host", "site").body(streamed(&["x"])).unwrap();
            let responses = [client.fetch(own_host).await?, client.get(" HTTP://Server/Köln?q=a b#top").await?];
            Ok(responses.map(|response| String::from_utf8_lossy(response.body()).into_owned()).join("\n"))
        });
        assert_eq!(outcome.take().unwrap().unwrap(), "site /?a=%C3%A9 b\"x\"\nserver /K%C3%B6ln?q=a%20b b\"\"");
    }
}

#[test]
fn requests_that_time_out_leave_no_more_connections_than_the_limit() {
    let mut setting = Setting::new(Pool::new().connection_limit(2).timeout(SECOND));
    let outcome = setting.fetch("POST", "http://tester/", "");
    let peer = setting.accept();
    peer.respond(200, &[], "");
    peer.peer().pause();
    setting.run();
    assert_eq!(outcome.take(), Some(Ok(String::new())));
    let outcome = setting.fetch("POST", "http://tester/", vec![0; 16 * MIB]);
    setting.sim.run_for(5 * SECOND).unwrap();
    assert_eq!((outcome.take(), setting.sim.descriptors("client")), (Some(Err(ErrorKind::ReplyTimeout)), 0));

    setting.sim.partition("client", "tester");
    for _ in 0..40 {
        setting.fetch("GET", "http://tester/", "");
        assert!(setting.sim.descriptors("client") <= 2);
    }
}

#[test]
fn a_response_stream_is_read_in_http1_when_http2_is_refused() {
    let mut setting = Setting::new(Pool::new().plain_http2(true));
    crate::response_streams::add_server(&mut setting.sim);
    assert_eq!(setting.fetch("GET", "http://server/", "").take(), Some(Ok("a\r\n\rb\u{fffd}".into())));
    assert_eq!(setting.fetch("POST", "http://server/", "").take(), Some(Err(ErrorKind::Protocol)));
}

#[test]
fn bodies_that_pass_the_memory_budget_together_fail_and_small_ones_do_not() {
    let budget = MemoryBudget::new(4 * MIB);
    let mut setting = Setting::with(EventLoop::builder().memory_budget(budget.clone()), Pool::new());
    let outcomes = [(); 8].map(|()| setting.fetch("GET", "http://tester/", ""));
    let peers = [(); 8].map(|()| setting.accept());
    for peer in &peers[1..] {
        peer.peer().write(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", 2 * MIB, "x".repeat(MIB)));
    }
    setting.sim.run_for(5 * SECOND).unwrap();
    assert!(budget.used() <= 4 * MIB, "{}", budget.used());
    peers[0].respond(200, &[], "small");
    setting.run();
    let outcomes = outcomes.map(|outcome| outcome.take());
    assert!(outcomes[0] == Some(Ok("small".into())) && outcomes.contains(&Some(Err(ErrorKind::MemoryLimit))));
}

#[test]
fn a_body_that_many_requests_share_counts_twice() {
    let budget = MemoryBudget::new(64 * MIB);
    let mut setting =
        Setting::with(EventLoop::builder().memory_budget(budget.clone()), Pool::new().connection_limit(1));
    let peer = setting.warm_up();
    peer.peer().pause();
    let body = Bytes::from(vec![0; 8 * MIB]);
    let _outcomes = [(); 20].map(|()| setting.fetch("POST", "http://tester/", body.clone()));
    assert!((16 * MIB..17 * MIB).contains(&budget.used()), "{}", budget.used());
}

#[test]
fn a_connection_whose_upload_was_answered_early_gets_no_request_until_that_has_gone() {
    let mut setting = Setting::new(Pool::new());
    let first = setting.warm_up();
    first.peer().pause();
    let upload = setting.fetch("POST", "http://tester/", vec![0; 8 * MIB]);
    first.respond(401, &[], "no");
    setting.run();
    assert_eq!(upload.take(), Some(Ok("no".into())));

    let _next = setting.fetch("GET", "http://tester/next", "");
    assert_eq!(setting.accept().take().unwrap().target, "/next");
}

fn serve_large_and_small(sim: &mut Sim) {
    sim.host("server", |event_loop| {
        let large = Bytes::from(vec![b'x'; MIB]);
        let server = event_loop.spawn(Server::new(service_fn(move |request: Request<Incoming>| {
            let body = if request.uri().path() == "/large" { large.clone() } else { "small".into() };
            std::future::ready(Ok::<_, Error>(Response::new(http_body_util::Full::new(body))))
        })));
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
}

#[test]
fn streamed_responses_that_nobody_reads_hold_up_no_other_request() {
    for is_http2 in [false, true] {
        let mut setting = Setting::new(Pool::new().plain_http2(is_http2).connection_limit(2));
        serve_large_and_small(&mut setting.sim);
        let client = setting.client.clone();
        let unread = Rc::new(RefCell::new(Vec::new()));
        let shared = unread.clone();
        setting.start(async move {
            for _ in 0..if is_http2 { 40 } else { 3 } {
                let response = client.stream(Request::get("http://server/large").body("").unwrap()).await?;
                shared.borrow_mut().push(response);
            }
            Ok(String::new())
        });
        setting.sim.run_for(5 * SECOND).unwrap();
        assert_eq!(unread.borrow().len(), if is_http2 { 40 } else { 3 });
        assert_eq!(setting.fetch("GET", "http://server/", "").take(), Some(Ok("small".into())));
    }
}

#[test]
fn streamed_responses_that_nobody_reads_keep_to_the_memory_budget() {
    let budget = MemoryBudget::new(4 * MIB);
    let mut setting = Setting::with(EventLoop::builder().memory_budget(budget.clone()), Pool::new().plain_http2(true));
    serve_large_and_small(&mut setting.sim);
    let client = setting.client.clone();
    let unread = Rc::new(RefCell::new(Vec::new()));
    let shared = unread.clone();
    setting.start(async move {
        let requests = (0..40).map(|_| client.stream(Request::get("http://server/large").body("").unwrap()));
        shared.replace(futures_util::future::try_join_all(requests).await?);
        Ok(String::new())
    });
    setting.sim.run_for(20 * SECOND).unwrap();
    assert!(unread.borrow().len() == 40 && budget.used() <= 4 * MIB, "{}", budget.used());

    let outcomes = Vec::from_iter(unread.take().into_iter().map(|response| {
        setting.start(async {
            let body = response.into_body().collect().await.map_err(|error| *error.downcast::<Error>().unwrap())?;
            Ok(body.to_bytes().len().to_string())
        })
    }));
    setting.sim.run_for(20 * SECOND).unwrap();
    let outcomes = Vec::from_iter(outcomes.iter().map(|outcome| outcome.take().unwrap()));
    let count = |wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count();
    let whole = count(Ok(MIB.to_string()));
    assert!(whole >= 8 && whole + count(Err(ErrorKind::MemoryLimit)) == 40, "{outcomes:?}");
}

#[test]
fn a_scripted_peer_takes_chunked_messages_however_they_are_split() {
    let mut sim = Sim::new(1);
    let listener = sim.listen(80);
    let client = sim.connect("tester:80");
    sim.run_until_quiet().unwrap();
    let server = HttpPeer::new(listener.accept().unwrap());
    let head = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let mut bodies = Vec::new();
    for byte in format!("{head}3\r\nabc\r\n2\r\nde\r\n0\r\nA: b\r\n\r\n{head}1\r\nf\r\n0\r\n\r\n").bytes() {
        client.write([byte]);
        sim.run_until_quiet().unwrap();
        bodies.extend(server.take().map(|request| request.text()));
    }
    assert_eq!(bodies, ["abcde", "f"]);
}

#[test]
fn a_request_does_not_spend_its_tries_on_connections_that_a_server_has_forgotten() {
    let mut setting = Setting::new(Pool::new());
    let first = [(); 8].map(|()| setting.fetch("GET", "http://tester/", ""));
    let mut old = Vec::from_iter(first.iter().map(|_| setting.accept()));
    old.iter().for_each(|peer| peer.take().map(|_| peer.respond(200, &[], "")).unwrap());
    setting.run();

    let outcome = setting.fetch("GET", "http://tester/", "");
    while let Some(used) = old.iter().position(|peer| peer.take().is_some()) {
        drop(old.remove(used));
        setting.run();
    }
    setting.accept().respond(200, &[], "new");
    setting.run();
    assert_eq!(outcome.take(), Some(Ok("new".into())));
}
