//! Streams that are no sockets, and may work in one direction only.

use super::Kind;
use crate::base::error::{Error, Result};
use crate::base::table::{Index, Key};
use crate::driver::PipeEnd;
use crate::stream::Streams;
use crate::stream::conn::Stream;
use crate::stream::input::Input;
use crate::stream::options::{Settings, StreamOptions, Transport};
use crate::stream::output::WriteState;
use std::sync::Arc;
use std::time::Duration;

pub(crate) fn open(streams: &mut Streams, owner: Index, pipe: PipeEnd) -> Result<Key, Error> {
    let options = match pipe {
        PipeEnd::Stdout | PipeEnd::Stderr => StreamOptions::new().flush_timeout(Duration::MAX),
        _ => StreamOptions::new(),
    };
    let results = match pipe {
        PipeEnd::Stdout => Some("stdout"),
        PipeEnd::Writer(_) => Some("a `Pipe::writer`"),
        _ => None,
    };
    let opened = streams.driver().open_pipe(streams.next_key().index(), pipe);
    let opened = opened.map_err(|error| Error::io("cannot open a pipe", error))?;

    let settings = Arc::new(Settings { results, ..Settings::new(options, Transport::Pipe) });
    let mut stream = Stream::new(settings, Kind::Pipe { received: 0 });
    match opened.readable {
        Some(readable) => stream.input.note_readable(readable),
        None => stream.input = Input::FINISHED,
    }
    if !opened.can_write {
        stream.output.set_state(WriteState::Shut);
    }
    Ok(streams.insert(owner, stream, |conn| {
        conn.begin();
        conn.schedule_read();
    }))
}
