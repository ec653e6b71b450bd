//! How work is named, and who may see it.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

pub const MAX_NAME_CHARS: usize = 128;
/// Of a task's name.
pub const MAX_LABEL_CHARS: usize = 512;

/// In hexadecimal. The names of a project's workspace and of its stack's files come from it.
pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// What a user typed where an id goes. Parsing it is what keeps `../x` out of every path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference<'a> {
    Run(&'a str),
    Batch(&'a str),
    /// `batch` is an id or a name. `name` is any label, and must never become part of a path.
    Task {
        batch: &'a str,
        name: &'a str,
    },
    Name(&'a str),
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        match text.split_once('/') {
            None if is_id('r', text) => Ok(Self::Run(text)),
            None if is_id('b', text) => Ok(Self::Batch(text)),
            None if is_name(text) => Ok(Self::Name(text)),
            Some((batch, name)) if (is_id('b', batch) || is_name(batch)) && is_label(name) => {
                Ok(Self::Task { batch, name })
            }
            _ => Err(Error::invalid(
                format!("{:?} is not an id or a name", text.chars().take(160).collect::<String>()),
                "Use a run id (r-0123456789ab), a batch id (b-...), a name, or BATCH/TASK.",
            )),
        }
    }
}

pub fn is_id(kind: char, text: &str) -> bool {
    let digits = text.strip_prefix(kind).and_then(|rest| rest.strip_prefix('-'));
    digits.is_some_and(|digits| digits.len() == 12 && is_hex(digits))
}

pub(crate) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_name(text: &str) -> bool {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    text.len() <= MAX_NAME_CHARS
        && text.bytes().next().is_some_and(is_word)
        && text.bytes().all(|byte| is_word(byte) || byte == b'.' || byte == b'-')
        && !['r', 'b', 'a'].into_iter().any(|kind| is_id(kind, text))
}

fn is_label(text: &str) -> bool {
    (1..=MAX_LABEL_CHARS).contains(&text.chars().count()) && !text.contains(char::is_control)
}

pub(crate) fn random_hex() -> Result<String> {
    let random =
        crate::sys::random::number().map_err(|cause| Error::system("get random bytes", &cause))?;
    Ok(format!("{:012x}", random >> 16))
}

/// FNV-1a, for short tags and for noticing torn reads. Its values are stored: never change it.
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// Where a piece of work lives, and whose it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub workspace: String,
    /// None for the owner of the state directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
}

/// A caller's point of view.
#[derive(Clone, Debug, Deserialize)]
pub struct Scope {
    #[serde(flatten)]
    pub place: Place,
    /// The caller named its workspace, so that work in any other is not found.
    #[serde(default)]
    pub strict: bool,
}

impl Scope {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str::<Self>(json)
            .ok()
            .filter(|scope| is_name(&scope.place.workspace))
            .ok_or_else(|| Error::invalid("the workspace is not a valid name", "Use A-Z a-z 0-9 _"))
    }

    pub(crate) fn admits(&self, place: &Place) -> bool {
        (!self.strict || self.place.workspace == place.workspace)
            && (self.place.account.is_none() || self.place.account == place.account)
    }
}
