//! Random numbers, for names that must not collide.

use std::io;

/// Linked to a static glibc, the `getrandom` crate keeps `/dev/urandom` open instead. A forked
/// keeper closes that descriptor, and would then read whichever file took its number.
#[cfg(target_os = "linux")]
pub fn number() -> io::Result<u64> {
    use rustix::rand::{GetRandomFlags, getrandom};

    // The kernel never cuts so small a request short.
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

#[cfg(not(target_os = "linux"))]
pub fn number() -> io::Result<u64> {
    getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))
}
