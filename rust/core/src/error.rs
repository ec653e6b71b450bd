//! The one error type, which crosses every process and language boundary unchanged.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    NotFound,
    Conflict,
    Unsupported,
    LimitExceeded,
    TargetUnreachable,
    Storage,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// What the user can do about it.
    pub hint: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: hint.into() }
    }

    pub fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message, hint)
    }

    pub fn not_found(what: &str) -> Self {
        Self::new(
            Code::NotFound,
            format!("no run or batch is known as {what:?}"),
            "List the runs to find its id, and check the workspace. Old work is pruned.",
        )
    }

    pub(crate) fn damaged(path: &Path) -> Self {
        let message = format!("{} is cut short or damaged", path.display());
        Self::new(Code::Storage, message, "Start that work again. Pruning removes what is left.")
    }

    /// Whether it concerns one stored item, and not the caller or a lack of resources.
    pub(crate) fn is_damage(&self) -> bool {
        self.code == Code::Storage
    }

    /// A failure of the operating system that no path explains.
    pub fn system(action: &str, cause: &io::Error) -> Self {
        let message = format!("cannot {action}: {cause}");
        if is_exhaustion(cause) {
            let hint = "Free some processes or descriptors, or raise `ulimit -u` or `ulimit -n`.";
            Self::new(Code::LimitExceeded, message, hint)
        } else {
            let hint = "Set RUNWARD_HOME to a writable directory with free space, on a local \
                        filesystem that has FIFOs and locks. `runward doctor` checks it.";
            Self::new(Code::Storage, message, hint)
        }
    }
}

pub(crate) fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM))
}

/// As what `sudo runward` leaves in a user's state directory is.
pub(crate) fn is_closed_to_us(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EACCES)
}

/// Names the operation and the path in an I/O error.
pub(crate) trait Context<T> {
    fn at(self, action: &str, path: &Path) -> Result<T>;
    fn doing(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn at(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::system(&format!("{action} {}", path.display()), &cause.into()))
    }

    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::system(action, &cause.into()))
    }
}

/// Turns "no such file" into `None`, since files come and go under every reader.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
