//! What is given to `write_from`. A job reads it after the callback, so its checksum goes into a later one, where a
//! checked replay reads it again.

use super::tape::{Side, Tape, Taping};
use crate::base::error::catch;
use crate::base::id::StreamId;
use crate::recording::calls::{self, Call, Method};
use crate::recording::recorder::Recorder;
use crossbeam_channel::{Receiver, Sender};
use std::cell::Cell;
use std::io::{self, Read};

pub(super) type Reader = Box<dyn Read + Send>;

/// Of what a reader has given.
#[derive(Default)]
struct Sum {
    len: u64,
    checksum: crc32fast::Hasher,
    has_ended: bool,
}

impl Sum {
    fn read(&mut self, reader: &mut dyn Read, into: &mut [u8]) -> io::Result<usize> {
        let count = reader.read(into)?;
        self.len += count as u64;
        self.checksum.update(&into[..count.min(into.len())]);
        self.has_ended |= count == 0;
        Ok(count)
    }

    /// Reads as far as the recorded run did, and a byte more if that was to the end.
    fn of(reader: &mut dyn Read, len: u64, had_ended: bool) -> Self {
        let mut sum = Self::default();
        let mut rest = reader.take(len.saturating_add(had_ended.into()));
        let mut room = vec![0; 64 * 1024];
        while rest.limit() > 0 && !sum.has_ended {
            if sum.read(&mut rest, &mut room).is_err_and(|error| error.kind() != io::ErrorKind::Interrupted) {
                break;
            }
        }
        sum
    }

    fn bytes(&self) -> [u8; 5] {
        let [a, b, c, d] = self.checksum.clone().finalize().to_le_bytes();
        [a, b, c, d, self.has_ended.into()]
    }
}

/// With the reader's number.
type Report = (u64, Sum);

/// Reports its sum when it is dropped.
struct Summed {
    reader: Reader,
    number: u64,
    sum: Sum,
    report: Sender<Report>,
}

impl Read for Summed {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.sum.read(&mut self.reader, into)
    }
}

impl Drop for Summed {
    fn drop(&mut self) {
        let _ = self.report.send((self.number, std::mem::take(&mut self.sum)));
    }
}

/// Those of a recorded loop, numbered from 1.
pub(super) struct Readers {
    begun: Cell<u64>,
    noted: Cell<u64>,
    reports: (Sender<Report>, Receiver<Report>),
}

impl Readers {
    pub fn new() -> Self {
        Self { begun: Cell::new(0), noted: Cell::new(0), reports: crossbeam_channel::unbounded() }
    }

    /// Adds the sums that have come to the callback which has just begun.
    #[inline]
    pub fn note_sums(&self, recorder: &Recorder) {
        while self.noted < self.begun
            && let Ok((number, sum)) = self.reports.1.try_recv()
        {
            self.noted.update(|count| count + 1);
            recorder.add_call(Call { method: Method::sum, arguments: [number, sum.len], bytes: &sum.bytes() });
        }
    }
}

impl Tape {
    /// `None` in a replay, which sends nothing.
    pub fn lets_out_reader(&mut self, stream: StreamId, reader: Reader) -> Option<Reader> {
        let (Taping::Record(arguments) | Taping::Replay(arguments)) = self.begin(|| [stream.0.serial()]) else {
            return Some(reader);
        };
        if let Side::Record(recording) = &self.parts().side {
            let Readers { begun, reports, .. } = &recording.readers;
            begun.update(|count| count + 1);
            self.note_answer(Method::write_from, arguments, &begun.get());
            let report = reports.0.clone();
            return Some(Box::new(Summed { reader, number: begun.get(), sum: Sum::default(), report }));
        }
        let number = self.answer(Method::write_from, arguments);
        let replaying = self.replaying_mut();
        if replaying.playback.is_checked() {
            replaying.readers.insert(number, (stream, reader));
        }
        None
    }

    /// Compares the readers whose sums are among these recorded calls. Returns the first difference.
    pub fn check_readers(&mut self, calls: &[u8]) -> Option<String> {
        let readers = &mut self.replaying_mut().readers;
        calls::all(calls).filter(|call| call.method == Method::sum).find_map(|recorded| {
            let [number, len] = recorded.arguments;
            let (stream, mut reader) = readers.remove(&number)?;
            let sum = catch(move || Sum::of(&mut reader, len, recorded.bytes.last() == Some(&1)));
            let is_same = sum.is_ok_and(|sum| sum.len == len && sum.bytes() == recorded.bytes);
            (!is_same).then(|| format!("an earlier `write_from` gave {stream} {len} B, and its reader now has others"))
        })
    }
}
