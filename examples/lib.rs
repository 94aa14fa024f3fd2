//! Helper code that the examples share, unrelated to maypole.

#[cfg(feature = "window")]
pub mod canvas;
