//! Where a context's calls are written down, or answered from.

use super::answer::{Answer, Argument, variant_of};
use super::guess::guess;
use super::readers::{Reader, Readers};
use super::states::{Known, Seen};
use super::wrapper::Recorded;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::Key;
use crate::base::text::short_type_name;
use crate::driver::replay::{Encodings, LATEST, ReplayOptions};
use crate::driver::{Output, SharedDriver};
use crate::mailbox::address::Address;
use crate::recording::Event;
use crate::recording::calls::{self, Call, Method};
use crate::recording::handler_events::output_of;
use crate::recording::playback::Playback;
use crate::recording::recorder::Recorder;
use crate::runtime::dyn_handler::DynHandler;
use crate::runtime::handle::Handle;
use std::any::{Any, type_name};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};
use typed_arena::Arena;

/// Ids that a replay makes up begin here, far from all recorded ones.
const FIRST_NEW_ID: NonZeroU64 = NonZeroU64::new(1 << 39).unwrap();

/// Which calls are taped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Off,
    /// The handler cannot save, so only people will read them.
    Outputs,
    All,
    /// The handler is saving. Its clock stands still, as it will when it is restored.
    Frozen,
}

pub(crate) enum Taping {
    No,
    Record([u64; 2]),
    Replay([u64; 2]),
}

/// How a replay finds the instance for a recorded handler.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claim {
    /// By its type, and how many of that type the program has spawned before.
    SetUp(String, u64),
    /// A replayed handler has spawned it, with this recorded id.
    Child(u64),
}

pub(super) struct Recording {
    pub recorder: Rc<Recorder>,
    /// The handler that is running, and the number of the latest checkpoint.
    pub visitor: Cell<(u64, u64)>,
    /// By the streams' indices.
    pub seen: RefCell<Vec<Seen>>,
    pub readers: Readers,
    /// The types of states that have been warned of.
    pub unencoded: RefCell<BTreeSet<&'static str>>,
}

#[derive(Default)]
pub(super) struct Replaying {
    pub playback: Playback,
    pub options: ReplayOptions,
    pub event: Event,
    /// The id that the handler of that event had.
    pub handler: Option<HandlerId>,
    /// By their numbers, until they are compared.
    pub readers: BTreeMap<u64, (StreamId, Reader)>,
    pub print_failure: OnceCell<Error>,
    /// By their numbers.
    pub streams: BTreeMap<u64, Known>,
    /// The layers that this callback has looked into.
    pub stand_ins: Arena<Box<dyn Any>>,
    pub claims: Vec<(Claim, Key)>,
    new_ids: Cell<u64>,
}

pub(super) enum Side {
    Record(Recording),
    Replay(Box<Replaying>),
}

pub(super) struct Parts {
    pub mode: Cell<Mode>,
    pub is_in_callback: bool,
    pub encodings: Encodings,
    /// When the present callback began.
    pub time: Duration,
    pub start: Instant,
    pub start_date: Duration,
    ordinals: BTreeMap<&'static str, u64>,
    pub side: Side,
}

/// It is empty unless the loop's handlers are recorded or replayed.
#[derive(Default)]
pub(crate) struct Tape(pub(super) Option<Box<Parts>>);

impl Tape {
    pub fn recording(recorder: Rc<Recorder>, encodings: &Encodings) -> Self {
        let start = recorder.start_time();
        let start_date = recorder.start_date();
        let recording = Recording {
            recorder,
            visitor: Cell::default(),
            seen: RefCell::default(),
            readers: Readers::new(),
            unencoded: RefCell::default(),
        };
        Self::new(Side::Record(recording), encodings, start, start_date)
    }

    pub fn replaying(options: &ReplayOptions, encodings: &Encodings, start: Instant, start_date: Duration) -> Self {
        let replaying = Replaying { options: options.clone(), ..Replaying::default() };
        Self::new(Side::Replay(Box::new(replaying)), encodings, start, start_date)
    }

    fn new(side: Side, encodings: &Encodings, start: Instant, start_date: Duration) -> Self {
        Self(Some(Box::new(Parts {
            mode: Cell::new(Mode::Off),
            is_in_callback: false,
            encodings: encodings.with_built_in(),
            time: Duration::ZERO,
            start,
            start_date,
            ordinals: BTreeMap::new(),
            side,
        })))
    }

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn parts(&self) -> &Parts {
        self.0.as_ref().expect("only a loop with a tape records or replays handlers")
    }

    pub(super) fn parts_mut(&mut self) -> &mut Parts {
        self.0.as_mut().expect("only a loop with a tape records or replays handlers")
    }

    fn recorder(&self) -> Option<&Recorder> {
        if let Side::Record(recording) = &self.0.as_ref()?.side { Some(&recording.recorder) } else { None }
    }

