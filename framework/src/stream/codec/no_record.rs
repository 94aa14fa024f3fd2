//! `recorded.rs` without the feature `record`. It compiles to nothing.

use crate::driver::{SharedDriver, Token};
use crate::stream::layer::Layer;
use std::any::Any;

pub(super) fn wrap(layer: Box<dyn Layer>, _: &SharedDriver, _: Token) -> Box<dyn Layer> {
    layer
}

pub(super) fn downcast<L: Layer>(layer: &dyn Any) -> Option<&L> {
    layer.downcast_ref()
}
