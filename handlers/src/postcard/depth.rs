//! Stops a recursive type from overflowing the stack.
//!
//! Other types have a depth that no message can change. Large arrays can take much stack all the same, most of all in a
//! debug build, so the stack alone cannot decide.

use serde::de::Error;
use std::cell::{Cell, RefCell};

/// Beyond this much stack, no type may contain itself.
const MOST_STACK: usize = 256 * 1024;

pub(super) struct Depth {
    stack_at_start: usize,
    /// The visitors under way that began beyond the limit.
    deep_visitors: RefCell<Vec<&'static str>>,
    is_exceeded: Cell<bool>,
}

fn stack_position() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

impl Depth {
    pub fn new() -> Self {
        Self { stack_at_start: stack_position(), deep_visitors: RefCell::default(), is_exceeded: Cell::new(false) }
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.get()
    }

    /// Keep the result while the visitor with this type name runs.
    pub fn enter<E: Error>(&self, visitor: &'static str) -> Result<Option<Level<'_>>, E> {
        if self.stack_at_start.abs_diff(stack_position()) <= MOST_STACK {
            return Ok(None);
        }
        let mut visitors = self.deep_visitors.borrow_mut();
        if visitors.contains(&visitor) {
            self.is_exceeded.set(true);
            return Err(E::custom("too deep"));
        }
        visitors.push(visitor);
        Ok(Some(Level(self)))
    }
}

pub(super) struct Level<'a>(&'a Depth);

impl Drop for Level<'_> {
    fn drop(&mut self) {
        self.0.deep_visitors.borrow_mut().pop();
    }
}
