//! Where the blocks of a recording go.

use super::format::{self, BLOCK_HEADER};
use crate::driver::os::recording;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

/// How many of its last blocks a file on a full disk may give up, to say that it is incomplete.
const BLOCKS_TO_SPARE: usize = 64;

/// What a block begins with.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum Opening {
    #[default]
    Nothing,
    Checkpoint,
    /// What came before the checkpoint is missing.
    CheckpointAfterGap,
}

pub(crate) trait Sink: Send + 'static {
    fn append(&mut self, block: &[u8], opening: Opening) -> io::Result<()>;

    /// Follows a failure. This short block says why the recording has stopped.
    fn end_with(&mut self, block: &[u8]);
}

pub(crate) struct BlockFile {
    file: File,
    len: u64,
    /// Where the last blocks begin.
    starts: VecDeque<u64>,
    has_ended: bool,
}

impl BlockFile {
    /// It writes nothing, so any thread may call it.
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: recording::create_private(path)?, len: 0, starts: VecDeque::new(), has_ended: false })
    }

    pub fn len_with(&self, block: &[u8]) -> u64 {
        self.len.max(format::file_header().len() as u64) + (BLOCK_HEADER + block.len()) as u64
    }

    fn write(&mut self, block: &[u8]) -> io::Result<()> {
        if self.len == 0 {
            self.file.write_all(&format::file_header())?;
        }
        self.file.write_all(&format::block_header(block))?;
        self.file.write_all(block)
    }

    fn replace_end(&mut self, block: &[u8]) -> io::Result<()> {
        // Over what is there, since other files may take the space that a truncation frees.
        self.file.seek(SeekFrom::Start(self.len))?;
        self.write(block)?;
        self.file.set_len(self.len_with(block))
    }
}

impl Sink for BlockFile {
    fn append(&mut self, block: &[u8], _: Opening) -> io::Result<()> {
        if self.has_ended {
            return Err(io::Error::other("another loop has ended it"));
        }
        self.write(block)?;
        if self.starts.len() == BLOCKS_TO_SPARE {
            self.starts.pop_front();
        }
        self.starts.push_back(self.len);
        self.len = self.len_with(block);
        Ok(())
    }

    fn end_with(&mut self, block: &[u8]) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        while self.replace_end(block).is_err()
            && let Some(start) = self.starts.pop_back()
        {
            self.len = start;
        }
    }
}
