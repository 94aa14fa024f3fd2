use maypole::{Error, ErrorKind};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const LARGEST_FILE: u64 = 1024 * 1024;

/// A way to log in to NATS. The `Debug` output contains no secrets.
#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    /// A user and a password.
    Password {
        /// The user's name.
        user: String,
        /// The password.
        password: String,
    },
    /// A token.
    Token(String),
    /// The seed of a user's NKey, which begins with `SU`.
    NKey(String),
    /// The text of a `.creds` file, with a JWT and a seed.
    Creds(String),
}

impl Credentials {
    /// Reads a `.creds` file, or a file with an NKey's seed, of at most 1 MiB. This blocks.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let failure =
            |kind| Error::new(ErrorKind::Io(kind), format_args!("cannot read NATS credentials from {path:?}"));
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
        read.map_err(|error| failure(error.kind()).caused_by(error))?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        let Some(seed) = text.lines().map(str::trim).find(|line| line.starts_with("SU")) else {
            return Err(failure(io::ErrorKind::InvalidData)
                .caused_by("it has no line with a user's seed, which begins with SU"));
        };
        if nkeys::KeyPair::from_seed(seed).is_err() {
            return Err(failure(io::ErrorKind::InvalidData).caused_by("its seed is cut short or damaged"));
        }
        Ok(if text.contains("BEGIN NATS USER JWT") {
            Self::Creds(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
        } else {
            Self::NKey(seed.into())
        })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}
