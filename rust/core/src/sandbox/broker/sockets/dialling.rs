//! Connecting a caller's socket without ever waiting inside the call.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};

use crate::sandbox::broker::serving::{Answer, Caller, Wait};
use crate::sys::sockets;

/// Connects a socket to an address that has been allowed.
pub type Dial = Box<dyn Fn(BorrowedFd) -> Result<()>>;

pub struct Attempt {
    pub result: Result<()>,
    is_blocking: bool,
}

impl Attempt {
    /// The flags belong to the caller's descriptor too, so they are put back at once.
    pub fn make(socket: &OwnedFd, dial: &Dial) -> Result<Self> {
        let flags = fcntl_getfl(socket)?;
        if flags.contains(OFlags::NONBLOCK) {
            return Ok(Self { result: dial(socket.as_fd()), is_blocking: false });
        }

        fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
        let result = dial(socket.as_fd());
        fcntl_setfl(socket, flags)?;
        Ok(Self { result, is_blocking: true })
    }

    /// A Unix socket says `EAGAIN` when its listener's queue is full.
    pub fn must_wait(&self) -> bool {
        self.is_blocking
            && matches!(self.result, Err(Errno::INPROGRESS | Errno::ALREADY | Errno::AGAIN))
    }
}

/// Dials again whenever there may be news. For TCP, that gives the outcome of the first attempt.
pub fn wait(socket: Rc<OwnedFd>, dial: Dial, is_tcp: bool) -> Result<Answer> {
    let patience = sockopt::socket_timeout(&socket, Timeout::Send)?;
    let until = patience.and_then(|patience| Instant::now().checked_add(patience));
    let timed_out = if is_tcp { Errno::INPROGRESS } else { Errno::AGAIN };
    // An unconnected Unix socket always counts as writable, so that one is tried at intervals.
    let writable = is_tcp.then(|| rustix::io::fcntl_dupfd_cloexec(&socket, 0)).transpose()?;

    let resume = move |_: &Caller| {
        let result = match Attempt::make(&socket, &dial) {
            Ok(attempt) if !attempt.must_wait() => attempt.result,
            Ok(_) if until.is_none_or(|until| Instant::now() < until) => return None,
            Ok(_) => Err(timed_out),
            Err(cause) => Err(cause),
        };
        Some(Answer::Done(result.map(|()| 0)))
    };
    let lingers = !sockets::can_copy_descriptors();
    Ok(Answer::Later(Wait { writable, lingers, resume: Box::new(resume) }))
}
