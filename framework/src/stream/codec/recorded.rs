//! A layer that a replay cannot run again, such as TLS. The recording has what it delivered, and only the length of what
//! it sent.

use crate::base::error::{Error, Result, catch, catch_as};
use crate::driver::replay::{Failure, Journal, Op, Source};
use crate::driver::{SharedDriver, Token};
use crate::stream::layer::{Decoded, Ending, Layer, Link, Requests};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::net::SocketAddr;
use std::rc::Rc;
use typed_arena::Arena;

/// A replayed call sends at most twice its input plus this many bytes, whatever length the recording claims.
const MOST_EXTRA: usize = 1024 * 1024;

/// What one call did. The entry's data is what it delivered.
#[derive(Serialize, Deserialize)]
struct Step {
    consumed: Result<usize, Failure>,
    sent: usize,
    is_ready: bool,
    buffered: usize,
    has_empty_message: bool,
    has_input_ended: bool,
    wants_removal: bool,
    peer: Option<SocketAddr>,
}

struct RecordedLayer {
    real: Box<dyn Layer>,
    journal: Rc<Journal>,
    source: Source,
    is_ready: bool,
    buffered: usize,
    /// Of all that it has sent.
    sent: u64,
    /// What handlers have been shown of it since its last call.
    stand_ins: Arena<Box<dyn Any>>,
}

pub(super) fn wrap(layer: Box<dyn Layer>, driver: &SharedDriver, stream: Token) -> Box<dyn Layer> {
    let Some(journal) = driver.journal().filter(|_| matches!(catch(|| layer.is_deterministic()), Ok(false))) else {
        return layer;
    };
    let (source, ()) = journal.open(Op::AddLayer, journal.source(stream), "", |_| Ok(())).unwrap_or_default();
    let journal = journal.shared();
    Box::new(RecordedLayer {
        real: layer,
        journal,
        source,
        is_ready: false,
        buffered: 0,
        sent: 0,
        stand_ins: Arena::new(),
    })
}

pub(super) fn downcast<L: Layer>(layer: &dyn Any) -> Option<&L> {
    layer.downcast_ref().map_or_else(|| layer.downcast_ref(), RecordedLayer::expose)
}

impl RecordedLayer {
    fn expose<L: Layer>(&self) -> Option<&L> {
        let layer: &L = (&*self.real as &dyn Any).downcast_ref()?;
        if !self.journal.is_replay()
            && let Some(view) = layer.save_view()
        {
            self.journal.put(Op::LayerView, self.source, &(), &view);
            return Some(layer);
        }
        if let Some(stand_in) =
            self.journal.take(Op::LayerView, self.source).and_then(|((), view)| L::restore_view(&view))
        {
            return self.stand_ins.alloc(Box::new(stand_in)).downcast_ref();
        }
        self.journal.stop(format_args!("a handler looks into the layer {}, which a replay does not run", layer.name()));
        Some(layer)
    }

    /// `real` is given `len` bytes, and returns how many it consumed.
    fn call(
        &mut self,
        op: Op,
        link: &mut Link,
        len: usize,
        real: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<usize>,
    ) -> Result<usize> {
        if self.journal.is_replay() {
            if self.stand_ins.len() > 0 {
                self.stand_ins = Arena::new();
            }
            return Ok(self.replay(op, link, len)?);
        }
        let (delivered, sent) = (link.side.up.len(), link.down.len());
        let result = catch_as(self.real.name(), || {
            let result = real(&mut *self.real, link);
            self.is_ready = self.real.is_ready();
            self.buffered = self.real.buffered();
            result
        });
        let Requests { has_empty_message, has_input_ended, wants_removal, peer } =
            link.side.requests.unwrap_or_default();
        let step = Step {
            consumed: result.as_ref().copied().map_err(Failure::of),
            sent: link.down.len() - sent,
            is_ready: self.is_ready,
            buffered: self.buffered,
            has_empty_message,
            has_input_ended,
            wants_removal,
            peer,
        };
        self.journal.put(op, self.source, &step, &link.side.up[delivered..]);
        Ok(result?)
    }

    fn replay(&mut self, op: Op, link: &mut Link, len: usize) -> Result<usize, Error> {
        let Some((step, delivered)) = self.journal.take::<Step>(op, self.source) else {
            if op == Op::LayerOutput {
                self.send_filler(link, len);
            }
            return Ok(len);
        };
        link.deliver(&delivered);
        self.send_filler(link, step.sent.min(2 * len + MOST_EXTRA));
        self.is_ready = step.is_ready;
        self.buffered = step.buffered;
        let Step { has_empty_message, has_input_ended, wants_removal, peer, .. } = step;
        // Even an empty request would schedule a read, and so change the order of the streams.
        if has_empty_message || has_input_ended || wants_removal || peer.is_some() {
            link.side.requests = Some(Requests { has_empty_message, has_input_ended, wants_removal, peer });
        }
        step.consumed.map_err(Failure::into_error)
    }

    /// It differs from write to write, as ciphertext does, since equal writes can share memory.
    fn send_filler(&mut self, link: &mut Link, len: usize) {
        let start = link.down.len();
        link.down.resize(start + len, 0);
        fastrand::Rng::with_seed(self.source.rotate_left(40) ^ self.sent).fill(&mut link.down[start..]);
        self.sent += len as u64;
    }
}

impl Layer for RecordedLayer {
    fn name(&self) -> &'static str {
        self.real.name()
    }

    fn start(&mut self, link: &mut Link) -> Result {
        self.call(Op::LayerInput, link, 0, |layer, link| layer.start(link).map(|()| 0)).map(drop)
    }

    fn decode(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Decoded> {
        let consumed = self.call(Op::LayerInput, link, input.len(), |layer, link| match layer.decode(link, input)? {
            Decoded::Consumed(count) => Ok(count),
            Decoded::Message(frame) => {
                let (payload, len) = frame.checked(input.len())?.into_parts();
                link.deliver_message(&input[payload]);
                Ok(len)
            }
        });
        consumed.map(Decoded::Consumed)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        self.call(Op::LayerOutput, link, data.len(), |layer, link| layer.write(link, data).map(|()| 0)).map(drop)
    }

    fn write_tagged(&mut self, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
        let write = |layer: &mut dyn Layer, link: &mut Link| layer.write_tagged(link, tag, data).map(|()| 0);
        self.call(Op::LayerOutput, link, data.len(), write).map(drop)
    }

    fn joins_writes(&self) -> bool {
        self.real.joins_writes()
    }

    fn is_deterministic(&self) -> bool {
        false
    }

    fn has_closing_handshake(&self) -> bool {
        self.real.has_closing_handshake()
    }

    fn buffered(&self) -> usize {
        self.buffered
    }

    fn is_ready(&self) -> bool {
        self.is_ready
    }

    fn read_eof(&mut self, link: &mut Link, rest: &[u8]) -> Result {
        self.call(Op::LayerInput, link, 0, |layer, link| layer.read_eof(link, rest).map(|()| 0)).map(drop)
    }

    fn finish(&mut self, link: &mut Link, ending: Ending) -> Result {
        self.call(Op::LayerOutput, link, 0, |layer, link| layer.finish(link, ending).map(|()| 0)).map(drop)
    }
}

impl Drop for RecordedLayer {
    fn drop(&mut self) {
        self.journal.close_source(self.source);
    }
}
