//! One stream of a program's output, and a foreground caller's copy of it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use crate::sys::channel::Channel;
use crate::sys::fifo;
use crate::sys::poll::Poll;
use crate::sys::signal::Inbox;

/// A program that fills its pipe gets one of this size, which cuts the wake-ups of a flood.
pub const WIDE_PIPE_BYTES: usize = 1 << 18;

/// A foreground caller's copy of a stream.
pub struct Tee {
    /// From `runward-shell`, this may also be its host's own socket or file.
    pub(super) pipe: OwnedFd,
    is_socket: bool,
    pub(super) unsent: VecDeque<u8>,
    /// The reader gets no further output. The pipe is closed once `unsent` has been written.
    is_closing: bool,
    /// It is let go of once `unsent` has been written.
    pub(super) held_link: Option<Rc<Channel>>,
}

/// Writes what fits. False means that the reader has gone.
pub(super) fn write_some(pipe: &OwnedFd, queue: &mut VecDeque<u8>) -> bool {
    write_with(|bytes| rustix::io::write(pipe, bytes), queue)
}

fn write_with(write: impl Fn(&[u8]) -> Result<usize, Errno>, queue: &mut VecDeque<u8>) -> bool {
    while !queue.is_empty() {
        match write(queue.as_slices().0) {
            Ok(written) => drop(queue.drain(..written)),
            Err(Errno::AGAIN | Errno::INTR) => break,
            Err(_) => return false,
        }
    }
    true
}

impl Tee {
    /// The flags of a socket or a file are shared with the caller, so they are left as they are.
    fn new(pipe: OwnedFd) -> io::Result<Self> {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(&pipe)?.st_mode);
        if kind.is_fifo() {
            fifo::set_nonblocking(&pipe)?;
        }
        let (is_socket, unsent) = (kind.is_socket(), VecDeque::new());
        Ok(Self { pipe, is_socket, unsent, is_closing: false, held_link: None })
    }

    /// As [`write_some`].
    fn write_some(&mut self) -> bool {
        if !self.is_socket {
            return write_some(&self.pipe, &mut self.unsent);
        }
        // A host's sandbox may deny every other call that sends.
        let send = |bytes: &[u8]| {
            let mut control = SendAncillaryBuffer::default();
            rustix::net::sendmsg(
                &self.pipe,
                &[IoSlice::new(bytes)],
                &mut control,
                SendFlags::DONTWAIT,
            )
        };
        write_with(send, &mut self.unsent)
    }

    /// Writes what fits, and returns whether there may be more to write later.
    fn send(&mut self) -> bool {
        let has_reader = self.write_some();
        if self.unsent.is_empty() {
            self.held_link = None;
        }
        has_reader && !(self.is_closing && self.unsent.is_empty())
    }

    pub fn flush(mut self, inbox: &Inbox) {
        while self.write_some() && !self.unsent.is_empty() && !inbox.told_to_quit() {
            let mut poll = Poll::new();
            poll.writable((), &self.pipe);
            poll.readable((), inbox);
            poll.wait(None).for_each(|()| inbox.clear());
        }
    }
}

#[derive(Default)]
pub(super) struct Outlet {
    /// None if nothing more will come through us.
    pub pipe: Option<OwnedFd>,
    /// The program's end. We hold it so that we never see an end of file, which would mean nothing.
    /// A program can close its output and live on, or exit while a descendant keeps it open.
    pub far_end: Option<OwnedFd>,
    /// The stream behaves like one pipe from the program to the caller. Each learns when the other
    /// closes its end, and the output of leftovers still reaches the caller.
    pub is_transparent: bool,
    /// Our end is made non-blocking before its first read, which a silent stream never has.
    pub has_been_read: bool,
    pub widened: bool,
    pub tee: Option<Tee>,
    pub spool: Option<File>,
}

impl Outlet {
    pub fn new((pipe, far_end): (OwnedFd, OwnedFd), tee: Option<OwnedFd>) -> io::Result<Self> {
        let tee = tee.map(Tee::new).transpose()?;
        Ok(Self { pipe: Some(pipe), far_end: Some(far_end), tee, ..Self::default() })
    }

    pub fn transparent(ends: (OwnedFd, OwnedFd), callers: OwnedFd) -> io::Result<Self> {
        Ok(Self { is_transparent: true, ..Self::new(ends, Some(callers))? })
    }

    /// The program writes to the caller's own descriptor.
    pub fn direct(callers: OwnedFd) -> Self {
        Self { far_end: Some(callers), is_transparent: true, ..Self::default() }
    }

    pub fn program_started(&mut self) {
        if self.is_transparent {
            self.far_end = None;
        }
    }

    pub fn copy_to_tee(&mut self, bytes: &[u8]) {
        let Some(tee) = &mut self.tee else { return };
        if !tee.is_closing {
            tee.unsent.extend(bytes);
        }
        if !tee.send() {
            self.lose_reader();
        }
    }

    /// On a transparent stream, the program's next write then fails.
    pub fn lose_reader(&mut self) {
        self.tee = None;
        if self.is_transparent {
            self.pipe = None;
        }
    }

    /// Call it when every writer has closed the stream.
    pub fn close(&mut self) {
        self.pipe = None;
        self.close_tee();
    }

    pub fn hand_to_leftovers(&mut self) {
        self.spool = None;
        if !self.is_transparent {
            self.close_tee();
        }
    }

    fn close_tee(&mut self) {
        if let Some(tee) = &mut self.tee {
            tee.is_closing = true;
        }
        self.copy_to_tee(&[]);
    }
}
