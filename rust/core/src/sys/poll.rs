//! `poll(2)`, with a label for each descriptor.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

pub struct Poll<Label> {
    descriptors: Vec<libc::pollfd>,
    labels: Vec<Label>,
}

impl<Label: Copy> Poll<Label> {
    pub fn new() -> Self {
        Self { descriptors: Vec::with_capacity(12), labels: Vec::with_capacity(12) }
    }

    /// Errors and hang-ups count as readable.
    pub fn readable(&mut self, label: Label, descriptor: impl AsFd) {
        self.add(label, descriptor, libc::POLLIN);
    }

    pub fn writable(&mut self, label: Label, descriptor: impl AsFd) {
        self.add(label, descriptor, libc::POLLOUT);
    }

    /// Ready only once nobody reads what is written to it.
    pub fn broken(&mut self, label: Label, descriptor: impl AsFd) {
        self.add(label, descriptor, 0);
    }

    fn add(&mut self, label: Label, descriptor: impl AsFd, events: libc::c_short) {
        let fd = descriptor.as_fd().as_raw_fd();
        self.descriptors.push(libc::pollfd { fd, events, revents: 0 });
        self.labels.push(label);
    }

    /// The labels that are ready, in the order they were added. There are none after a timeout
    /// or a signal, so every caller loops.
    pub fn wait(self, until: Option<Instant>) -> impl Iterator<Item = Label> {
        self.wait_noting_hang_ups(until).map(|(label, _)| label)
    }

    /// Like [`Poll::wait`], with whether each has hung up. It allocates and frees nothing.
    pub fn wait_noting_hang_ups(
        mut self,
        until: Option<Instant>,
    ) -> impl Iterator<Item = (Label, bool)> {
        self.sleep(until);
        self.into_ready()
    }

    pub(super) fn entry_of(&mut self, descriptor: impl AsFd) -> Option<*mut libc::pollfd> {
        let wanted = descriptor.as_fd().as_raw_fd();
        let at = self.descriptors.iter().position(|entry| entry.fd == wanted)?;
        Some(self.descriptors.as_mut_ptr().wrapping_add(at))
    }

    pub(super) fn sleep(&mut self, until: Option<Instant>) {
        let timeout_ms = until.map_or(-1, |until| {
            let left = until.saturating_duration_since(Instant::now());
            left.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32
        });
        // SAFETY: the pointer and the length describe one live array.
        unsafe {
            libc::poll(self.descriptors.as_mut_ptr(), self.descriptors.len() as _, timeout_ms)
        };
    }

    pub(super) fn into_ready(self) -> impl Iterator<Item = (Label, bool)> {
        let ready = self.descriptors.into_iter().zip(self.labels);
        ready
            .filter(|(descriptor, _)| descriptor.revents != 0)
            .map(|(descriptor, label)| (label, descriptor.revents & libc::POLLHUP != 0))
    }
}

pub fn is_broken(descriptor: impl AsFd) -> bool {
    let mut poll = Poll::new();
    poll.broken((), descriptor);
    poll.wait(Some(Instant::now())).next().is_some()
}

pub fn is_readable(descriptor: impl AsFd) -> bool {
    let mut poll = Poll::new();
    poll.readable((), descriptor);
    poll.wait(Some(Instant::now())).next().is_some()
}
