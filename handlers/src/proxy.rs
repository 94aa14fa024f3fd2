use maypole::{CloseReason, Closed, ConnectOptions, Context, Endpoint, Handler, ListenerId, Result, Scope};
use maypole::{StreamId, TimerId};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a peer has to take what came from the other before that one failed.
const DRAIN_TIME: Duration = Duration::from_secs(30);
const RECHECK: Duration = Duration::from_millis(50);

/// Forwards each client connection to a new upstream connection.
///
/// It serves the streams that it accepts and the streams that are handed over to it. It connects upstream after any
/// handshake with the client has finished.
///
/// Backpressure applies in both directions, and a half-close is forwarded. If one side fails before its EOF, the other
/// side has 30 s to read the data that had already arrived. That side's connection is then reset, so a truncated reply
/// never looks complete.
///
/// Each client takes two descriptors. One whose upstream connection finds none is reset, which a burst of clients can
/// cause near the process's limit. A [`ConnectionLimit`](maypole::ConnectionLimit) keeps them waiting instead.
///
/// During a graceful shutdown, connections continue until they close or the grace time runs out.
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
    rechecks: BTreeMap<TimerId, (StreamId, Instant)>,
}

/// The state of each stream.
#[derive(Clone, Copy)]
struct End {
    partner: StreamId,
    is_upstream: bool,
    has_eof: bool,
    /// Its partner has failed.
    is_cut_off: bool,
}

impl Proxy {
    /// Creates a proxy to `upstream`. The host name is resolved again for each client.
    pub fn new(upstream: impl Into<Endpoint>) -> Self {
        Self { upstream: upstream.into(), options: ConnectOptions::new(), open_streams: 0, rechecks: BTreeMap::new() }
    }

    /// Sets the options for upstream connections, such as a TLS layer. Default: the default options, with
    /// `TCP_NODELAY`.
    #[must_use]
    pub fn options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    fn pair(&mut self, cx: &mut Scope, client: StreamId) -> Result {
        if !cx.is_open(client) || cx.is_handshaking(client) || cx.state::<End>(client).is_some() {
            return Ok(());
        }
        let upstream = cx.connect_with(self.upstream.clone(), &self.options);
        for (stream, partner) in [(client, upstream), (upstream, client)] {
            cx.set_state(stream, End { partner, is_upstream: stream == upstream, has_eof: false, is_cut_off: false });
            cx.configure(stream, |options| options.reset_unless_closed(true))?;
        }
        self.open_streams += 2;
        // A framing would swallow its delimiters.
        cx.clear_framing(client);
        Ok(())
    }

    /// Resets the stream once its peer has all that was written to it.
    fn cut_off(&mut self, cx: &mut Scope, stream: StreamId, deadline: Instant) {
        if let Some(end) = cx.state_mut::<End>(stream) {
            end.is_cut_off = true;
        }
        if cx.queued(stream) + cx.in_transit(stream) == 0 || cx.now() >= deadline {
            cx.abort(stream);
        } else {
            self.rechecks.insert(cx.set_timer(RECHECK), (stream, deadline));
        }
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

    fn on_handshake(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.pair(cx, stream)
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        if let Some(&End { partner, .. }) = cx.state(stream) {
            cx.write(partner, data);
        }
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        if let Some(End { partner, has_eof, .. }) = cx.state_mut(stream) {
            *has_eof = true;
            let partner = *partner;
            cx.shutdown_write(partner);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        let Some(&end) = cx.state::<End>(stream) else {
            log::info!("{stream}: {closed}");
            return Ok(());
        };
        self.open_streams -= 1;
        // A keepalive probe finds that an upstream which has finished is gone.
        let has_lost_nothing = end.has_eof && closed.discarded == 0;
        match (&closed.reason, end.is_upstream) {
            (CloseReason::Failed(_), true) if !end.is_cut_off && !has_lost_nothing => {
                log::warn!("upstream {}: {closed}", self.upstream)
            }
            _ => log::debug!("{stream}: {closed}"),
        }
        match closed.reason {
            CloseReason::OwnerStopped => {}
            _ if end.has_eof => cx.close(end.partner),
            _ => {
                let deadline = cx.now() + DRAIN_TIME;
                self.cut_off(cx, end.partner, deadline);
            }
        }
        self.stop_if_done(cx)
    }

    fn on_timer(&mut self, cx: &mut Context, timer: TimerId) -> Result {
        if let Some((stream, deadline)) = self.rechecks.remove(&timer) {
            self.cut_off(cx, stream, deadline);
        }
        Ok(())
    }

    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        self.stop_if_done(cx)
    }
}
