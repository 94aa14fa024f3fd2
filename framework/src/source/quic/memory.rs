//! How much quinn holds for a connection, which it does not tell.

use bytes::Bytes;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What a packet may have besides the application's bytes: headers, a tag and an acknowledgement.
const PACKET_OVERHEAD: usize = 64;
/// The same for each of its frames. Too little here would add up, and too much does not.
const FRAME_OVERHEAD: usize = 12;
/// An estimate up to this counts as nothing, since one padded or repeated packet leaves that much.
const NOISE: usize = 1500;
const MOST_WINDOWS_LENT: usize = 7;

/// A count of bytes. It is atomic only because quinn's buffers must be `Send`.
pub(super) type Unacknowledged = Arc<AtomicUsize>;

#[derive(Default)]
pub(super) struct Memory {
    output: Unacknowledged,
    /// All the output that it has ever been given.
    total_output: Cell<u64>,
    /// An estimate: the size of the packets that brought data, less what has been read.
    input: Cell<usize>,
    /// Credit beyond the window that the peer has had, and that reads have not yet made up for.
    lent: Cell<usize>,
    /// The size of the packets that have brought data since that was last looked at.
    arrived: Cell<usize>,
    /// The most that it has held since `take_change`.
    peak: Cell<usize>,
    reported: Cell<usize>,
    /// Since `take_change`. So little may have been read that the estimate does not show it.
    has_read: Cell<bool>,
    /// How many have arrived, and have not been read.
    datagrams: Cell<u64>,
    /// Input has gone unread, which the estimate cannot take off.
    has_dropped_input: Cell<bool>,
}

/// Output that counts until quinn drops it, which is when the peer has acknowledged all of it.
struct Counted {
    bytes: Vec<u8>,
    of_connection: Unacknowledged,
    of_stream: Option<Unacknowledged>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        for count in self.of_stream.iter().chain([&self.of_connection]) {
            count.fetch_sub(self.bytes.len(), Relaxed);
        }
    }
}

impl Memory {
    pub fn count_output(&self, bytes: Vec<u8>, of_stream: Option<Unacknowledged>) -> Bytes {
        for count in of_stream.iter().chain([&self.output]) {
            count.fetch_add(bytes.len(), Relaxed);
        }
        self.total_output.set(self.total_output.get() + bytes.len() as u64);
        Bytes::from_owner(Counted { bytes, of_connection: self.output.clone(), of_stream })
    }

    pub fn output(&self) -> usize {
        self.output.load(Relaxed)
    }

    pub fn freed_output(&self) -> u64 {
        self.total_output.get() - self.output() as u64
    }

    pub fn note_dropped_input(&self) {
        self.has_dropped_input.set(true);
    }

    /// Otherwise what cannot be read is waiting for a lost packet.
    pub fn may_be_too_high(&self) -> bool {
        self.has_dropped_input.get() && self.input.get() > 0
    }

    pub fn note_packet(&self, len: usize, frames: usize, window: usize) {
        self.arrived.set(self.arrived.get().saturating_add(len));
        let data = len.saturating_sub(PACKET_OVERHEAD + frames * FRAME_OVERHEAD);
        self.input.set((self.input.get() + data).min(window.saturating_add(self.lent.get())));
    }

    pub fn add_datagrams(&self, count: u64) {
        self.datagrams.update(|waiting| waiting + count);
    }

    /// With `None` there are no more, so quinn has dropped any that were not read.
    pub fn note_datagram(&self, len: Option<usize>) {
        if let Some(len) = len {
            self.datagrams.update(|waiting| waiting.saturating_sub(1));
            self.note_read(len);
        } else if self.datagrams.take() > 0 {
            self.note_dropped_input();
        }
    }

    pub fn note_read(&self, len: usize) {
        self.note_peak();
        self.has_read.set(self.has_read.get() || len > 0);
        self.input.set(self.input.get().saturating_sub(len));
        self.lent.set(self.lent.get().saturating_sub(len));
    }

    /// How much more credit the peer is to get, so that input which waits for paused streams holds up no others.
    /// `most_waiting` is what those can have. It is asked only after each eighth of a window of packets.
    pub fn lend(&self, window: usize, most_waiting: impl FnOnce() -> usize) -> Option<usize> {
        if self.arrived.get() < window / 8 {
            return None;
        }
        self.arrived.set(0);
        let waiting = most_waiting().min(window.saturating_mul(MOST_WINDOWS_LENT));
        let more = waiting.checked_sub(self.lent.get()).filter(|&more| more > 0 && waiting >= window / 2)?;
        self.lent.set(waiting);
        Some(more)
    }

    /// No stream has input left.
    pub fn clear_input(&self) {
        self.input.set(0);
    }

    fn held(&self) -> usize {
        let input = self.input.get();
        self.output() + if input > NOISE { input } else { 0 }
    }

    /// Comes before anything that can free memory.
    pub fn note_peak(&self) {
        self.peak.set(self.peak.get().max(self.held()));
    }

    /// What it holds, and how much it has freed since the last call. `None` if there is nothing new to say.
    pub fn take_change(&self) -> Option<(usize, usize)> {
        let held = self.held();
        let freed = self.peak.replace(held).saturating_sub(held).max(self.has_read.take().into());
        (self.reported.replace(held) != held || freed > 0).then_some((held, freed))
    }
}
