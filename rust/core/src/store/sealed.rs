//! A value that is rewritten in place, behind a checksum that exposes a torn read.
//!
//! Replacing by rename would cost a flush on ext4, and a new block on a full disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ids::checksum;

pub fn write(file: &File, value: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_string(value)?;
    file.write_all_at(format!("{:016x} {json}\n", checksum(json.as_bytes())).as_bytes(), 0)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    (0..4).map_while(|_| std::fs::read(path).ok()).find_map(|bytes| decode(&bytes))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let line = bytes.split(|&byte| byte == b'\n').next()?;
    let (sum, json) = str::from_utf8(line).ok()?.split_once(' ')?;
    (u64::from_str_radix(sum, 16) == Ok(checksum(json.as_bytes()))).then_some(())?;
    serde_json::from_str(json).ok()
}
