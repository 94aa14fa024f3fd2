use crate::lock::lock;
use maypole::{Closed, Context, Handler, Pipe, Result, Signal, Stats, StreamId, TimerId};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a stderr that takes nothing may delay the loop's end.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Prints its loop's [counters](Stats) to stderr at intervals, and its [dump](maypole::Scope::dump) on a signal.
///
/// Spawn it as a top-level handler. It does not keep the loop alive. It skips a report instead of waiting for stderr.
///
/// ```no_run
/// # use maypole::{EventLoop, Signal};
/// # use std::time::Duration;
/// # fn main() -> maypole::Result {
/// let mut event_loop = EventLoop::builder().measure_time(true).build()?;
/// event_loop.spawn(maypole_handlers::Monitor::new().every(Duration::from_secs(5)).dump_on(Signal::User1));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Monitor {
    label: String,
    period: Option<Duration>,
    signal: Option<Signal>,
    /// For a dump of the whole group: where it is left for `on_message`.
    group_dump: Option<Arc<Mutex<String>>>,
    stderr: Option<StreamId>,
    printed: u64,
    last: Stats,
}

impl Monitor {
    /// Creates a monitor that prints nothing until `every` or `dump_on` is set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Prints a line of counters every `period`.
    ///
    /// The figures for loop turns, time and bytes read and written cover the interval since the previous line.
    pub fn every(mut self, period: Duration) -> Self {
        self.period = Some(period);
        self
    }

    /// Prints the dump on this signal, even during a shutdown.
    pub fn dump_on(mut self, signal: Signal) -> Self {
        self.signal = Some(signal);
        self
    }

    /// Like [`dump_on`](Self::dump_on), for the [dump of the whole group](Context::dump_group). Set it on only one
    /// loop.
    pub fn dump_group_on(mut self, signal: Signal) -> Self {
        self.group_dump = Some(Arc::default());
        self.dump_on(signal)
    }

    /// Starts each report with `label`, to tell several loops apart.
    pub fn label(mut self, label: &str) -> Self {
        self.label = format!("{label}: ");
        self
    }

    fn print(&mut self, cx: &mut Context, text: String) {
        if let Some(stderr) = self.stderr {
            self.printed += text.len() as u64;
            cx.write(stderr, text);
        }
    }
}

impl Handler for Monitor {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.run_in_background();
        // With no stderr at all there is nobody to tell.
        self.stderr = cx.open_pipe(Pipe::stderr()).ok();
        self.stderr.map(|stderr| cx.configure(stderr, |options| options.flush_timeout(FLUSH_TIMEOUT))).transpose()?;
        self.signal.map(|signal| cx.watch_signal(signal)).transpose()?;
        if let Some(period) = self.period {
            cx.set_interval(period);
        }
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        if self.stderr.is_none_or(|stderr| !cx.is_open(stderr) || cx.queued(stderr) > 0) {
            return Ok(());
        }
        let mut now = cx.stats();
        // Its own stream is left out.
        now.bytes_written = now.bytes_written.saturating_sub(self.printed).max(self.last.bytes_written);
        let last = std::mem::replace(&mut self.last, now);
        let busy = now.busy - last.busy;
        let idle = now.idle.saturating_sub(last.idle);
        let share = match (busy + idle).as_secs_f64() {
            0.0 => String::new(),
            time => format!(" busy={:.1}%", 100.0 * busy.as_secs_f64() / time),
        };
        let turns = now.turns - last.turns;
        let read = now.bytes_read - last.bytes_read;
        let written = now.bytes_written - last.bytes_written;
        let Stats { bytes_queued, messages, deepest_mailbox, streams, handlers, timers, .. } = now;
        let line = format!(
            "turns={turns}{share} read={read} written={written} queued={bytes_queued} messages={messages} \
             deepest_mailbox={deepest_mailbox} streams={} handlers={handlers} timers={timers}\n",
            streams - 1
        );
        self.print(cx, self.label.clone() + &line);
        Ok(())
    }

    fn on_signal(&mut self, cx: &mut Context, _: Signal) -> Result {
        match self.group_dump.clone() {
            _ if self.stderr.is_none_or(|stderr| cx.queued(stderr) >= 1024 * 1024) => {}
            Some(text) => _ = cx.dump_group(move |dump| lock(&text).push_str(&dump.to_string())),
            None => self.print(cx, self.label.clone() + &cx.dump()),
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        let text = self.group_dump.as_ref().map(|text| std::mem::take(&mut *lock(text)));
        self.print(cx, text.unwrap_or_default());
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context, _: StreamId, _: Closed) -> Result {
        self.stderr = None;
        Ok(())
    }

    // Stays, to show what the shutdown is waiting for.
    fn on_shutdown(&mut self, _: &mut Context) -> Result {
        Ok(())
    }
}
