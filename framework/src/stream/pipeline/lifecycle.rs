//! Adding, starting and finishing a stream's layers, and acting on their handshakes and failures.

use super::layer::{Ending, Layer, LayerFactory};
use super::stack::{Handshake, Stack};
use crate::base::error::{Error, Result};
use crate::stream::conn::{Conn, Stream};
use crate::stream::output::WriteState;
use crate::stream::schedule::Pending;
use std::mem;

/// A write passes down by recursion, so this keeps it to a small part of a thread's stack.
const MOST_LAYERS: usize = 128;

impl Stream {
    #[inline]
    fn handshake(&self) -> Handshake {
        self.pipeline.layers().map_or(Handshake::None, Stack::handshake)
    }

    /// A layer is waiting for the peer. A stream that is closing waits too only if output depends on it.
    #[inline]
    pub(in crate::stream) fn awaits_handshake(&self) -> bool {
        let is_in_progress = self.handshake() == Handshake::InProgress;
        is_in_progress && (self.is_open() || self.output.has_waiting()) || self.output.held() > 0
    }

    /// Its owner is to get `on_handshake` now, paused or not.
    #[inline]
    pub(in crate::stream) fn has_handshake_to_announce(&self) -> bool {
        self.handshake() == Handshake::Finished && self.is_open() && !self.pending.has(Pending::ARRIVAL)
    }

    pub(in crate::stream) fn has_closing_handshake(&self) -> bool {
        self.pipeline.layers().is_some_and(Stack::has_closing_handshake)
    }

    pub fn is_handshaking(&self) -> bool {
        self.is_open() && self.handshake() != Handshake::None
    }
}

impl Conn<'_> {
    pub fn add_layer(&mut self, layer: Box<dyn Layer>) {
        if !self.accepts("a layer") {
            return;
        }
        if self.stream.output.has_waiting() {
            return self.close_with(Error::invalid("cannot add a layer before `write_from` has finished"));
        }
        if self.stream.pipeline.depth() == MOST_LAYERS {
            return self.close_with(Error::invalid(format_args!("cannot add a layer: the limit is {MOST_LAYERS}")));
        }
        if self.stream.pipeline.depth() == 0 {
            // What was written before must not be taken for writes that the layer is to join.
            self.store_batch();
        }
        #[cfg(feature = "record")]
        let layer = super::recorded::wrap(layer, &self.shared.driver, self.token());
        self.stream.pipeline.parts().layers.push(layer);
        if let Some(framer) = self.stream.pipeline.framer() {
            framer.restart();
        }
        self.stream.output.stop_gathering();
        self.start_layers();
        self.schedule_read();
    }

    #[inline]
    pub(in crate::stream) fn add_layers(&mut self, factories: &[LayerFactory]) {
        for factory in factories {
            match factory.make() {
                Ok(layer) => self.add_layer(layer),
                Err(error) => return self.close_with(error),
            }
        }
    }

    pub(in crate::stream) fn start_layers(&mut self) {
        while !self.stream.kind.is_connecting()
            && let Some(layers) = self.stream.pipeline.layers_mut()
            && let Some(started) = layers.start_next(self.stream.kind.peer(), &mut self.shared.layer_buffers)
        {
            self.after_layers(started);
        }
    }

    #[cold]
    pub(super) fn remove_layer(&mut self, level: usize) {
        // The batch is for the old bottom layer or for the socket, and the new one must not take it for its own.
        self.encode_batch();
        self.store_batch();
        // Encoding may have failed, and then all layers are gone.
        let Some(layers) = self.stream.pipeline.layers_mut() else { return };
        layers.remove(level);
        self.stream.output.stop_gathering();
        self.set_layer_memory(0);
        self.stream
            .pipeline
            .0
            .take_if(|parts| parts.layers.len() == 0 && parts.framer.is_none() && parts.held.is_none());
    }

    /// Lets the layers send their last bytes, unless there is something to wait for first.
    #[inline(never)]
    pub(in crate::stream) fn finish_layers(&mut self) {
        self.encode_batch();
        if self.stream.output.has_waiting() || self.stream.awaits_handshake() {
            return;
        }
        while let Some(layers) = self.stream.pipeline.layers_mut()
            && let Some(finished) = layers.finish_next(&mut self.shared.layer_buffers)
        {
            self.after_layers(finished);
            self.encode_batch();
        }
    }

    /// Follows each call to the layers. Queues what they have produced, and closes the stream if they failed.
    #[inline(always)]
    pub(super) fn after_layers(&mut self, result: Result<(), Error>) {
        let queued = self.queue_layer_output();
        if let Err(error) = result.and(queued) {
            self.fail_layers(error);
        } else if self.stream.pipeline.layers_mut().is_some_and(Stack::take_changes) {
            self.save_delivered();
            self.update_handshake();
        }
    }

    #[inline(never)]
    fn update_handshake(&mut self) {
        let Some(layers) = self.stream.pipeline.layers_mut() else { return };
        let held = layers.held();
        let has_new_handshake_state = layers.update_handshake();
        let has_new_held = held != self.stream.output.held() && self.stream.output.can_send();
        if has_new_held {
            self.queue().set_held(held);
        }
        if has_new_handshake_state {
            self.set_handshake_timer(self.stream.handshake() == Handshake::InProgress);
        }
        if has_new_held || has_new_handshake_state {
            self.schedule_flush();
            self.schedule_read();
            self.update_deadline();
        }
    }

    /// Finishes the layers under the one that failed, and then removes them all.
    #[cold]
    fn fail_layers(&mut self, error: Error) {
        if let Some(layers) = self.stream.pipeline.layers_mut() {
            layers.set_ending(Ending::Failed(error.kind()), false);
        }
        // Any further failure ends this, and only the first is reported.
        while self.try_to_encode_batch().is_ok()
            && let Some(layers) = self.stream.pipeline.layers_mut()
            && let Some(finished) = layers.finish_next(&mut self.shared.layer_buffers)
            && self.queue_layer_output().and(finished).is_ok()
        {}
        self.save_delivered();

        // With the layers gone, what is not encoded yet would go out as it is.
        if self.stream.output.takes_writes() {
            self.stream.output.set_state(WriteState::Finishing);
        }
        let layers = mem::take(&mut self.stream.pipeline.parts().layers);
        let mut lost = layers.held();
        if let Some(queue) = self.stream.output.queue_mut() {
            queue.set_held(0);
            lost += queue.discard_waiting();
            if layers.joins_writes() {
                lost += queue.take_batch().len();
            }
        }
        self.count_discarded(lost);
        drop(layers);
        self.set_layer_memory(0);

        self.schedule_flush();
        self.schedule_read();
        self.with_future_in_step(|conn| conn.close_with(error));
        self.update_deadline();
    }
}
