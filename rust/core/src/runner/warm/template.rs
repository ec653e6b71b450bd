//! One template's process, and the messages that pass between it and the runner.
//!
//! `template.py` is the other side. A message is a list of fields, separated by NUL. Preloaded code
//! could have sent any of them, so none is allowed to block the runner or to name a stranger.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::store::record::clip;
use crate::sys::poll::Poll;
use crate::sys::signal::{self, Child, Recipient};
use crate::sys::{aside, fifo, reap, shared};

const SOURCE: &str = include_str!("template.py");
/// A fork takes milliseconds. A template that takes this long has been stopped, or is stuck.
const PATIENCE: Duration = Duration::from_secs(5);
/// Enough for the names of all the modules that a template has imported.
const MAX_MESSAGE_BYTES: usize = 128 << 10;
const LAST_OUTPUT_BYTES: usize = 4096;

/// What the imports have taken from the task that the template was started for.
pub struct Ties {
    /// A module came from the directory that Python searches first.
    pub has_module: bool,
    /// They have opened or looked for a file of the working directory.
    pub has_file: bool,
}

pub enum Message {
    /// The interpreter works, and the imports have begun.
    Importing,
    Ready {
        ties: Ties,
        /// Separated by `/`.
        modules: Vec<u8>,
        /// The names of the variables that the imports have read, separated by `=`.
        variables: Vec<u8>,
    },
    /// An import has raised an exception.
    Failed { reason: String, variables: Vec<u8> },
    /// The template, or this one fork of it, cannot serve.
    Unfit(String),
    /// From a fork, with its pid. It runs the task from here on.
    Started(i32),
    /// The template has gone, or makes no sense.
    Silence,
}

/// What a template's process is started with.
pub struct FarEnds {
    pub stdio: [OwnedFd; 2],
    pub passed: [(RawFd, OwnedFd); 2],
}

/// Our ends.
pub struct Lines {
    forks: OwnedFd,
    pub messages: OwnedFd,
    /// What the template prints. None once it has been closed.
    pub output: Option<OwnedFd>,
    last_output: Vec<u8>,
    buffer: Vec<u8>,
}

impl Lines {
    pub fn new() -> io::Result<(Self, FarEnds)> {
        // Python sets its streams up by what they are at its start, and a task's are pipes.
        let (far_source, source) = fifo::pipe()?;
        fifo::set_nonblocking(&source)?;
        fifo::widen(&source, SOURCE.len().max(1 << 16));
        File::from(source).write_all(SOURCE.as_bytes())?;
        let (output, far_output) = fifo::pipe()?;
        let (far_forks, forks) = fifo::pipe()?;
        fifo::set_nonblocking(&output)?;
        fifo::set_nonblocking(&forks)?;

        let (messages, far_messages) = message_pair()?;
        let lines = Self {
            forks,
            messages,
            output: Some(output),
            last_output: Vec::new(),
            buffer: Vec::with_capacity(MAX_MESSAGE_BYTES),
        };
        let passed = [(3, far_forks), (4, far_messages)];
        Ok((lines, FarEnds { stdio: [far_source, far_output], passed }))
    }

    /// None if there is no message yet.
    pub fn receive(&mut self) -> Option<Message> {
        self.buffer.clear();
        let room = rustix::buffer::spare_capacity(&mut self.buffer);
        if let Err(Errno::AGAIN | Errno::INTR) =
            net::recv(&self.messages, room, RecvFlags::DONTWAIT)
        {
            return None;
        }

        let text = |bytes: &[u8]| clip(&String::from_utf8_lossy(bytes));
        let fields: Vec<&[u8]> = self.buffer.split(|&byte| byte == 0).collect();
        Some(match fields[..] {
            [b"importing"] => Message::Importing,
            [b"ready", ties, modules, variables] => Message::Ready {
                ties: Ties { has_module: ties.contains(&b'm'), has_file: ties.contains(&b'f') },
                modules: modules.to_vec(),
                variables: variables.to_vec(),
            },
            [b"failed", reason, variables] => {
                Message::Failed { reason: text(reason), variables: variables.to_vec() }
            }
            [b"unfit", reason] => Message::Unfit(text(reason)),
            [b"started", pid] => text(pid).parse().map_or(Message::Silence, Message::Started),
            _ => Message::Silence,
        })
    }

    /// Keeps only the end, which may say why the template died.
    pub fn read_output(&mut self) {
        let Some(pipe) = &self.output else { return };
        self.buffer.clear();
        if rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.buffer)) == Ok(0) {
            self.output = None;
        }
        self.last_output.extend(&self.buffer);
        self.last_output.drain(..self.last_output.len().saturating_sub(LAST_OUTPUT_BYTES));
    }

    pub fn last_line(&mut self) -> Option<String> {
        self.read_output();
        String::from_utf8_lossy(&self.last_output).trim_end().lines().next_back().map(clip)
    }

    /// Has the template fork, and returns what the fork says. The fork gets `request` and
    /// `descriptors`. After any answer except `Started`, nothing of the task has run or will run.
    pub fn fork(&mut self, request: &[u8], descriptors: &[BorrowedFd]) -> io::Result<Message> {
        rustix::io::write(&self.forks, &[0])?;
        let mut file = File::from(shared::create(0)?);
        file.write_all(request)?;

        let all: Vec<_> = [file.as_fd()].into_iter().chain(descriptors.iter().copied()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&all));
        net::sendmsg(&self.messages, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;

        let until = Instant::now() + PATIENCE;
        while Instant::now() < until {
            let mut poll = Poll::new();
            poll.readable((), &self.messages);
            poll.wait(Some(until)).for_each(drop);
            if let Some(message) = self.receive() {
                return Ok(message);
            }
        }
        // From here on a fork cannot send its pid, and so it will not run the task.
        let _ = net::shutdown(&self.messages, net::Shutdown::Both);
        Ok(self.receive().unwrap_or(Message::Silence))
    }
}

#[cfg(target_os = "linux")]
fn message_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::SEQPACKET);
    Ok(net::socketpair(family, kind, net::SocketFlags::CLOEXEC, None)?)
}

#[cfg(not(target_os = "linux"))]
fn message_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Err(io::ErrorKind::Unsupported.into())
}

/// A child of the runner that is in no tree. Dropping it ends it.
pub struct Process(Child);

impl Process {
    /// The caller has made sure that there is room.
    pub fn set_aside(child: Child) -> Self {
        assert!(aside::add(child.pid()), "there are too many templates");
        Self(child)
    }

    pub fn pid(&self) -> i32 {
        self.0.pid()
    }

    pub fn is_alive(&self) -> bool {
        aside::contains(self.pid()) && reap::peek(self.pid()).is_none()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // If it is no longer set aside, it has been reaped.
        if aside::contains(self.pid()) {
            signal::send(&Recipient::Child(self.0), libc::SIGKILL);
            crate::sys::forking::wait_for(self.pid());
            aside::remove(self.pid());
        }
    }
}
