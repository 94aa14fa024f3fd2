//! What the examples share that has nothing to do with maypole.

#[cfg(feature = "window")]
pub mod canvas;
