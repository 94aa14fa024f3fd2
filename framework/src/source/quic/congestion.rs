//! quinn's congestion control, but for two packets that must not wait for room in the window.
//!
//! A client's first data can fill the window, and the server cannot acknowledge that before the handshake ends. If the
//! handshake's last packet is lost, quinn then never sends it again.
//!
//! quinn holds a close back while the window is full, and a closed connection takes no acknowledgements that could open it.
//! The peer of an abort in mid-transfer would then have to wait for its idle timeout.

use quinn_proto::RttEstimator;
use quinn_proto::congestion::{Controller, ControllerFactory, ControllerMetrics, Cubic, CubicConfig};
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// quinn does not pace a window of this size either.
const UNLIMITED: u64 = 1 << 40;
const ONE_PACKET: u64 = 1500;

#[derive(Default)]
pub(super) struct Factory(Arc<CubicConfig>);

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, current_mtu: u16) -> Box<dyn Controller> {
        let cubic = Cubic::new(self.0.clone(), now, current_mtu);
        Box::new(Window { cubic, acknowledged: 0, in_flight: 0, floor: 0, is_closed: Arc::default() })
    }
}

#[derive(Clone)]
struct Window {
    cubic: Cubic,
    acknowledged: u64,
    /// At most.
    in_flight: u64,
    /// From an early loss until the next packet. What was lost may belong to the handshake, which quinn sends first.
    floor: u64,
    /// Shared, since quinn gives out only a copy of its controller.
    is_closed: Arc<AtomicBool>,
}

pub(super) fn lift_limit(protocol: &quinn_proto::Connection) {
    if let Ok(controller) = protocol.congestion_state().clone_box().into_any().downcast::<Window>() {
        controller.is_closed.store(true, Relaxed);
    }
}

impl Controller for Window {
    fn window(&self) -> u64 {
        if self.is_closed.load(Relaxed) { UNLIMITED } else { self.cubic.window().max(self.floor) }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet_number: u64) {
        self.in_flight += bytes;
        self.floor = 0;
        self.cubic.on_sent(now, bytes, last_packet_number);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.acknowledged += bytes;
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest_acked: Option<u64>) {
        self.in_flight = in_flight;
        self.cubic.on_end_acks(now, in_flight, app_limited, largest_acked);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.in_flight = self.in_flight.saturating_sub(lost_bytes);
        if self.acknowledged < self.cubic.initial_window() {
            self.floor = self.in_flight + ONE_PACKET;
        }
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, new_mtu: u16) {
        self.cubic.on_mtu_update(new_mtu);
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
