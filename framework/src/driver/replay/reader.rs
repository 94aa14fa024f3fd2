//! Reads a recording's entries. It holds one block at a time, whatever the file says.

use super::format::{self, BLOCK_HEADER, Entry, EntryHeader, LONGEST_OUTPUT, MAGIC, VERSION};
use super::{Op, Source};
use crate::base::error::{Error, ErrorKind};
use crate::driver::Output;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::vec;

pub(crate) struct Reader {
    file: Box<dyn Read + Send>,
    pub version: u32,
    /// Its name, if it is one of a folder's files.
    pub name: Option<String>,
    is_pipe: bool,
    block: Vec<u8>,
    at: usize,
    /// Where the block is in the file.
    offset: u64,
    /// The file ends in this block, whose checksum then cannot be checked.
    is_cut: bool,
    /// The output that a broadcast stands for, and the streams that are yet to be given with it.
    broadcast: Option<(Entry, vec::IntoIter<Source>)>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(|error| Error::io("cannot open it", error))?;
        Ok(Self { is_pipe: !path.is_file(), ..Self::new(Box::new(BufReader::new(file)))? })
    }

    pub fn new(file: Box<dyn Read + Send>) -> Result<Self, Error> {
        let mut reader = Self {
            file,
            version: VERSION,
            name: None,
            is_pipe: false,
            block: Vec::new(),
            at: 0,
            offset: 0,
            is_cut: false,
            broadcast: None,
        };
        reader.fill(MAGIC.len() + size_of::<u32>())?;
        let (magic, version) = reader.block.split_at(MAGIC.len().min(reader.block.len()));
        if magic.is_empty() {
            return Err(Error::new(ErrorKind::Protocol, "it is empty"));
        }
        if !MAGIC.starts_with(magic) {
            return Err(Error::new(ErrorKind::Protocol, "it is not a maypole recording"));
        }
        reader.version = version.try_into().map_or(VERSION, u32::from_le_bytes);
        if ![1, VERSION].contains(&reader.version) {
            let problem =
                format_args!("it has format {}, and this release reads formats 1 and {VERSION}", reader.version);
            return Err(Error::new(ErrorKind::Protocol, problem));
        }
        reader.at = reader.block.len();
        Ok(reader)
    }

    fn fill(&mut self, len: usize) -> Result<(), Error> {
        self.offset += self.block.len() as u64;
        self.block.clear();
        self.at = 0;
        let read = self.file.by_ref().take(len as u64).read_to_end(&mut self.block);
        self.is_cut = read.map_err(|error| Error::io("cannot read it", error))? < len;
        Ok(())
    }

    /// Each loop of a recording of handlers reads it for itself.
    pub fn needs_file() -> Error {
        Error::unsupported("a recording of handlers cannot be read from a pipe; save it to a file")
    }

    #[cold]
    pub fn damage(&self, problem: &str) -> Error {
        let name = self.name.as_deref().unwrap_or("it");
        Error::new(
            ErrorKind::Protocol,
            format_args!("{name} is damaged in the block at byte {}: {problem}", self.offset),
        )
    }

    /// `None` at the end of the file. A broadcast is given as output to each of its streams.
    pub fn next(&mut self) -> Result<Option<Entry>, Error> {
        loop {
            if let Some((output, streams)) = &mut self.broadcast
                && let Some(source) = streams.next()
            {
                return Ok(Some(Entry { source, ..output.clone() }));
            }
            match self.next_in_file()? {
                Some(entry) if entry.op == Op::Broadcast => {
                    self.broadcast =
                        Some(split_broadcast(entry).ok_or_else(|| self.damage("a broadcast makes no sense"))?);
                }
                Some(entry) if entry.op == Op::Loop && self.is_pipe => return Err(Self::needs_file()),
                other => return Ok(other),
            }
        }
    }

    /// Goes past the rest of the block, and gives its memory back.
    pub fn skip_block(&mut self) {
        self.offset += self.block.len() as u64;
        self.block = Vec::new();
        self.at = 0;
    }

    fn next_in_file(&mut self) -> Result<Option<Entry>, Error> {
        while self.at == self.block.len() {
            if self.is_cut {
                return Ok(None);
            }
            self.fill(BLOCK_HEADER)?;
            let Ok(header) = self.block[..].try_into() else { return Ok(None) };
            let (len, checksum) =
                format::parse_block_header(header).ok_or_else(|| self.damage("its header is wrong"))?;
            self.fill(len)?;
            if !self.is_cut && crc32fast::hash(&self.block) != checksum {
                return Err(self.damage("its checksum is wrong"));
            }
        }
        match self.parse() {
            None if !self.is_cut => Err(self.damage("an entry makes no sense")),
            entry => Ok(entry),
        }
    }

    fn parse(&mut self) -> Option<Entry> {
        let (before, rest) = self.block.split_at(self.at);
        let ((op, source, value_len, data_len, distance), rest): (EntryHeader, _) =
            postcard::take_from_bytes(rest).ok()?;
        let (value, rest) = rest.split_at_checked(value_len)?;
        let (data, rest) = match distance {
            0 => rest.split_at_checked(data_len)?,
            _ => (before[before.len().checked_sub(distance)?..].get(..data_len)?, rest),
        };
        let entry = Entry { op: Op::from_number(op)?, source, value: value.to_vec(), data: data.to_vec() };
        self.at = self.block.len() - rest.len();
        Some(entry)
    }
}

fn split_broadcast(Entry { value, data, .. }: Entry) -> Option<(Entry, vec::IntoIter<Source>)> {
    let (event, streams): (u64, Vec<Source>) = postcard::from_bytes(&value).ok()?;
    let value = postcard::to_stdvec(&(event, Output::Write)).ok()?;
    (data.len() <= LONGEST_OUTPUT).then(|| (Entry { op: Op::Output, source: 0, value, data }, streams.into_iter()))
}
