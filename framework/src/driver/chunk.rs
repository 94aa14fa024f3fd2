//! One blocking read, for a job to make.

use crate::error::{Error, Result, catch};
use std::io::{ErrorKind, Read};

/// What a job brings back.
pub(crate) struct Chunk {
    pub reader: Box<dyn Read + Send>,
    pub bytes: Result<Vec<u8>, Error>,
}

impl Chunk {
    pub fn read(mut reader: Box<dyn Read + Send>, most: usize) -> Self {
        let mut bytes = vec![0; most];
        let count = loop {
            match catch(|| reader.read(&mut bytes)) {
                Ok(Err(error)) if error.kind() == ErrorKind::Interrupted => {}
                Ok(result) => break result.map_err(|error| Error::io("cannot read what is to be sent", error)),
                Err(panic) => break Err(Error::panic("the reader given to `write_from`", panic)),
            }
        };
        Self { reader, bytes: count.map(|count| (bytes.truncate(count), bytes).1) }
    }
}
