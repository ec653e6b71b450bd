//! Operations that take time, as steps that never sleep. The host sleeps between them.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

use super::Client;
use crate::{Error, Result};

pub enum Step {
    /// The reply. Nothing may be asked of the operation after this.
    Done(String),
    /// Step again when a descriptor is readable or the time has come. Until then they stay open.
    Sleep { descriptors: Vec<RawFd>, until: Option<Instant> },
    /// Step again at once, on a thread that may be kept busy.
    Slow,
}

impl Step {
    pub(super) fn sleep<Fd: AsFd>(on: &[Fd], until: Option<Instant>) -> Self {
        let descriptors = on.iter().map(|descriptor| descriptor.as_fd().as_raw_fd()).collect();
        Self::Sleep { descriptors, until }
    }
}

pub trait Operation: Send {
    /// A step that comes early does no harm.
    fn step(&mut self, client: &Client) -> Result<Step>;

    /// To be called last, whether or not the operation is done. It withdraws nothing.
    fn close(&mut self, client: &Client);
}

pub(super) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

pub(super) fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("replies serialize")
}

pub fn parse<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| Error::invalid(format!("the request is malformed: {cause}"), ""))
}
