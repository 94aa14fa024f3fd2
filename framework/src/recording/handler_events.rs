//! The events of a recording of handlers.

use super::Event;
use super::calls::{Call, Cursor, Method};
use super::loop_reader::{Happening, Step, Visit};
use super::steps::Steps;
use super::values::Outcome;
use crate::base::error::Error;

/// `callbacks` counts them.
pub(crate) fn event_of(step: &Step, callbacks: &mut u64, loops: usize) -> Event {
    *callbacks += u64::from(matches!(step.happening, Happening::Visit(_)));
    let Step { loop_index, time, .. } = *step;
    let mut event = Event { number: *callbacks, loop_index, time, is_in_group: loops > 1, ..Event::default() };
    match &step.happening {
        Happening::Panic(text) => event.detail("panic", format_args!("PANIC: {text}")),
        Happening::Failure(_, failure) => event.detail("failure", format_args!("THE RUN FAILS: {failure}")),
        Happening::Stopped(reason) => event.detail("stopped", format_args!("THE RECORDER STOPPED: {reason}")),
        Happening::Begins(after) => {
            event.detail("begins", format_args!("THE OLDEST FILE BEGINS HERE, after {after} callbacks"))
        }
        Happening::Visit(visit) => {
            event.set_handler(&visit.description.name);
            event.handler_number = Some(visit.handler);
            event.duration = visit.end.as_ref().map(|(duration, _)| *duration);
            event.name = visit.callback.name().into();
            event.stream = visit.callback.stream().map(|stream| stream.0.serial());
            event.text = visit.callback.arguments(&visit.data);
            event
        }
    }
}

pub(crate) fn output_of(callback: &Event, call: Call<'_>) -> Event {
    let name = if call.method == Method::send_to { "datagram".into() } else { format!("{:?}", call.method) };
    Event { stream: Some(call.arguments[0]), data: call.output().1.into(), ..callback.detail(&name, call) }
}

/// How the callback ended, unless that was well.
pub(crate) fn end_of(callback: &Event, visit: &Visit) -> Option<Event> {
    match (&visit.end, &visit.panic) {
        (Some((_, Outcome::Succeeded)), _) => None,
        (Some((_, Outcome::Failed(error))), _) => Some(callback.detail("failure", format_args!("FAILED: {error}"))),
        (_, Some(text)) => Some(callback.detail("panic", format_args!("PANIC: {text}"))),
        (Some((_, Outcome::Panicked(_))), None) => Some(callback.detail("panic", "PANIC")),
        (None, None) => Some(callback.detail("unfinished", "THE RECORDING LACKS THE END OF THIS CALLBACK")),
    }
}

pub(super) struct HandlerEvents {
    pub steps: Steps,
    callbacks: u64,
    /// The callback whose output is being given.
    visit: Option<(Event, Box<Visit>, Cursor)>,
}

impl HandlerEvents {
    pub fn new(steps: Steps) -> Self {
        Self { steps, callbacks: 0, visit: None }
    }

    fn next_detail(&mut self) -> Option<Event> {
        let (callback, visit, cursor) = self.visit.as_mut()?;
        if let Some(call) = std::iter::from_fn(|| cursor.next(&visit.calls)).find(|call| call.method.is_output()) {
            return Some(output_of(callback, call));
        }
        let (callback, visit, _) = self.visit.take()?;
        end_of(&callback, &visit)
    }

    pub fn next(&mut self) -> Result<Option<Event>, Error> {
        if let Some(detail) = self.next_detail() {
            return Ok(Some(detail));
        }
        let Some(step) = self.steps.next()? else { return Ok(None) };
        let mut event = event_of(&step, &mut self.callbacks, self.steps.loops());
        if let Happening::Visit(mut visit) = step.happening {
            let data = std::mem::take(&mut visit.data);
            self.visit = Some((event.clone(), visit, Cursor::default()));
            event.data = data;
        }
        Ok(Some(event))
    }
}
