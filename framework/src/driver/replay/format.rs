//! The bytes of a recording. Every later release must read them, so a number here never changes its meaning.

use super::Source;
use crate::driver::Signal;
use serde::Serialize;

pub const MAGIC: &[u8] = b"maypole recording\n";
pub const VERSION: u32 = 4;

pub const BLOCK_HEADER: usize = 12;
/// The most data in an entry of output.
pub const LONGEST_OUTPUT: usize = 64 * 1024;
/// The most data in one entry.
pub const LONGEST_DATA: usize = 16 * 1024 * 1024;
pub const LONGEST_BLOCK: usize = 2 * LONGEST_DATA;

/// What a replay does if the program and the recording disagree about an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// It changes nothing, so asking more or less often is no difference.
    Query,
    /// Skipping it is a difference. Asking for one that is not there gets "nothing yet".
    Input,
    /// Skipping it is a difference, and so is doing one that is not there.
    Action,
    /// It comes between two turns.
    Turn,
}

macro_rules! ops {
    ($($name:ident = $number:literal, $class:ident, $noun:literal;)*) => {
        /// The kind of an entry.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Op {
            $($name = $number,)*
        }

        impl Op {
            pub(super) fn from_number(number: u8) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }

            pub(crate) fn class(self) -> Class {
                match self {
                    $(Self::$name => Class::$class,)*
                }
            }

            pub(crate) fn noun(self) -> &'static str {
                match self {
                    $(Self::$name => $noun,)*
                }
            }
        }
    };
}

ops! {
    Start = 1, Input, "the start";
    Wait = 2, Turn, "a wait";
    Woken = 3, Turn, "a wake-up";
    Result = 4, Turn, "a result";
    Message = 5, Turn, "a message";
    Shutdown = 6, Turn, "a request to shut down";
    Stopped = 7, Turn, "the end";
    Finished = 8, Turn, "the end";
    Called = 9, Query, "a callback";

    Clock = 10, Query, "the time";
    Date = 11, Query, "the date";
    HasInput = 12, Query, "a check for input";
    Unread = 13, Query, "a count of input";
    Unsent = 14, Query, "a count of output";
    LocalAddress = 15, Query, "an address";
    PeerAddress = 16, Query, "an address";
    WatchFailed = 17, Query, "an error";
    Budget = 18, Query, "the time until a host's deadline";

    Accept = 20, Input, "an accept";
    Connected = 21, Input, "the outcome of a connect";
    Read = 22, Input, "a read";
    Written = 23, Input, "output going out";
    Receive = 24, Input, "a read of datagrams";
    Datagram = 25, Input, "a datagram";
    Sent = 26, Input, "datagrams going out";
    Broken = 27, Input, "a check for an error";
    Control = 28, Input, "a setting";
    Status = 29, Input, "an exit status";
    GroupAlive = 30, Input, "a check of a process group";
    LayerInput = 31, Input, "decoding";
    LayerOutput = 32, Input, "encoding";
    LayerView = 33, Input, "a look into a layer";

    Output = 40, Action, "output";
    Listen = 41, Action, "a listen";
    Bind = 42, Action, "a bind";
    Connect = 43, Action, "a connect";
    OpenPipe = 44, Action, "the opening of a pipe";
    Spawn = 45, Action, "the start of a process";
    Kill = 46, Action, "a signal to a process";
    Job = 47, Action, "the start of a job";
    Lookup = 48, Action, "a name look-up";
    Resolve = 49, Action, "a name look-up";
    WatchSignal = 50, Action, "a watch for a signal";
    EndOutput = 51, Action, "the end of output";
    Close = 52, Action, "a close";
    AddLayer = 53, Action, "a new layer";
    Broadcast = 54, Action, "output";
    Tagged = 55, Action, "a tagged write";
    File = 56, Action, "an operation on files";

    QuicDue = 60, Query, "a check of QUIC";
    QuicInfo = 61, Query, "the state of a QUIC connection";
    QuicQuery = 62, Query, "the state of a QUIC stream";
    QuicChange = 63, Input, "an event of QUIC";
    QuicOpen = 64, Action, "the opening of a QUIC connection or stream";

    Loop = 70, Turn, "a block of a loop";
    Checkpoint = 71, Turn, "a checkpoint";
    Handler = 72, Turn, "a handler";
    Callback = 73, Turn, "a callback";
    Calls = 74, Turn, "calls";
    Return = 75, Turn, "the end of a callback";
    Part = 76, Turn, "a part of some data";
    Panic = 77, Turn, "a panic";
    Failure = 78, Turn, "a failure";
}

#[derive(Clone)]
pub struct Entry {
    pub op: Op,
    pub source: Source,
    /// In postcard's format.
    pub value: Vec<u8>,
    pub data: Vec<u8>,
}

/// The kind, the source, the lengths of the value and the data, and how far before the entry that data is in its block.
/// With a distance of 0 it follows the value.
pub type EntryHeader = (u8, Source, usize, usize, usize);

pub fn block_header(block: &[u8]) -> [u8; BLOCK_HEADER] {
    let mut header = [0; BLOCK_HEADER];
    header[..4].copy_from_slice(&(block.len() as u32).to_le_bytes());
    header[4..8].copy_from_slice(&crc32fast::hash(block).to_le_bytes());
    let check = crc32fast::hash(&header[..8]);
    header[8..].copy_from_slice(&check.to_le_bytes());
    header
}

/// The block's length and checksum. `None` if the header is damaged.
pub fn parse_block_header(header: &[u8; BLOCK_HEADER]) -> Option<(usize, u32)> {
    let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
    let len = word(0) as usize;
    (word(2) == crc32fast::hash(&header[..8]) && len <= LONGEST_BLOCK).then_some((len, word(1)))
}

pub fn file_header() -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes()].concat()
}

/// In postcard's format, at a fraction of its cost.
#[inline]
pub fn push_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
pub fn push_entry_header(block: &mut Vec<u8>, (op, source, value_len, data_len, distance): EntryHeader) {
    block.push(op);
    for number in [source, value_len as u64, data_len as u64, distance as u64] {
        push_varint(block, number);
    }
}

#[inline]
pub fn push_value(bytes: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, bytes).expect("each value has a known length");
}

/// A signal is known by its place here.
pub const SIGNALS: [Signal; 7] = [
    Signal::Interrupt,
    Signal::Terminate,
    Signal::Hangup,
    Signal::Quit,
    Signal::User1,
    Signal::User2,
    Signal::WindowChange,
];
