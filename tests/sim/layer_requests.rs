//! What a layer asks for while it writes takes effect, though the peer sends nothing more.

use crate::prelude::*;

struct Asking {
    request: fn(&mut Link),
    joins_writes: bool,
}

impl Layer for Asking {
    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        link.send(data);
        (self.request)(link);
        Ok(())
    }

    fn joins_writes(&self) -> bool {
        self.joins_writes
    }
}

#[derive(Default)]
struct Server {
    stream: Option<StreamId>,
    heard: Vec<String>,
}

impl Handler for Server {
    fn on_accept(&mut self, _: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        Ok(self.stream = Some(stream))
    }

    fn on_read(&mut self, _: &mut Context, _: StreamId, data: &[u8]) -> Result {
        Ok(self.heard.push(String::from_utf8_lossy(data).into()))
    }

    fn on_eof(&mut self, _: &mut Context, _: StreamId) -> Result {
        Ok(self.heard.push("EOF".into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Input {
    Quiet,
    Paused,
    Ended,
}

/// Returns what the handler has heard, and whether the layer is still there.
fn write_once(layer: Asking, input: Input) -> (Vec<String>, bool) {
    let mut sim = Sim::new(1);
    sim.host("server", |_| ());
    let server = sim.with("server", |event_loop| event_loop.spawn(Server::default())).unwrap();
    fn step<T>(sim: &mut Sim, server: &Handle<Server>, code: impl FnOnce(&mut Server, &mut Context) -> T) -> T {
        sim.run_for(SECOND).unwrap();
        sim.with("server", |event_loop| event_loop.with(server, code)).unwrap().unwrap()
    }
    step(&mut sim, &server, |_, cx| cx.listen("0.0.0.0:7").unwrap());
    let peer = sim.connect("server:7");
    let stream = step(&mut sim, &server, |server, _| server.stream.unwrap());
    step(&mut sim, &server, |_, cx| cx.add_layer(stream, layer));
    match input {
        Input::Quiet => {}
        Input::Paused => step(&mut sim, &server, |_, cx| cx.pause(stream)),
        Input::Ended => peer.shutdown_write(),
    }
    step(&mut sim, &server, |_, cx| cx.write(stream, "x"));
    let outcome = step(&mut sim, &server, |server, cx| (server.heard.clone(), cx.layer::<Asking>(stream).is_some()));
    assert_eq!(peer.take_text(), "x");
    outcome
}

#[test]
fn its_removal_does_whatever_the_input_is_doing() {
    for joins_writes in [false, true] {
        for input in [Input::Quiet, Input::Paused, Input::Ended] {
            let (heard, is_there) = write_once(Asking { request: |link| link.remove_layer(), joins_writes }, input);
            assert!(!is_there, "{input:?}");
            assert_eq!(heard.len(), usize::from(input == Input::Ended));
        }
    }
}

#[test]
fn so_do_its_deliveries_and_its_end_of_input() {
    type Case = (fn(&mut Link), &'static str);
    let cases: [Case; 3] = [
        (|link| link.deliver("echo".as_ref()), "echo"),
        (|link| link.deliver_message(b""), ""),
        (|link| link.end_input(), "EOF"),
    ];
    for joins_writes in [false, true] {
        for (request, heard) in cases {
            assert_eq!(write_once(Asking { request, joins_writes }, Input::Quiet).0, [heard]);
        }
    }
}

/// It takes all input in one call, and delivers it in the next, with the peer's address if it is given one.
#[derive(Default)]
struct Feeding(Vec<u8>);

impl Layer for Feeding {
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        if self.0.is_empty() {
            self.0.extend(input);
            return Ok(input.len());
        }
        link.deliver(&std::mem::take(&mut self.0));
        link.deliver(link.peer_addr().map(|peer| peer.to_string()).unwrap_or_default().as_bytes());
        Ok(0)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        Ok(link.send(data))
    }
}

#[test]
fn a_layer_that_has_consumed_all_is_called_again_and_sees_no_other_streams_peer() {
    let mut sim = Sim::new(1);
    crate::server::Server::with(&mut sim, EventLoop::builder(), ListenOptions::new().layer(Feeding::default), echo);
    let [first, _second] = [(); 2].map(|()| sim.connect("server:7"));
    sim.run_until_quiet().unwrap();
    first.write("request");
    sim.run_until_quiet().unwrap();
    assert_eq!(first.take_text(), "request");
}
