//! Arguments, paths and input are bytes, and JSON holds only text.
//!
//! A byte that is not UTF-8 is written as the lone surrogate `\udc80` to `\udcff`. That is
//! Python's `surrogateescape`, so `json.loads` gives back what `os.fsdecode` would.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OsText(pub Vec<u8>);

impl OsText {
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl From<&Path> for OsText {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().to_vec())
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(&self.0) {
            return serializer.serialize_str(text);
        }
        let mut json = String::from('"');
        for chunk in self.0.utf8_chunks() {
            let quoted = serde_json::to_string(chunk.valid()).map_err(ser::Error::custom)?;
            json.push_str(&quoted[1..quoted.len() - 1]);
            for byte in chunk.invalid() {
                write!(json, "\\udc{byte:02x}").map_err(ser::Error::custom)?;
            }
        }
        json.push('"');
        RawValue::from_string(json).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asked for bytes, serde_json lets lone surrogates through, encoded as WTF-8.
        deserializer.deserialize_bytes(Wtf8)
    }
}

struct Wtf8;

impl de::Visitor<'_> for Wtf8 {
    type Value = OsText;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E: de::Error>(self, mut rest: &[u8]) -> Result<OsText, E> {
        let mut bytes = Vec::with_capacity(rest.len());
        while let Some(at) = memchr::memchr(0xed, rest) {
            bytes.extend_from_slice(&rest[..at]);
            rest = match &rest[at..] {
                [_, high @ (0xb2 | 0xb3), low, after @ ..] => {
                    bytes.push((high & 3) << 6 | low & 0x3f);
                    after
                }
                other => {
                    bytes.push(0xed);
                    &other[1..]
                }
            };
        }
        bytes.extend_from_slice(rest);
        Ok(OsText(bytes))
    }
}
