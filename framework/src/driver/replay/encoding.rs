//! How values that come from other threads are turned into bytes and back.

use super::Failure;
use super::journal::Value;
use crate::base::error::{Error, Result, catch_as};
use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

pub(crate) struct Encoding<T> {
    pub encode: fn(&T) -> Result<Vec<u8>>,
    pub decode: fn(&[u8]) -> Result<T>,
}

impl<T> Encoding<T> {
    pub fn to_bytes(self, value: &T) -> Result<Vec<u8>, Error> {
        let encoded = catch_as("its encoding", || (self.encode)(value));
        encoded.map_err(|error| Error::custom(format_args!("cannot encode a {}", type_name::<T>()), error.into()))
    }

    pub fn to_value(self, bytes: &[u8]) -> Result<T, Error> {
        let decoded = catch_as("its encoding", || (self.decode)(bytes));
        decoded.map_err(|error| Error::custom(format_args!("cannot decode a {}", type_name::<T>()), error.into()))
    }
}

impl<T> Clone for Encoding<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Encoding<T> {}

/// An `Encoding`, for values whose type is known only at run time.
pub(crate) trait AnyEncoding: Any + Send + Sync + RefUnwindSafe {
    fn type_name(&self) -> &'static str;
    fn encode_any(&self, value: &dyn Any) -> Result<Vec<u8>, Error>;
    fn decode_any(&self, bytes: &[u8]) -> Result<Box<dyn Any>, Error>;
}

impl<T: 'static> AnyEncoding for Encoding<T> {
    fn type_name(&self) -> &'static str {
        type_name::<T>()
    }

    fn encode_any(&self, value: &dyn Any) -> Result<Vec<u8>, Error> {
        self.to_bytes(value.downcast_ref().expect("an encoding is found by the value's type"))
    }

    fn decode_any(&self, bytes: &[u8]) -> Result<Box<dyn Any>, Error> {
        Ok(Box::new(self.to_value(bytes)?))
    }
}

/// One for each type at most.
#[derive(Clone, Default)]
pub(crate) struct Encodings(BTreeMap<TypeId, Arc<dyn AnyEncoding>>);

impl Encodings {
    pub fn set<T: 'static>(&mut self, encoding: Encoding<T>) {
        self.0.insert(TypeId::of::<T>(), Arc::new(encoding));
    }

    /// Unlike postcard, MessagePack describes itself, which tagged enums, skipped fields and JSON values need. serde
    /// reads the fields of such enums in their form for people, so all are written in that.
    pub fn set_serde<T: Value + 'static>(&mut self) {
        self.set(Encoding::<T> {
            encode: |value| {
                let mut bytes = Vec::new();
                value.serialize(&mut rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable())?;
                Ok(bytes)
            },
            decode: |bytes| {
                Ok(T::deserialize(&mut rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable())?)
            },
        });
    }

    fn set_postcard<T: Value + 'static>(&mut self) {
        self.set(Encoding::<T> { encode: to_bytes, decode: from_bytes });
    }

    pub fn get<T: 'static>(&self) -> Option<Encoding<T>> {
        (&**self.of_type(TypeId::of::<T>())? as &dyn Any).downcast_ref().copied()
    }

    pub fn of_type(&self, kind: TypeId) -> Option<&Arc<dyn AnyEncoding>> {
        self.0.get(&kind)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<dyn AnyEncoding>> {
        self.0.values().find(|encoding| encoding.type_name() == name)
    }

    /// `T`, alone and in each of the usual wrappers.
    fn add_plain<T: Value + 'static>(&mut self) {
        self.set_postcard::<T>();
        self.set_postcard::<Option<T>>();
        self.set(Encoding::<io::Result<T>> {
            encode: |result| to_bytes(&result.as_ref().map_err(Failure::of_io)),
            decode: |bytes| Ok(from_bytes::<Result<T, Failure>>(bytes)?.map_err(Failure::into_io)),
        });
        self.set_postcard::<Result<T, Error>>();
        self.set(Encoding::<Result<T>> {
            encode: |result| to_bytes(&result.as_ref().map_err(ToString::to_string)),
            decode: |bytes| Ok(from_bytes::<Result<T, String>>(bytes)?.map_err(Into::into)),
        });
    }

    /// These, and those that need not be given.
    pub fn with_built_in(&self) -> Self {
        let mut all = Self::default();
        all.add_plain::<()>();
        all.add_plain::<bool>();
        all.add_plain::<i8>();
        all.add_plain::<i16>();
        all.add_plain::<isize>();
        all.add_plain::<u8>();
        all.add_plain::<u16>();
        all.add_plain::<f32>();
        all.add_plain::<i32>();
        all.add_plain::<i64>();
        all.add_plain::<u32>();
        all.add_plain::<u64>();
        all.add_plain::<usize>();
        all.add_plain::<f64>();
        all.add_plain::<String>();
        all.add_plain::<Vec<u8>>();
        all.add_plain::<Vec<String>>();
        all.set_postcard::<crate::driver::disk::Findings>();
        // The format stores these as bare bytes.
        all.set(Encoding { encode: |()| Ok(Vec::new()), decode: |_| Ok(()) });
        all.set(Encoding::<Vec<u8>> { encode: |bytes| Ok(bytes.clone()), decode: |bytes| Ok(bytes.to_vec()) });
        all.set(Encoding::<String> {
            encode: |text| Ok(text.clone().into()),
            decode: |bytes| Ok(str::from_utf8(bytes)?.into()),
        });
        all.set(Encoding::<Result<(), Error>> {
            encode: |result| encode_result(result.as_ref().map(|()| &[][..])),
            decode: |bytes| Ok(decode_result(bytes)?.map(drop)),
        });
        all.set(Encoding::<Result<Vec<u8>, Error>> {
            encode: |result| encode_result(result.as_deref()),
            decode: |bytes| Ok(decode_result(bytes)?.map(<[u8]>::to_vec)),
        });
        all.0.extend(self.0.clone());
        all
    }
}

impl fmt::Debug for Encodings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} encodings", self.0.len())
    }
}

fn to_bytes(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(value)?)
}

fn from_bytes<T: Value>(bytes: &[u8]) -> Result<T> {
    Ok(postcard::from_bytes(bytes)?)
}

fn encode_result(result: Result<&[u8], &Error>) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_stdvec(&result.err().map(Failure::of))?;
    bytes.extend(result.unwrap_or_default());
    Ok(bytes)
}

fn decode_result(bytes: &[u8]) -> Result<Result<&[u8], Error>> {
    let (failure, rest): (Option<Failure>, _) = postcard::take_from_bytes(bytes)?;
    Ok(failure.map_or(Ok(rest), |failure| Err(failure.into_error())))
}
