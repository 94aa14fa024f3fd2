use maypole::{CloseReason, Closed, ConnectOptions, Context, Endpoint, Handler, ListenerId, Result, Scope};
use maypole::{StreamId, StreamOptions, TimerId};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long a peer has to take what came from the other before that one failed.
const LAST_WORDS_TIME: Duration = Duration::from_secs(30);

/// Joins each stream that it accepts or is handed to a new connection upstream.
///
/// Each side is read only as fast as the other takes it, and a half-close is passed on. If one side fails in
/// mid-speech, the other has 30 s to take what had come, and then gets a reset, so that half a reply never looks whole. In a shutdown the
/// connections go on until they end or the grace time does.
///
/// ```no_run
/// # fn main() -> maypole::Result {
/// let mut event_loop = maypole::EventLoop::new()?;
/// let proxy = event_loop.spawn(maypole_handlers::Proxy::new("localhost:7000"));
/// event_loop.with(&proxy, |_, cx| cx.listen("127.0.0.1:8000"))??;
/// # Ok(event_loop.run()?)
/// # }
/// ```
#[derive(Debug)]
pub struct Proxy {
    upstream: Endpoint,
    options: ConnectOptions,
    open_streams: usize,
    deadlines: BTreeMap<TimerId, StreamId>,
}

/// The state of each stream.
#[derive(Clone, Copy)]
struct End {
    partner: StreamId,
    is_upstream: bool,
    has_eof: bool,
    /// Its partner has failed. It is reset once its queue is empty, or else by this timer.
    cut_off: Option<TimerId>,
}

impl Proxy {
    /// A proxy to `upstream`, which is looked up anew for each client.
    pub fn new(upstream: impl Into<Endpoint>) -> Self {
        let options = ConnectOptions::new().stream(StreamOptions::new().nodelay(true));
        Self { upstream: upstream.into(), options, open_streams: 0, deadlines: BTreeMap::new() }
    }

    /// How to connect upstream, such as through TLS. Default: the defaults, with `TCP_NODELAY`.
    #[must_use]
    pub fn options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    fn pair(&mut self, cx: &mut Scope, client: StreamId) -> Result {
        let upstream = cx.connect_with(self.upstream.clone(), &self.options);
        for (stream, partner) in [(client, upstream), (upstream, client)] {
            cx.set_state(stream, End { partner, is_upstream: stream == upstream, has_eof: false, cut_off: None });
        }
        self.open_streams += 2;
        // A framing would swallow its delimiters.
        cx.clear_framing(client);
        Ok(())
    }

    fn cut_off(&mut self, cx: &mut Scope, stream: StreamId) {
        if cx.queued(stream) == 0 {
            return cx.abort(stream);
        }
        cx.with_state(stream, |end: &mut End, cx| {
            self.deadlines.insert(*end.cut_off.insert(cx.set_timer(LAST_WORDS_TIME)), stream);
        });
    }

    fn stop_if_done(&self, cx: &mut Scope) -> Result {
        if cx.is_shutting_down() && self.open_streams == 0 {
            cx.stop();
        }
        Ok(())
    }
}

impl Handler for Proxy {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        self.pair(cx, stream)
    }

    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.pair(cx, stream)
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        if let Some(&mut End { partner, .. }) = cx.state(stream) {
            cx.write(partner, data);
        }
        Ok(())
    }

    fn on_write(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        if let Some(End { cut_off: Some(_), .. }) = cx.state(stream) {
            cx.abort(stream);
        }
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        if let Some(End { partner, has_eof, .. }) = cx.state(stream) {
            *has_eof = true;
            let partner = *partner;
            cx.shutdown_write(partner);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        let Some(&mut end) = cx.state::<End>(stream) else { return Ok(()) };
        self.open_streams -= 1;
        end.cut_off.map(|timer| (cx.cancel_timer(timer), self.deadlines.remove(&timer)));
        match (&closed.reason, end.is_upstream) {
            (CloseReason::Failed(_), true) if end.cut_off.is_none() => {
                log::warn!("upstream {}: {closed}", self.upstream)
            }
            _ => log::debug!("{stream}: {closed}"),
        }
        match closed.reason {
            // Otherwise the loop would end both sides as if all had been said.
            CloseReason::OwnerStopped if end.cut_off.is_some() || cx.state::<End>(end.partner).is_some() => {
                [stream, end.partner].into_iter().for_each(|stream| cx.abort(stream));
            }
            _ if end.has_eof => cx.close(end.partner),
            _ => self.cut_off(cx, end.partner),
        }
        self.stop_if_done(cx)
    }

    fn on_timer(&mut self, cx: &mut Context, timer: TimerId) -> Result {
        self.deadlines.get(&timer).into_iter().for_each(|&stream| cx.abort(stream));
        Ok(())
    }

    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        self.stop_if_done(cx)
    }
}