    pub fn has_stopped(&self) -> bool {
        self.recorder().is_some_and(Recorder::has_stopped)
    }

    /// In a replayed callback, the id that its handler had.
    #[inline]
    pub fn replayed_id(&self) -> Option<HandlerId> {
        let parts = self.0.as_ref().filter(|parts| parts.is_in_callback)?;
        if let Side::Replay(replaying) = &parts.side { replaying.handler } else { None }
    }

    /// Stands for the address of that handler.
    pub fn replayed_address<M: 'static>(&self) -> Option<Address<M>> {
        self.replayed_id().map(Address::unlisted)
    }

    /// A top-level handler has failed, or with `None` the run fails for a loss.
    pub fn note_failure(&self, handler: Option<Key>, failure: &Error) {
        if let Some(recorder) = self.recorder() {
            recorder.note_failure(handler.map_or(0, Key::serial), failure);
        }
    }
}

/// New handlers.
impl Tape {
    pub fn wrap<H: ?Sized>(&mut self, key: Key, handler: Box<dyn DynHandler>) -> Box<dyn DynHandler> {
        let Some(parts) = &mut self.0 else { return handler };
        let name = type_name::<H>();
        let ordinal = (!parts.is_in_callback).then(|| {
            let count = parts.ordinals.entry(name).or_default();
            std::mem::replace(count, *count + 1)
        });
        match &mut parts.side {
            Side::Record(recording) => {
                Box::new(Recorded::new(handler, HandlerId(key), name, ordinal, recording.recorder.clone()))
            }
            Side::Replay(replaying) => {
                replaying.claims.extend(ordinal.map(|ordinal| (Claim::SetUp(name.into(), ordinal), key)));
                handler
            }
        }
    }

    /// In a replay, the handle gets the id of the recorded child of that type.
    pub fn note_child<H: ?Sized, M: 'static>(&mut self, child: Handle<H, M>) -> Handle<H, M> {
        match self.begin(|| [type_name::<H>().number()]) {
            Taping::No => {}
            Taping::Record(arguments) => self.note_answer(Method::spawn, arguments, &child.id()),
            Taping::Replay(arguments) => {
                let recorded: HandlerId = self.answer(Method::spawn, arguments);
                self.replaying_mut().claims.push((Claim::Child(recorded.0.serial()), child.id().0));
                return Handle::new(Address::unlisted(recorded));
            }
        }
        child
    }
}

/// Calls.
impl Tape {
    #[inline(always)]
    pub fn begin<const N: usize>(&self, arguments: impl FnOnce() -> [u64; N]) -> Taping {
        let Some(parts) = self.0.as_ref().filter(|parts| parts.mode.get() == Mode::All) else { return Taping::No };
        let mut padded = [0; 2];
        padded[..N].copy_from_slice(&arguments());
        if let Side::Replay(_) = parts.side {
            return Taping::Replay(padded);
        }
        // Do not record calls nested in this one. A replay returns the recorded answer, and so never makes them.
        parts.mode.set(Mode::Off);
        Taping::Record(padded)
    }

    #[cold]
    pub fn note_answer<T: Answer>(&self, method: Method, arguments: [u64; 2], answer: &T) {
        self.parts().mode.set(Mode::All);
        if let Some(recorder) = self.recorder() {
            recorder.add_answer(method, arguments, |bytes| answer.put(bytes));
        }
    }

    pub(super) fn replaying_ref(&self) -> &Replaying {
        let Side::Replay(replaying) = &self.parts().side else { unreachable!("only a replay has answers") };
        replaying
    }

    pub(super) fn replaying_mut(&mut self) -> &mut Replaying {
        let Side::Replay(replaying) = &mut self.parts_mut().side else { unreachable!("only a replay has answers") };
        replaying
    }

    #[cold]
    pub fn answer<T: Answer>(&self, method: Method, arguments: [u64; 2]) -> T {
        let replaying = self.replaying_ref();
        let recorded = replaying.playback.answer(method, arguments);
        if let Some(answer) = recorded.and_then(T::take) {
            return answer;
        }
        if recorded.is_some() {
            replaying.playback.differ(format_args!("a replay cannot give the answer of `{method:?}`"));
        }
        replaying.new_ids.update(|count| count + 1);
        let new = Key::unlisted(FIRST_NEW_ID.saturating_add(replaying.new_ids.get()));
        let guess = T::take(&guess(self.parts(), replaying, method, arguments)).or_else(|| T::guess(new));
        guess.expect("each answer is an `Option`, a `Result` or has a default")
    }

