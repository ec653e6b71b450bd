//! The broker's loop: one call at a time, and never a wait inside a call.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};

use super::Families;
use crate::sandbox::denials::Denials;
use crate::sys::notify::{Call, Listener};
use crate::sys::poll::Poll;
use crate::sys::{errands, processes, sibling};

/// How often a call that has to wait is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Each holds a descriptor, and the runner needs some for a stop.
const MAX_WAITING: usize = 512;
const MAX_UNDELIVERED: usize = 64;
/// How long a signal's handler may take before the call that it interrupted is repeated.
const REPEATED_WITHIN: Duration = Duration::from_secs(1);

/// A call, and all that a family needs to answer it.
pub struct Caller<'a> {
    pub call: &'a Call,
    pub denials: &'a Denials,
    listener: &'a Listener,
}

impl Caller<'_> {
    /// To be asked after the last look at the caller, and before anything is done for it.
    /// Otherwise what was seen may belong to another thread that has been given its number.
    pub fn confirm(&self) -> Result<()> {
        if self.listener.is_waiting(self.call) { Ok(()) } else { Err(Errno::SRCH) }
    }
}

pub enum Answer {
    /// The broker has made the call, or refuses it.
    Done(Result<i64>),
    /// The broker has opened this for the caller.
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
        /// A program cannot be executed while anyone has it open for writing. So the broker's
        /// copy is closed before the caller goes on, which costs one more exchange.
        is_program: bool,
    },
    /// The kernel makes the call, reading the caller's memory and descriptors anew. This is safe
    /// only where the kernel refuses whatever the caller could have swapped in meanwhile.
    LetThrough,
    /// The call would block.
    Later(Wait),
}

pub struct Wait {
    /// If given, the call is also resumed as soon as this can be written.
    pub writable: Option<OwnedFd>,
    pub resume: Resume,
    /// What `resume` holds must outlast an interruption, since the repeated call needs it.
    pub lingers: bool,
}

/// Returns None to go on waiting.
type Resume = Box<dyn FnMut(&Caller) -> Option<Answer>>;

pub struct Server {
    denials: Arc<Denials>,
    /// True while a call is being worked on.
    is_busy: Arc<AtomicBool>,
    tree: Option<Tree>,
}

/// A program and its descendants, which share one filter.
struct Tree {
    listener: Listener,
    families: Families,
    waiting: Vec<(Call, Wait)>,
    /// Waits that have been interrupted, each with the time until which it is kept.
    lingering: Vec<(Instant, Wait)>,
    retry_at: Instant,
    /// Before Linux 5.19, a signal can interrupt a call that the broker has already made. The
    /// caller then repeats the call, and must get the first answer and not, say, `EEXIST`.
    undelivered: VecDeque<(Call, Answer)>,
}

#[derive(Clone, Copy)]
enum Wake {
    Call,
    Writable,
    Errand,
}

impl Server {
    pub fn new(denials: Arc<Denials>, is_busy: Arc<AtomicBool>) -> Self {
        Self { denials, is_busy, tree: None }
    }

    /// The last tree, if any of it is left, gets no more answers.
    pub fn adopt(&mut self, listener: Listener, families: Families) {
        let (waiting, lingering, undelivered) = Default::default();
        let retry_at = Instant::now();
        self.tree = Some(Tree { listener, families, waiting, lingering, retry_at, undelivered });
    }

    pub fn copy_listener(&self) -> Option<std::io::Result<OwnedFd>> {
        Some(self.tree.as_ref()?.listener.as_fd().try_clone_to_owned())
    }

    /// Returns when the runner has no more use for the broker.
    pub fn serve(mut self, errands: &errands::Receiver<Self>) {
        let mut activity = sibling::hold_off();
        loop {
            let mut poll = Poll::new();
            let retry_at = self.tree.as_ref().and_then(|tree| tree.watch(&mut poll));
            poll.readable(Wake::Errand, errands);
            drop(activity);
            let ready = poll.wait_noting_hang_ups(retry_at);
            activity = sibling::hold_off();

            for (wake, is_hung_up) in ready {
                match (wake, &mut self.tree) {
                    (Wake::Errand, _) => match errands.take() {
                        Some(errand) => errand(&mut self),
                        None => return,
                    },
                    // Every process that had the filter has gone.
                    (Wake::Call, _) if is_hung_up => self.tree = None,
                    (Wake::Call, Some(tree)) => {
                        while_busy(&self.is_busy, || tree.answer_next(&self.denials));
                    }
                    (Wake::Writable, Some(tree)) => tree.retry_at = Instant::now(),
                    (_, None) => {}
                }
            }
            if let Some(tree) = self.tree.as_mut().filter(|tree| tree.is_due()) {
                while_busy(&self.is_busy, || tree.resume(&self.denials));
            }
        }
    }
}

