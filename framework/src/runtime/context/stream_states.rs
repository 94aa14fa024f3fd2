//! Methods for the values that handlers keep with a stream.

use super::Scope;
use crate::base::id::StreamId;
use std::panic::{self, AssertUnwindSafe};

/// # A stream's states
impl<A: ?Sized> Scope<'_, A> {
    /// Attaches `state` to the stream, replacing any value of the same type. The value is dropped after `on_close`.
    ///
    /// A stream holds one value of each type, so a helper with a private type cannot disturb a handler's.
    pub fn set_state<T: 'static>(&mut self, stream: StreamId, state: T) {
        if let Some(extensions) = self.state.tape.states_to_set(&mut self.state.streams, stream) {
            match extensions.get_mut() {
                Some(old) => *old = state,
                None => extensions.add(Box::new(state)),
            }
        }
    }

    /// The stream's state of type `T`.
    pub fn state<T: 'static>(&self, stream: StreamId) -> Option<&T> {
        self.state.tape.states::<T>(&self.state.streams, stream)?.get()
    }

    /// Returns a mutable reference to the stream's state of type `T`.
    ///
    /// To use the state and the context together, call [`with_state`](Self::with_state).
    pub fn state_mut<T: 'static>(&mut self, stream: StreamId) -> Option<&mut T> {
        self.state.tape.states_mut::<T>(&mut self.state.streams, stream)?.get_mut()
    }

    /// Removes the stream's state of the type `T`, and returns it. This works in [`on_close`](crate::Handler::on_close)
    /// too.
    pub fn take_state<T: 'static>(&mut self, stream: StreamId) -> Option<T> {
        self.state.tape.states_mut::<T>(&mut self.state.streams, stream)?.take().map(|state| *state)
    }

    /// Calls `code` with the stream's [state](Scope::set_state) and the context, so that it can use both.
    ///
    /// Returns `None` if the stream has no state of type `T`.
    ///
    /// The state is removed from the stream while `code` runs, so `code` cannot also reach it through the context.
    pub fn with_state<T: 'static, R>(
        &mut self,
        stream: StreamId,
        code: impl FnOnce(&mut T, &mut Self) -> R,
    ) -> Option<R> {
        let mut state = self.state.tape.states_mut::<T>(&mut self.state.streams, stream)?.take()?;
        // `on_close` needs the state after an isolated panic too.
        let result = panic::catch_unwind(AssertUnwindSafe(|| code(&mut state, self)));
        // If `code` set another of the type, that one stands.
        let extensions = self.state.tape.states_to_set(&mut self.state.streams, stream);
        if let Some(extensions) = extensions.filter(|extensions| extensions.get::<T>().is_none()) {
            extensions.add(state);
        }
        Some(result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }
}
