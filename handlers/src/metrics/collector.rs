use super::loops::Reading;
use super::{Metrics, lock};
use maypole::{Context, Handler, Reply, Result, Scope, Stats, TimerId};
use std::time::{Duration, Instant};

const LAG_PERIOD: Duration = Duration::from_millis(100);
/// A reading takes time for each stream, so it is made rarely unless a scrape asks.
const READING_PERIOD: Duration = Duration::from_secs(5);

/// A handler that adds its loop's counters to a [`Metrics`].
///
/// Spawn it as a top-level handler. It does not keep the loop alive.
///
/// It measures event loop lag with a timer that fires ten times a second. Send it a message to update the counters
/// immediately.
#[derive(Debug)]
pub struct Collector {
    metrics: Metrics,
    last: Stats,
    /// When its timer is due, and when the next reading is.
    due: Option<(Instant, Instant)>,
    /// The worst in the last period between readings, and in this one.
    lags: [Duration; 2],
}

impl Collector {
    pub(super) fn new(metrics: Metrics) -> Self {
        Self { metrics, last: Stats::default(), due: None, lags: Default::default() }
    }

    fn read(&mut self, cx: &Scope) {
        let now = cx.stats();
        self.metrics.0.series.count(&self.last, &now);
        self.metrics.0.series.gauge(&self.last, &now);
        self.last = now;
        let stuck = cx.stuck_loops();
        let mut readings = lock(&self.metrics.0.readings);
        readings.insert(cx.loop_index(), Reading { stats: now, lag: self.lags[0].max(self.lags[1]), is_stuck: false });
        for (index, reading) in &mut *readings {
            reading.is_stuck = stuck.contains(index);
        }
    }

    fn tick(&mut self, cx: &mut Scope) {
        let now = cx.now();
        let mut next_reading = self.due.map_or(now, |(_, reading)| reading);
        if next_reading <= now {
            self.read(cx);
            next_reading = now + READING_PERIOD;
            self.lags = [self.lags[1], Duration::ZERO];
        }
        self.due = Some((cx.now() + LAG_PERIOD, next_reading));
        cx.set_timer(LAG_PERIOD);
    }
}

impl Handler<Reply<()>> for Collector {
    fn on_start(&mut self, cx: &mut Context<Reply<()>>) -> Result {
        cx.run_in_background();
        lock(&self.metrics.0.collectors).push(cx.address());
        self.tick(cx);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<Reply<()>>, _: TimerId) -> Result {
        if let Some((due, _)) = self.due {
            let lag = cx.now() - due;
            self.metrics.0.series.lag.observe(lag.as_secs_f64());
            self.lags[1] = self.lags[1].max(lag);
        }
        self.tick(cx);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Reply<()>>, reply: Reply<()>) -> Result {
        if reply.is_wanted() {
            self.read(cx);
            reply.send(());
        }
        Ok(())
    }

    // Stays, to show how the shutdown goes.
    fn on_shutdown(&mut self, _: &mut Context<Reply<()>>) -> Result {
        Ok(())
    }

    fn on_stop(&mut self, cx: &mut Context<Reply<()>>) -> Result {
        self.read(cx);
        self.metrics.0.series.gauge(&self.last, &Stats::default());
        lock(&self.metrics.0.readings).remove(&cx.loop_index());
        lock(&self.metrics.0.collectors).retain(|collector| collector.id() != cx.id());
        Ok(())
    }
}