fn while_busy(is_busy: &AtomicBool, work: impl FnOnce()) {
    is_busy.store(true, Ordering::SeqCst);
    work();
    is_busy.store(false, Ordering::SeqCst);
}

impl Tree {
    /// Returns when to wake up, even if nothing is ready.
    fn watch(&self, poll: &mut Poll<Wake>) -> Option<Instant> {
        poll.readable(Wake::Call, &self.listener);
        for descriptor in self.waiting.iter().filter_map(|(_, wait)| wait.writable.as_ref()) {
            poll.writable(Wake::Writable, descriptor);
        }
        self.has_waits().then_some(self.retry_at)
    }

    fn has_waits(&self) -> bool {
        !self.waiting.is_empty() || !self.lingering.is_empty()
    }

    fn is_due(&self) -> bool {
        self.has_waits() && Instant::now() >= self.retry_at
    }

    fn answer_next(&mut self, denials: &Denials) {
        let Some(call) = self.listener.receive() else { return };
        let position = self.undelivered.iter().position(|(it, _)| it.thread == call.thread);
        let (call, answer) = match position.and_then(|position| self.undelivered.remove(position)) {
            Some((earlier, answer)) if call.repeats(&earlier) => {
                (call.in_place_of(earlier), answer)
            }
            _ => {
                let caller = Caller { call: &call, denials, listener: &self.listener };
                let answer = self.families.answer(&caller);
                (call, answer)
            }
        };
        self.deliver(call, answer);
    }

    fn resume(&mut self, denials: &Denials) {
        let now = Instant::now();
        self.retry_at = now + RETRY_INTERVAL;
        self.lingering.retain(|(until, _)| now < *until);

        for (call, mut wait) in std::mem::take(&mut self.waiting) {
            let caller = Caller { call: &call, denials, listener: &self.listener };
            match caller.confirm().map(|()| (wait.resume)(&caller)) {
                Ok(Some(answer)) => self.deliver(call, answer),
                Ok(None) if !self.listener.yield_to_signal(&call) => {
                    self.waiting.push((call, wait));
                }
                _ if wait.lingers && self.lingering.len() < MAX_WAITING => {
                    self.lingering.push((now + REPEATED_WITHIN, wait));
                }
                _ => {}
            }
        }
    }

    fn deliver(&mut self, call: Call, answer: Answer) {
        let listener = &self.listener;
        let delivery = match &answer {
            Answer::Later(_) => Ok(None),
            Answer::LetThrough => listener.let_through(&call).map(|()| None),
            Answer::Done(result) => listener.finish(&call, *result).map(|()| None),
            Answer::Opened { file, closes_on_exec, is_program } => listener
                .give(&call, file.as_fd(), *closes_on_exec, !is_program)
                .map(|number| is_program.then_some(number)),
        };

        match (answer, delivery) {
            (Answer::Later(_), _) if self.waiting.len() == MAX_WAITING => {
                self.deliver(call, Answer::Done(Err(Errno::NFILE)));
            }
            (Answer::Later(wait), _) => self.waiting.push((call, wait)),
            (opened, Ok(Some(number))) => {
                drop(opened);
                self.deliver(call, Answer::Done(Ok(number.into())));
            }
            // A caller that was killed repeats nothing, and its file must not stay open.
            (_, Err(Errno::NOENT | Errno::SRCH))
                if !processes::look_up(call.thread).is_some_and(|thread| thread.alive) => {}
            (
                answer @ (Answer::Done(Ok(_)) | Answer::Opened { .. }),
                Err(Errno::NOENT | Errno::SRCH),
            ) => {
                self.undelivered.push_front((call, answer));
                self.undelivered.truncate(MAX_UNDELIVERED);
            }
            // The caller has no room for another descriptor.
            (Answer::Opened { .. }, Err(cause)) => self.deliver(call, Answer::Done(Err(cause))),
            _ => {}
        }
    }
}