    /// Whether the next recorded call has found that its stream had ended.
    pub fn is_next_answer_gone(&self) -> bool {
        let answer = self.replaying_ref().playback.next_action().and_then(|call| Result::<(), Error>::take(call.bytes));
        matches!(answer, Some(Err(error)) if error.kind() == ErrorKind::Gone)
    }

    fn reading(&self, method: Method, frozen: Duration, real: impl FnOnce() -> Duration) -> Duration {
        match self.begin(|| []) {
            Taping::No if self.parts().mode.get() == Mode::Frozen => frozen,
            Taping::No => real(),
            Taping::Replay(arguments) => Duration::from_nanos(LATEST).min(self.answer(method, arguments)),
            Taping::Record(arguments) => {
                let reading = real();
                self.note_answer(method, arguments, &reading);
                reading
            }
        }
    }

    #[inline]
    pub fn now(&self, driver: &SharedDriver) -> Instant {
        let Some(parts) = &self.0 else { return driver.now() };
        parts.start + self.reading(Method::now, parts.time, || driver.now().saturating_duration_since(parts.start))
    }

    pub fn system_time(&self, driver: &SharedDriver) -> SystemTime {
        let real = || driver.time_source().system_time();
        let Some(parts) = &self.0 else { return real() };
        let since_1970 = || real().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        SystemTime::UNIX_EPOCH + self.reading(Method::system_time, parts.start_date + parts.time, since_1970)
    }

    /// Notes what a handler does to a stream. False in a replay, where that is all.
    #[inline(always)]
    pub fn lets_out(&self, stream: StreamId, output: Output, data: &[u8]) -> bool {
        self.0.as_ref().is_none_or(|parts| parts.lets_out(stream.0.serial(), output, data))
    }

    /// Like `lets_out`, for the same write as the last. That saves comparing them.
    #[inline(always)]
    pub fn lets_out_again(&self, stream: StreamId, data: &[u8]) -> bool {
        match self.0.as_deref() {
            None => true,
            Some(Parts { side: Side::Record(recording), mode, .. }) => {
                if matches!(mode.get(), Mode::Outputs | Mode::All) {
                    recording.recorder.add_write_again(stream.0.serial());
                }
                true
            }
            Some(parts) => parts.lets_out(stream.0.serial(), Output::Write, data),
        }
    }

    #[inline(always)]
    pub fn note_tag<T: Any>(&self, stream: StreamId, tag: &T) {
        if let Some(parts) = &self.0 {
            parts.note_tag(stream.0.serial(), tag, type_name::<T>(), variant_of(tag));
        }
    }
}

impl Parts {
    #[inline(never)]
    fn lets_out(&self, stream: u64, output: Output, data: &[u8]) -> bool {
        if matches!(self.mode.get(), Mode::Off | Mode::Frozen) {
            return true;
        }
        let (method, to) = match output {
            Output::Write => (Method::write, None),
            Output::Datagram(to) => (Method::send_to, Some(to)),
            Output::ShutdownWrite => (Method::shutdown_write, None),
            Output::Close => (Method::close, None),
            Output::Abort => (Method::abort, None),
        };
        match &self.side {
            Side::Record(recording) if method == Method::write => recording.recorder.add_write(stream, data),
            Side::Record(recording) => recording.recorder.add_output(method, stream, to, data),
            Side::Replay(replaying) => {
                let mut room = Vec::new();
                let bytes = calls::digest(to, data, &mut room);
                replaying.note_output(Call { method, arguments: [stream, data.len() as u64], bytes }, data);
            }
        }
        matches!(self.side, Side::Record(_))
    }

    /// Its type and variant, and its value if that has an encoding.
    #[inline(never)]
    fn note_tag(&self, stream: u64, tag: &dyn Any, name: &str, variant: u64) {
        if self.mode.get() != Mode::All {
            return;
        }
        let value = self.encodings.of_type(tag.type_id()).and_then(|encoding| encoding.encode_any(tag).ok());
        let joined = value.map(|value| [short_type_name(name).as_bytes(), b" ", &value].concat());
        let bytes = joined.as_deref().unwrap_or(short_type_name(name).as_bytes());
        let call = Call { method: Method::tag, arguments: [stream, variant], bytes };
        match &self.side {
            Side::Record(recording) => recording.recorder.add_call(call),
            Side::Replay(replaying) => replaying.playback.check(call),
        }
    }
}

impl Replaying {
    fn note_output(&self, call: Call<'_>, data: &[u8]) {
        self.playback.check(call);
        if matches!(call.method, Method::write | Method::send_to) {
            self.options.note_write(call.arguments[0], data);
        }
        if let Err(error) = self.options.print(std::fmt::from_fn(|f| write!(f, "{}", output_of(&self.event, call)))) {
            self.print_failure.get_or_init(|| error);
        }
    }
}
