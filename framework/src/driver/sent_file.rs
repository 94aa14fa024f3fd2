//! A file that is being sent. Its end is an error if a truncation has brought that forward.

use std::fs::File;
use std::io::{self, Read, Seek};

pub(crate) struct SentFile {
    file: File,
    /// The first job asks for it, since that may wait for the disk.
    first_len: Option<u64>,
}

impl SentFile {
    pub fn new(file: File) -> Self {
        Self { file, first_len: None }
    }

    /// For taking bytes from it in another way. Only `read` may then say that it has ended.
    pub(super) fn begin(&mut self) -> &File {
        if self.first_len.is_none() {
            self.first_len = Some(self.len().unwrap_or(0));
        }
        &self.file
    }

    fn len(&self) -> Option<u64> {
        self.file.metadata().ok().filter(|found| found.is_file()).map(|found| found.len())
    }

    /// An early end alone shows nothing, since the files of `/sys` claim more bytes than they have.
    fn check_end(&mut self) -> io::Result<()> {
        let first_len = self.first_len.unwrap_or(0);
        let is_early = self.file.stream_position().is_ok_and(|position| position < first_len);
        if is_early && let Some(len) = self.len().filter(|&len| len < first_len) {
            let problem = format!("the file was truncated from {first_len} to {len} bytes");
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, problem));
        }
        Ok(())
    }
}

impl Read for SentFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.begin().read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            self.check_end()?;
        }
        Ok(count)
    }
}
