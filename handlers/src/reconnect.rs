use maypole::{CloseReason, Closed, ConnectOptions, Context, Endpoint, Error, ErrorKind, Handler, HandlerId, Result};
use maypole::{Restart, StreamId, TimerId};
use std::time::{Duration, Instant};

/// Connects to a server for another handler, the owner, and reconnects whenever the connection ends.
///
/// The owner receives each new connection in [`on_adopt`](Handler::on_adopt), after any handshake has finished. Set a
/// framing and send any greeting there. The owner's `on_close` is called when the connection ends. Whatever ended it,
/// the next attempt follows after a delay. What was written to a lost connection is not sent again.
///
/// Stop this handler to stop reconnecting. The current connection stays open.
///
/// If a connection is established while the owner is waiting to be restarted, the connection is closed and counts as a
/// retry. For several servers, use a separate handler for each.
///
/// ```
/// use maypole::{Closed, Context, Handler, Result, StreamId};
/// use maypole_handlers::Reconnect;
///
/// struct Feed {
///     server: Option<StreamId>,
/// }
///
/// impl Handler for Feed {
///     fn on_start(&mut self, cx: &mut Context) -> Result {
///         cx.spawn(Reconnect::new("localhost:7000", cx.id()));
///         Ok(())
///     }
///
///     fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
///         self.server = Some(stream);
///         cx.write(stream, "subscribe\n");
///         Ok(())
///     }
///
///     fn on_close(&mut self, _: &mut Context, _: StreamId, _: Closed) -> Result {
///         self.server = None;
///         Ok(())
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Reconnect {
    server: Endpoint,
    owner: HandlerId,
    options: ConnectOptions,
    policy: Restart,
    /// In a row.
    retries: u32,
    connected_at: Option<Instant>,
}

/// Is stopped when its stream has closed, whoever owns that by then.
struct CloseWatcher;

impl Handler for CloseWatcher {}

impl Reconnect {
    /// Creates a handler that connects to `server` and hands each connection to `owner`.
    ///
    /// `owner` must be on the same loop. The host name is resolved again for each attempt.
    pub fn new(server: impl Into<Endpoint>, owner: HandlerId) -> Self {
        Self {
            server: server.into(),
            owner,
            options: ConnectOptions::new(),
            policy: Restart::new()
                .backoff(Duration::from_millis(200), Duration::from_secs(30))
                .recovery(Duration::from_secs(10))
                .limit(u32::MAX),
            retries: 0,
            connected_at: None,
        }
    }

    /// Sets the options for each connection, such as a TLS layer.
    ///
    /// To notice sooner than by default that a server has vanished, shorten the
    /// [keepalive](maypole::StreamOptions::keepalive) for an idle connection, and set a
    /// [delivery timeout](maypole::StreamOptions::delivery_timeout) for one that is writing.
    #[must_use]
    pub fn options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    /// Sets the delay before a retry, which starts at `first` and doubles up to `longest`. Default: 200 ms and 30 s.
    ///
    /// Each delay is shortened by a random amount of up to half. This jitter keeps clients that were disconnected
    /// together from reconnecting together.
    #[must_use]
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.policy = self.policy.backoff(first, longest);
        self
    }

    /// Sets how long a connection must last to reset the retry count and the delay. Default: 10 s.
    ///
    /// A server that accepts connections and closes them at once is therefore treated as being down.
    #[must_use]
    pub fn recovery(mut self, time: Duration) -> Self {
        // A failed attempt lasts no time, and is never a recovery.
        self.policy = self.policy.recovery(time.max(Duration::from_nanos(1)));
        self
    }

    /// Sets the maximum number of consecutive retries. Default: `u32::MAX`, which means no limit.
    ///
    /// When the retries are used up, this handler fails with [`RestartLimit`](ErrorKind::RestartLimit). By default that
    /// [fails its parent](Handler::on_child_stop) too.
    #[must_use]
    pub fn limit(mut self, retries: u32) -> Self {
        self.policy = self.policy.limit(retries);
        self
    }

    fn connect(&self, cx: &mut Context) -> Result {
        cx.connect_with(self.server.clone(), &self.options);
        Ok(())
    }

    fn retry(&mut self, cx: &mut Context, failure: Error) -> Result {
        let uptime = self.connected_at.take().map_or(Duration::ZERO, |at| cx.now() - at);
        let Some(longest) = self.policy.next_delay(&mut self.retries, uptime) else {
            let message = format_args!("gave up at attempt {}", u64::from(self.retries) + 1);
            return Err(Error::new(ErrorKind::RestartLimit, message).caused_by(failure).into());
        };
        let delay = longest - longest / 2000 * cx.random(0..1001) as u32;
        // An outage is worth one warning, however long it lasts.
        let level = if self.retries == 1 { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{failure}; trying again in {delay:.1?}");
        cx.set_timer(delay);
        Ok(())
    }
}

impl Handler for Reconnect {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.connect(cx)
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        self.connect(cx)
    }

    fn on_connect(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        if cx.is_handshaking(stream) { Ok(()) } else { self.on_handshake(cx, stream) }
    }

    fn on_handshake(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        // If it has failed already, `on_close` is about to say why.
        if cx.spawn_for(stream, CloseWatcher).is_ok() {
            self.connected_at = Some(cx.now());
            match cx.hand_over(stream, self.owner) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Restarting => cx.close(stream),
                Err(_) => cx.stop(),
            }
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        match closed.reason {
            CloseReason::Failed(error) => self.retry(cx, error),
            _ => Ok(()),
        }
    }

    fn on_child_stop(&mut self, cx: &mut Context, _: HandlerId, _: Result<(), Error>) -> Result {
        if cx.is_shutting_down() {
            return Ok(());
        }
        let kind = ErrorKind::Io(std::io::ErrorKind::ConnectionAborted);
        self.retry(cx, Error::new(kind, format_args!("the connection to {} has ended", self.server)))
    }
}
