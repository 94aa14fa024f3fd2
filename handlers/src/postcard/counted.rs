//! Counts the elements of a message's sequences and maps. One that takes no bytes never reaches postcard's input, so five
//! bytes could otherwise announce billions.

use super::depth::Depth;
use serde::de::{DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor};
use std::any::type_name;
use std::cell::Cell;
use std::fmt;

pub(super) struct Allowance {
    /// How many more there may be. `None` once there have been too many.
    elements: Cell<Option<usize>>,
    pub depth: Depth,
}

impl Allowance {
    pub fn new(elements: usize) -> Self {
        Self { elements: Cell::new(Some(elements)), depth: Depth::new() }
    }

    pub fn is_exceeded(&self) -> bool {
        self.elements.get().is_none()
    }
}

/// Wraps each of serde's roles, so that whatever that hands on is wrapped too.
pub(super) struct Counted<'a, T> {
    inner: T,
    allowance: &'a Allowance,
    /// The length comes from the message, as for a sequence or a map. A tuple's length comes from its type.
    is_open_ended: bool,
}

impl<'a, T> Counted<'a, T> {
    pub fn new(inner: T, allowance: &'a Allowance) -> Self {
        Self { inner, allowance, is_open_ended: false }
    }

    fn count<V, E: Error>(&self, element: Option<V>) -> Result<Option<V>, E> {
        if self.is_open_ended && element.is_some() {
            self.allowance.elements.update(|left| left?.checked_sub(1));
        }
        if self.allowance.is_exceeded() { Err(E::custom("too many elements")) } else { Ok(element) }
    }
}

/// Methods that hand on a visitor.
macro_rules! wrap_visitor {
    ($is_open_ended:literal: $($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, Self::Error> {
            let _level = self.allowance.depth.enter::<Self::Error>(type_name::<V>())?;
            let visitor = Counted { inner: visitor, allowance: self.allowance, is_open_ended: $is_open_ended };
            self.inner.$method($($argument,)* visitor)
        }
    )*};
}

/// Methods for values that contain no others.
macro_rules! keep_visitor {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Counted<'_, D> {
    type Error = D::Error;

    wrap_visitor!(true: deserialize_seq() deserialize_map());
    wrap_visitor! {
        false:
        deserialize_option()
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: Names)
        deserialize_enum(name: &'static str, variants: Names)
    }
    keep_visitor! {
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64 deserialize_unit
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
    }
    // postcard refuses these.
    keep_visitor!(deserialize_any deserialize_identifier deserialize_ignored_any);

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// It has only the methods that postcard calls for the values above.
impl<'de, V: Visitor<'de>> Visitor<'de> for Counted<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_unit<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_unit()
    }

    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(Counted::new(value, self.allowance))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(Counted::new(value, self.allowance))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(Counted { inner: elements, allowance: self.allowance, is_open_ended: self.is_open_ended })
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(Counted { inner: entries, allowance: self.allowance, is_open_ended: true })
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(Counted::new(variant, self.allowance))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Counted<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(Counted::new(value, self.allowance))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Counted<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let element = self.inner.next_element_seed(Counted::new(seed, self.allowance))?;
        self.count(element)
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint().min(self.allowance.elements.get())
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Counted<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let key = self.inner.next_key_seed(Counted::new(seed, self.allowance))?;
        self.count(key)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(Counted::new(seed, self.allowance))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint().min(self.allowance.elements.get())
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Counted<'a, A> {
    type Error = A::Error;
    type Variant = Counted<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, content) = self.inner.variant_seed(seed)?;
        Ok((name, Counted::new(content, self.allowance)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Counted<'_, A> {
    type Error = A::Error;

    wrap_visitor!(false: tuple_variant(len: usize) struct_variant(fields: Names));

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(Counted::new(seed, self.allowance))
    }
}
