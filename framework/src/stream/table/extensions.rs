//! The values that handlers keep with a stream, one of each type.

use crate::base::error::drop_guarded;
use crate::base::table::Key;
use std::any::Any;

#[derive(Default)]
pub(crate) struct Extensions(Vec<Box<dyn Any>>);

/// What ends with the stream. Some of the keys may have gone stale.
#[derive(Default)]
pub(crate) struct Tied {
    pub handlers: Vec<Key>,
    pub timers: Vec<Key>,
}

impl Extensions {
    pub fn get<T: 'static>(&self) -> Option<&T> {
        self.0.iter().find_map(|state| state.downcast_ref())
    }

    pub fn get_mut<T: 'static>(&mut self) -> Option<&mut T> {
        self.0.iter_mut().find_map(|state| state.downcast_mut())
    }

    pub fn take<T: 'static>(&mut self) -> Option<Box<T>> {
        let place = self.0.iter().position(|state| state.is::<T>())?;
        self.0.swap_remove(place).downcast().ok()
    }

    /// There must be none of its type.
    pub fn add<T: 'static>(&mut self, state: Box<T>) {
        self.0.reserve_exact(1);
        self.0.push(state);
    }

    pub fn values(&self) -> impl Iterator<Item = &dyn Any> {
        self.0.iter().map(|state| &**state)
    }

    pub fn values_mut(&mut self) -> &mut Vec<Box<dyn Any>> {
        &mut self.0
    }

    pub fn tied_handlers(&self) -> &[Key] {
        self.get::<Tied>().map_or(&[], |tied| &tied.handlers)
    }

    pub fn tied(&mut self) -> &mut Tied {
        if self.get::<Tied>().is_none() {
            self.add(Box::<Tied>::default());
        }
        self.get_mut().expect("it has just been added")
    }

    pub(super) fn into_tied(mut self) -> Tied {
        self.take().map(|tied| *tied).unwrap_or_default()
    }
}

impl Drop for Extensions {
    // One by one, since a second destructor that panicked while the first unwinds would abort the process.
    fn drop(&mut self) {
        for state in self.0.drain(..) {
            drop_guarded(state);
        }
    }
}
