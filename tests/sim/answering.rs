//! A server that has only `on_read`, and runs its messages. All else is as by default, unlike in a `Probe`.

use crate::prelude::*;

type OnLine = Rc<dyn Fn(&mut Cx, StreamId, &[u8]) -> Result>;

pub struct Answering {
    on_line: OnLine,
    closes: Rc<RefCell<Vec<String>>>,
}

impl Answering {
    /// One without clients.
    pub fn worker() -> Self {
        Self { on_line: Rc::new(|_, _, _| Ok(())), closes: Rc::default() }
    }
}

impl Handler<Order> for Answering {
    fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
        Ok(cx.set_framing(stream, framing::Lines::new(MIB)))
    }

    fn on_read(&mut self, cx: &mut Cx, stream: StreamId, line: &[u8]) -> Result {
        (self.on_line)(cx, stream, line)
    }

    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        Ok(code(cx))
    }

    fn on_close(&mut self, _: &mut Cx, _: StreamId, closed: Closed) -> Result {
        Ok(self.closes.borrow_mut().push(closed.to_string()))
    }
}

/// The host `server` listens on port 7. A job takes 10 ms.
pub struct Served {
    pub sim: Sim,
    pub handle: Handle<Answering, Order>,
    pub closes: Rc<RefCell<Vec<String>>>,
}

impl Served {
    pub fn new(on_line: impl Fn(&mut Cx, StreamId, &[u8]) -> Result + 'static) -> Self {
        Self::with(EventLoop::builder(), StreamOptions::new(), on_line)
    }

    pub fn with(
        builder: Builder,
        options: StreamOptions,
        on_line: impl Fn(&mut Cx, StreamId, &[u8]) -> Result + 'static,
    ) -> Self {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none().job_time(10 * MS..=10 * MS));
        let closes = Rc::<RefCell<Vec<String>>>::default();
        let server = Cell::new(Some(Answering { on_line: Rc::new(on_line), closes: closes.clone() }));
        let spawned = Rc::new(Cell::new(None));
        let shared = spawned.clone();
        sim.host_with("server", builder, move |event_loop| -> Result {
            let handle = event_loop.spawn(server.take().ok_or("it cannot restart")?);
            event_loop
                .with(&handle, |_, cx| cx.listen_with("0.0.0.0:7", &ListenOptions::new().stream(options.clone())))??;
            Ok(shared.set(Some(handle)))
        });
        sim.run_until_quiet().unwrap();
        Self { sim, handle: spawned.take().unwrap(), closes }
    }

    pub fn client(&mut self, input: impl AsRef<[u8]>) -> Peer {
        let client = self.sim.connect("server:7");
        client.write(input);
        client
    }

    pub fn order<T>(&mut self, code: impl FnOnce(&mut Cx) -> T) -> T {
        self.sim.with("server", |event_loop| event_loop.with(&self.handle, |_, cx| code(cx))).unwrap().unwrap()
    }

    pub fn run_for(&mut self, time: Duration) {
        self.sim.run_for(time).unwrap();
    }
}

pub fn reply(stream: StreamId, data: impl AsRef<[u8]> + Send + 'static) -> Order {
    order(move |cx| cx.write(stream, data))
}

pub fn reply_from_job(cx: &mut Cx, stream: StreamId, len: usize) -> Result {
    cx.spawn_job(move || vec![b'x'; len], move |data| reply(stream, data.unwrap()))?;
    Ok(())
}

pub fn after(cx: &mut Cx, delay: Duration, message: Order) -> TaskId {
    let sleep = cx.clock().sleep(delay);
    cx.spawn_future(async {
        sleep.await;
        message
    })
}

/// Each kind of task, answering `x` after some milliseconds.
pub const TASKS: [fn(&mut Cx, StreamId) -> Result; 5] = [
    |cx, stream| reply_from_job(cx, stream, 1),
    |cx, stream| Ok(_ = after(cx, 10 * MS, reply(stream, "x"))),
    |cx, stream| Ok(_ = after(cx, 5 * MS, order(move |cx| reply_from_job(cx, stream, 1).unwrap()))),
    |cx, stream| Ok(_ = cx.resolve("server:7", move |_| reply(stream, "x"))),
    |cx, stream| {
        let question = |answer: Reply<()>| order(|cx| _ = cx.send_after(10 * MS, order(|_| answer.send(()))));
        cx.ask(&cx.address(), question, SECOND, move |answer| reply(stream, answer.map_or("!", |()| "x")));
        Ok(())
    },
];
