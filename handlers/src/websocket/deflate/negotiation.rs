//! Agreeing on compression, in the header `Sec-WebSocket-Extensions`.

use super::Compression;
use std::fmt::{self, Display};

const NAME: &str = "permessage-deflate";
const MOST_WINDOW_BITS: u8 = 15;

/// What was agreed, from this end's view.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::websocket) struct Agreement {
    /// Our messages may refer to earlier ones.
    pub sends_with_context: bool,
    pub receives_with_context: bool,
    /// The base 2 logarithm of how far back our messages may refer.
    pub window_bits: u8,
}

#[derive(Default)]
struct Parameters {
    server_no_context_takeover: bool,
    client_no_context_takeover: bool,
    server_max_window_bits: Option<u8>,
    /// An offer may have it with no value.
    client_max_window_bits: Option<Option<u8>>,
}

/// Splits at each `separator` that is not in a quoted string.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(crate::http::unquoted(separator)).map(str::trim).filter(|item| !item.is_empty())
}

fn window_bits(value: &str) -> Option<u8> {
    let digits = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value);
    (8..=MOST_WINDOW_BITS).find(|bits| bits.to_string() == digits)
}

impl Parameters {
    /// `None` for another extension, and for a parameter that is unknown, malformed or repeated.
    fn parse(extension: &str) -> Option<Self> {
        let mut parts = split(extension, ';');
        parts.next().filter(|name| name.eq_ignore_ascii_case(NAME))?;
        let mut found = Self::default();
        for part in parts {
            let (name, bits) = match part.split_once('=') {
                Some((name, value)) => (name.trim(), Some(window_bits(value.trim())?)),
                None => (part, None),
            };
            let is_repeated = match (name.to_ascii_lowercase().as_str(), bits) {
                ("server_no_context_takeover", None) => std::mem::replace(&mut found.server_no_context_takeover, true),
                ("client_no_context_takeover", None) => std::mem::replace(&mut found.client_no_context_takeover, true),
                ("server_max_window_bits", Some(bits)) => found.server_max_window_bits.replace(bits).is_some(),
                ("client_max_window_bits", bits) => found.client_max_window_bits.replace(bits).is_some(),
                _ => return None,
            };
            if is_repeated {
                return None;
            }
        }
        Some(found)
    }

    fn asking_for(compression: Compression) -> Self {
        let is_per_message = compression == Compression::PerMessage;
        Self {
            server_no_context_takeover: is_per_message,
            client_no_context_takeover: is_per_message,
            ..Self::default()
        }
    }
}

impl Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)?;
        if self.server_no_context_takeover {
            f.write_str("; server_no_context_takeover")?;
        }
        if self.client_no_context_takeover {
            f.write_str("; client_no_context_takeover")?;
        }
        if let Some(bits) = self.server_max_window_bits {
            write!(f, "; server_max_window_bits={bits}")?;
        }
        if self.client_max_window_bits.is_some() {
            f.write_str("; client_max_window_bits")?;
        }
        Ok(())
    }
}

/// What a client asks for.
pub(in crate::websocket) fn offer(compression: Compression) -> String {
    Parameters { client_max_window_bits: Some(None), ..Parameters::asking_for(compression) }.to_string()
}

/// A server takes the first offer that it understands. Returns its answer too.
pub(in crate::websocket) fn accept<'a>(
    headers: impl Iterator<Item = &'a str>,
    compression: Compression,
) -> Option<(Agreement, String)> {
    let offer = headers.flat_map(|list| split(list, ',')).find_map(Parameters::parse)?;
    let mut answer = Parameters::asking_for(compression);
    answer.server_no_context_takeover |= offer.server_no_context_takeover;
    answer.client_no_context_takeover |= offer.client_no_context_takeover;
    answer.server_max_window_bits = offer.server_max_window_bits;
    let agreement = Agreement {
        sends_with_context: !answer.server_no_context_takeover,
        receives_with_context: !answer.client_no_context_takeover,
        window_bits: answer.server_max_window_bits.unwrap_or(MOST_WINDOW_BITS),
    };
    Some((agreement, answer.to_string()))
}

/// A client refuses anything but an answer to what it offered.
pub(in crate::websocket) fn check_answer<'a>(
    headers: impl Iterator<Item = &'a str>,
    offered: Option<Compression>,
) -> Result<Option<Agreement>, String> {
    let mut agreement = None;
    for extension in headers.flat_map(|list| split(list, ',')) {
        let answer = Parameters::parse(extension).filter(|answer| answer.client_max_window_bits != Some(None));
        let (Some(answer), Some(compression), None) = (answer, offered, agreement) else {
            return Err(format!("the server chose an extension that was not offered: {extension:?}"));
        };
        agreement = Some(Agreement {
            sends_with_context: compression == Compression::WithContext && !answer.client_no_context_takeover,
            receives_with_context: !answer.server_no_context_takeover,
            window_bits: answer.client_max_window_bits.flatten().unwrap_or(MOST_WINDOW_BITS),
        });
    }
    Ok(agreement)
}
