//! The broker: a thread of the runner that makes system calls on behalf of a sandboxed tree.
//!
//! Landlock judges files and not names, and some calls it does not judge at all. So the tree's
//! filter sends such calls here. `docs/design/broker.md` gives the reasons for each choice.
//!
//! This module is the broker's life, and [`serving`] is its loop. [`files`], [`sockets`],
//! [`signals`] and [`system_v`] are the families of calls.

mod files;
mod serving;
mod signals;
mod sockets;
mod system_v;

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::io::Errno;

use self::files::Files;
use self::serving::{Answer, Caller, Server};
use self::sockets::{Permits, Sockets};
use super::Setting;
use super::denials::Denials;
use crate::sys::landlock::{self, Abi, Rules, Ruleset};
use crate::sys::notify::{self, Listener};
use crate::sys::signal::{self, Child};
use crate::sys::spawn::{self, Failure, Launch};
use crate::sys::{errands, host, socket_table};

/// How long the runner waits for a broker to end. One that takes longer is stuck in a filesystem.
const PATIENCE: Duration = Duration::from_millis(500);

/// All that a broker goes by. A probe's copy of the runner starts its own broker from this, and
/// keeps no descriptor open except those of [`Broker::descriptors`].
struct Plan {
    /// The broker's own Landlock domain.
    ruleset: Option<Ruleset>,
    permits: Permits,
    abi: Abi,
    files: Files,
}

/// Each family of calls, with what it remembers of one tree.
struct Families {
    plan: Arc<Plan>,
    sockets: Sockets,
    objects: system_v::Objects,
}

impl Families {
    fn new(plan: &Arc<Plan>) -> Self {
        Self { plan: plan.clone(), sockets: Sockets::default(), objects: Default::default() }
    }

    /// A call that no family knows fails.
    fn answer(&mut self, caller: &Caller) -> Answer {
        let Plan { files, permits, abi, .. } = &*self.plan;
        files
            .answer(caller)
            .or_else(|| self.sockets.answer(caller, permits, files))
            .or_else(|| signals::answer(caller, *abi >= Abi::SIGNALS))
            .or_else(|| self.objects.answer(caller))
            .unwrap_or(Answer::Done(Err(Errno::NOSYS)))
    }
}

pub struct Broker {
    plan: Arc<Plan>,
    denials: Arc<Denials>,
    /// Started with the first program.
    thread: RefCell<Option<Thread>>,
}

struct Thread {
    /// The process that it is a thread of.
    pid: u32,
    errands: errands::Sender<Server>,
    is_busy: Arc<AtomicBool>,
    handle: JoinHandle<()>,
}

impl Broker {
    /// Adds to the tree's `rules` what the broker's work needs. The error is for the run's status.
    pub fn new(setting: &Setting, rules: &mut Rules) -> Result<Self, String> {
        if let Some(obstacle) = obstacle_to_reading_callers() {
            return Err(obstacle.to_owned());
        }
        let files = Files::new(setting, rules).map_err(|cause| cause.to_string())?;
        let ruleset = rules.finish_for_broker().map_err(|cause| cause.to_string())?;
        let permits = Permits::new(setting).map_err(|cause| cause.to_string())?;
        let plan = Plan { ruleset, permits, abi: setting.abi, files };
        let denials = Denials::new().map_err(|cause| cause.to_string())?;
        Ok(Self { plan: Arc::new(plan), denials: Arc::new(denials), thread: RefCell::default() })
    }

    /// The broker's thread starts the program. That nests the tree's Landlock domain in the
    /// broker's, without which the broker could not read a caller's memory.
    pub fn spawn(&self, launch: &Launch) -> Result<Child, Failure> {
        let mut slot = self.thread.borrow_mut();
        // A copy of the runner has neither the original's thread nor its descriptors.
        std::mem::forget(slot.take_if(|thread| thread.pid != std::process::id()));
        let thread = match &mut *slot {
            Some(thread) => thread,
            empty => empty.insert(self.start_thread()?),
        };

        // The program can open its terminal again, as `/dev/stdin` or by its name.
        if let Some(ruleset) = launch.restrictions.and_then(|it| it.ruleset.as_ref()) {
            let mut terminals = launch.stdio.iter().filter(|&it| rustix::termios::isatty(it));
            terminals.try_for_each(|&terminal| ruleset.allow_file(terminal))?;
        }

        let plan = &self.plan;
        let spawned = thread.errands.run(|server| {
            let (child, listener) = spawn::spawn_with_listener(launch)?;
            server.adopt(Listener::new(listener), Families::new(plan));
            Ok(child)
        });
        spawned.unwrap_or_else(|| Err(io::Error::from(Errno::PERM).into()))
    }

