//! Close frames, and the faults that end a connection with one.

use maypole::{BoxError, Error, ErrorKind};

pub(super) const NORMAL: u16 = 1000;
pub(super) const GOING_AWAY: u16 = 1001;
pub(super) const PROTOCOL_ERROR: u16 = 1002;
/// Never sent: it stands for a close frame with no code.
pub(super) const NO_STATUS: u16 = 1005;
pub(super) const INVALID_DATA: u16 = 1007;
pub(super) const TOO_BIG: u16 = 1009;
pub(super) const INTERNAL_ERROR: u16 = 1011;

/// By IANA's registry of close codes, with the ranges for libraries and for private use.
pub(super) fn may_be_sent(code: u16) -> bool {
    matches!(code, 1000..=1003 | 1007..=1014 | 3000..=4999)
}

/// What the peer has done wrong.
#[derive(Debug)]
pub(super) enum Violation {
    Protocol(&'static str),
    InvalidData(&'static str),
    /// With the limit.
    TooLong(usize),
}

impl Violation {
    pub const NOT_UTF_8: Self = Self::InvalidData("text is not UTF-8");

    pub fn code(&self) -> u16 {
        match self {
            Self::Protocol(_) => PROTOCOL_ERROR,
            Self::InvalidData(_) => INVALID_DATA,
            Self::TooLong(_) => TOO_BIG,
        }
    }

    pub fn into_error(self) -> BoxError {
        match self {
            Self::Protocol(problem) | Self::InvalidData(problem) => {
                Error::new(ErrorKind::Protocol, "WebSocket").caused_by(problem).into()
            }
            Self::TooLong(limit) => too_long("message", limit),
        }
    }
}

pub(super) fn too_long(what: &str, limit: usize) -> BoxError {
    Error::new(ErrorKind::FrameTooLong, format_args!("WebSocket: {what} too long: the limit is {limit} bytes")).into()
}

#[derive(Debug, Clone)]
pub(super) struct CloseFrame {
    pub code: u16,
    pub reason: String,
}

impl CloseFrame {
    pub fn new(code: u16) -> Self {
        Self { code, reason: String::new() }
    }

    pub fn parse(payload: &[u8]) -> Result<Self, Violation> {
        if payload.is_empty() {
            return Ok(Self::new(NO_STATUS));
        }
        let (code, reason) = payload.split_first_chunk().ok_or(Violation::Protocol("a close frame has half a code"))?;
        let code = u16::from_be_bytes(*code);
        if !may_be_sent(code) {
            return Err(Violation::Protocol("the peer closed with an illegal status code"));
        }
        Ok(Self { code, reason: str::from_utf8(reason).map_err(|_| Violation::NOT_UTF_8)?.into() })
    }

    /// For the peer's frame. The codes from 3000 on mean what the application says.
    pub fn check(&self) -> Result<(), BoxError> {
        let Self { code, reason } = self;
        if matches!(*code, NORMAL | GOING_AWAY | NO_STATUS | 3000..) {
            return Ok(());
        }
        let reason = if reason.is_empty() { String::new() } else { format!(" and the reason {reason:?}") };
        let problem = format_args!("WebSocket: the peer has closed with the code {code}{reason}");
        Err(Error::new(ErrorKind::Protocol, problem).into())
    }

    pub fn payload(&self) -> Vec<u8> {
        if self.code == NO_STATUS { Vec::new() } else { [&self.code.to_be_bytes(), self.reason.as_bytes()].concat() }
    }
}
