//! When `on_write` comes, and what waits for it.

use crate::prelude::*;

const CHUNKS: usize = 100;

/// Answers a request with chunks of this size, each from the `on_write` of the one before.
struct Producer(usize);

impl Handler for Producer {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, _: &[u8]) -> Result {
        cx.set_state(stream, 0..CHUNKS);
        self.on_write(cx, stream)
    }

    fn on_write(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        if cx.state_mut::<std::ops::Range<usize>>(stream).and_then(Iterator::next).is_some() {
            cx.write(stream, pattern(self.0));
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        assert!(matches!(closed.reason, CloseReason::Finished), "{closed}");
        cx.stop();
        Ok(())
    }
}

#[test]
fn a_half_close_does_not_cut_off_a_reply_that_goes_on_from_on_write() {
    for size in [1, 100 * KIB] {
        let mut event_loop = EventLoop::new().unwrap();
        let producer = event_loop.spawn(Producer(size));
        let listen = |_: &mut _, cx: &mut Context| cx.listen(any_port()).and_then(|id| cx.listener_addr(id));
        let mut client = connect(event_loop.with(&producer, listen).unwrap().unwrap());
        client.write_all(b"get").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        let reader = thread::spawn(move || read_all(client));
        event_loop.run().unwrap();
        assert!(reader.join().unwrap() == pattern(size).repeat(CHUNKS));
    }
}

/// Greets, and answers each `?` by itself.
struct Chatty;

impl Layer for Chatty {
    fn start(&mut self, link: &mut Link) -> Result {
        link.send(b"hello");
        Ok(())
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        for byte in input {
            if *byte == b'?' { link.send(b"!") } else { link.deliver(&[*byte]) }
        }
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        link.send(data);
        Ok(())
    }
}

fn greeted_client(rig: &Rig) -> (TcpStream, StreamId) {
    let client = connect(rig.listen_with(ListenOptions::new().layer(|| Chatty)));
    assert_eq!(read_exactly(&client, 5), b"hello");
    (client, expect!(rig, Event::Accept(stream, _) => stream))
}

fn ping(mut client: &TcpStream) {
    client.write_all(b"?").unwrap();
    assert_eq!(read_exactly(client, 1), b"!");
}

#[test]
fn what_a_layer_sends_by_itself_calls_no_on_write() {
    let rig = Rig::new(|cx, event| {
        match *event {
            Event::Read(stream, _) => cx.write(stream, "reply"),
            Event::Write(stream) => cx.close(stream),
            _ => {}
        }
        Ok(())
    });
    let (mut client, _) = greeted_client(&rig);
    ping(&client);
    client.write_all(b"x").unwrap();
    assert_eq!(read_all(client), b"reply");
}

#[test]
fn a_layers_answers_do_not_stop_input_while_a_reader_is_being_sent() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = greeted_client(&rig);
    let (reader, _writer) = io::pipe().unwrap();
    rig.order(move |cx| cx.write_from(stream, reader));
    (0..3).for_each(|_| ping(&client));
    client.write_all(b"x").unwrap();
    assert_eq!(rig.read(1), b"x");
}