    /// The listener of the program that was started last, for [`Broker::serve_anew`].
    pub fn copy_listener(&self) -> io::Result<OwnedFd> {
        let thread = self.thread.borrow();
        let copied =
            thread.as_ref().and_then(|it| it.errands.run(|server| server.copy_listener())?);
        copied.unwrap_or_else(|| Err(Errno::SRCH.into()))
    }

    /// Answers the calls that come to `listener` as those of a new tree. Returns false if it cannot.
    pub fn serve_anew(&self, listener: &OwnedFd) -> bool {
        let plan = &self.plan;
        let adopt = |server: &mut Server| {
            listener.try_clone().map(|copy| server.adopt(Listener::new(copy), Families::new(plan)))
        };
        let thread = self.thread.borrow();
        thread.as_ref().and_then(|it| it.errands.run(adopt)).is_some_and(|adopted| adopted.is_ok())
    }

    fn start_thread(&self) -> io::Result<Thread> {
        let (errands, received) = errands::channel()?;
        let (plan, denials) = (self.plan.clone(), self.denials.clone());
        let is_busy = Arc::new(AtomicBool::new(false));
        let flag = is_busy.clone();
        let handle = signal::spawn_deaf_thread("runward-broker", move || {
            // Both hold for this thread alone. If either fails, no program is started.
            let confined = plan.ruleset.as_ref().map_or(Ok(()), Ruleset::restrict_self);
            if confined.and_then(|()| landlock::drop_capabilities()).is_ok() {
                Server::new(denials, flag).serve(&received);
            }
        })?;
        Ok(Thread { pid: std::process::id(), errands, is_busy, handle })
    }

    /// Whether it can serve the next task as a new one would. One that is still inside a call of the
    /// last tree may be stuck there, and the runner would wait for it to start the next.
    pub fn is_unused(&self) -> bool {
        let is_unfit = |it: &Thread| it.handle.is_finished() || it.is_busy.load(Ordering::SeqCst);
        !self.thread.borrow().as_ref().is_some_and(is_unfit) && self.plan.files.is_unused()
    }

    pub fn denials(&self) -> &Denials {
        &self.denials
    }

    /// Those that a copy of the runner needs, to start a program.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let ruleset = self.plan.ruleset.iter().map(AsFd::as_fd);
        ruleset.chain(self.denials.descriptors()).collect()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(Thread { errands, handle, .. }) = self.thread.take()
            && errands.close(PATIENCE)
        {
            let _ = handle.join();
        }
    }
}

/// Why no broker can work on this machine, if none can.
pub fn obstacle() -> Option<&'static str> {
    const TAKEN: &str = "a process can have one seccomp listener, and another sandbox around \
                         runward has it, or WSL2's mirrored networking does";
    // Each sandboxed request asks. An obstacle that appears later is still met by the start.
    static IS_CLEAR: AtomicBool = AtomicBool::new(false);
    if IS_CLEAR.load(Ordering::Relaxed) {
        return None;
    }
    let found =
        obstacle_to_reading_callers().or_else(|| notify::is_listener_taken().then_some(TAKEN));
    IS_CLEAR.store(found.is_none(), Ordering::Relaxed);
    found
}

/// With one of these, every write in the project would fail, with nothing to say why.
fn obstacle_to_reading_callers() -> Option<&'static str> {
    let scope = std::fs::read("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !host::has_own_proc() {
        Some("/proc does not show this pid namespace; mount its own there")
    } else if scope.first().is_some_and(|&digit| digit > b'1') {
        Some("it needs kernel.yama.ptrace_scope to be 0 or 1")
    } else if !notify::can_read_memory() {
        Some("a seccomp profile around runward denies process_vm_readv")
    } else {
        None
    }
}

/// Whether a broker can tell a run's own Unix sockets from others. If not, it refuses both.
pub fn knows_unix_listeners() -> bool {
    socket_table::unix_listeners().is_some()
}
