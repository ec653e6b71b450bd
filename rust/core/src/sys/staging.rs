//! A large `input` travels as a file in memory, so that no message or heap has to hold it.

use std::fs::File;
use std::io::Write;

/// Input up to this size is cheaper inside a message.
pub const INLINE_BYTES: usize = 64 << 10;

/// None for a small input, and where there are no such files or `ulimit -f` forbids this one.
pub fn stage(input: &[u8]) -> Option<File> {
    if input.len() <= INLINE_BYTES {
        return None;
    }
    let mut file = File::from(super::shared::create(0).ok()?);
    file.write_all(input).ok()?;
    Some(file)
}
