//! The FIFOs of a seat: how any process reaches a runner or a keeper, and hears back.
//!
//! Requests go into the control FIFO. News comes back through *bells*, FIFOs that carry no data:
//! a waiter opens one for reading, and the runner rings it by opening and closing it for writing,
//! which every waiter sees as a hang-up. The runner keeps no list of waiters and never blocks.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::address::{Address, KEEPER_SEAT, Seat};
use super::home::Home;
use super::roster::Roster;
use crate::error::Context;
use crate::os_text::OsText;
use crate::sys::{fifo, file, hangups, processes};

const VERSION: u32 = 1;
/// The most input that fits one atomic write, at six bytes of JSON for each byte.
pub(crate) const INPUT_CHUNK_BYTES: usize = (libc::PIPE_BUF - 160) / 6;

/// How a stop is to be carried out. What it leaves out is as the run was started with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Termination {
    pub kill_after_s: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Stop(Termination),
    /// Has this attempt of a run begin, if it is the next.
    Restart {
        attempt: u32,
    },
    /// Gives up a task that has not started, or sent to a batch, all such tasks.
    Skip,
    /// To a batch: the file of a change is waiting. With `part`, it is not to be read yet, and
    /// this is a piece of the JSON of its tasks' `env_file` variables, which may not be stored.
    Change {
        id: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        part: Option<OsText>,
    },
    /// To one process of the tree, or without a pid, to the program's group.
    Signal {
        name: String,
        pid: Option<i32>,
    },
    Input(OsText),
    Eof,
    Resize {
        rows: u16,
        cols: u16,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    v: u32,
    pub to: Address,
    pub action: Action,
}

impl Message {
    pub fn encode(to: &Address, action: Action) -> Vec<u8> {
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, &Self { v: VERSION, to: to.clone(), action })
            .expect("messages serialize");
        line.push(b'\n');
        line
    }

    pub fn decode(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().filter(|message: &Self| message.v == VERSION)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fifo {
    Control,
    /// Apart from `Control`, so that input which nobody reads cannot hold up a stop.
    Input,
    /// Rung when the state changes.
    StateBell,
    /// Rung for output, and by a batch for each task that starts or ends.
    ProgressBell,
    /// Any byte asks a service that has been ready to repeat its checks.
    Questions,
}

impl Fifo {
    pub fn path(self, home: &Home, seat: &Seat) -> PathBuf {
        let extension = match self {
            Self::Control => "control",
            Self::Input => "input",
            Self::StateBell => "state",
            Self::ProgressBell => "progress",
            Self::Questions => "questions",
        };
        home.root().join(format!("live/{}/{}.{extension}", seat.keeper, seat.number))
    }

    /// Finds the FIFO even if it has been deleted, through the process that holds it open.
    fn reach(
        self,
        home: &Home,
        seat: &Seat,
        open: fn(&Path) -> io::Result<File>,
    ) -> io::Result<File> {
        let path = self.path(home, seat);
        open(&path).or_else(|cause| {
            let deleted = Path::new(&seat.keeper).join(format!(
                "{} (deleted)",
                path.file_name().unwrap_or_default().to_string_lossy()
            ));
            let held = || {
                let pid = Roster::find(home, &seat.keeper).ok()??.row(seat.number).ok()??.pid;
                processes::open_files(pid).find(|(_, target)| target.ends_with(&deleted))
            };
            match (cause.kind() == io::ErrorKind::NotFound).then(held).flatten() {
                Some((link, _)) => open(&link),
                None => Err(cause),
            }
        })
    }

    /// For [`post`]. Writing to the result raises no SIGPIPE in the host.
    pub fn connect(self, home: &Home, seat: &Seat) -> io::Result<File> {
        self.reach(home, seat, fifo::open_both)
    }
}

/// Sends one message, whole or (`WouldBlock`) not at all.
pub(crate) fn post(mut fifo: &File, to: &Address, action: Action) -> io::Result<()> {
    fifo.write(&Message::encode(to, action)).map(drop)
}

/// Descriptors that turn ready when one of a seat's `bells` rings or its process dies. If it is
/// dead already they watch its keeper, which is cleaning up after it. A None among them is a
/// subscription that failed, and the caller must look again soon.
pub(crate) fn subscribe(home: &Home, seat: &Seat, bells: &[Fifo]) -> Vec<Option<File>> {
    if hangups::are_unreliable() {
        return vec![None];
    }
    // A FIFO's writer is told when the last reader has gone.
    match Fifo::Control.reach(home, seat, fifo::open_writer) {
        Ok(death) => {
            let bells = bells.iter().map(|bell| listen(&bell.path(home, seat)).ok());
            bells.chain([Some(death)]).collect()
        }
        Err(cause) if seat.number != KEEPER_SEAT && cause.raw_os_error() == Some(libc::ENXIO) => {
            subscribe(home, &Seat::of_keeper(&seat.keeper), &[Fifo::StateBell])
        }
        Err(_) => vec![None],
    }
}

/// A descriptor that hangs up at the next ring. Bells are made by the first to listen.
/// It fails on a kernel where bells do not work, so that the caller uses its timer.
pub(crate) fn listen(bell: &Path) -> io::Result<File> {
    hangups::require(bell.parent().unwrap_or(bell))?;
    hangups::listen(bell).or_else(|_| {
        fifo::make(bell)?;
        hangups::listen(bell)
    })
}

pub(crate) fn ring(bell: &Path) {
    // It fails when nobody listens.
    let _ = fifo::open_writer(bell);
}

/// The bells of one seat. Ringing them from their open directory spares a walk of the whole path.
pub(crate) struct Bells {
    directory: File,
    state: PathBuf,
    progress: PathBuf,
}

impl Bells {
    pub fn of(home: &Home, seat: &Seat) -> crate::Result<Self> {
        let path = home.live().join(&seat.keeper);
        let name = |bell: Fifo| bell.path(home, seat).file_name().unwrap_or_default().into();
        let [state, progress] = [Fifo::StateBell, Fifo::ProgressBell].map(name);
        Ok(Self { directory: File::open(&path).at("open", &path)?, state, progress })
    }

    pub fn state_changed(&self) {
        let _ = fifo::open_writer_in(&self.directory, &self.state);
    }

    pub fn progressed(&self) {
        let _ = fifo::open_writer_in(&self.directory, &self.progress);
    }
}

/// The receiving end of a control or input FIFO.
pub(crate) struct Mailbox {
    fifo: File,
    partial_line: Vec<u8>,
}

impl Mailbox {
    pub fn create(path: &Path) -> crate::Result<Self> {
        fifo::make(path).at("create the FIFO", path)?;
        Ok(Self { fifo: fifo::open_both(path).at("open", path)?, partial_line: Vec::new() })
    }

    /// Reads a bounded amount, so that a flood of messages cannot starve the caller's loop.
    pub fn collect(&mut self) -> Vec<Message> {
        let mut bytes = std::mem::take(&mut self.partial_line);
        // One read takes all that a FIFO holds. It fails if that is nothing.
        bytes.reserve_exact(1 << 16);
        let _ = rustix::io::read(&self.fifo, rustix::buffer::spare_capacity(&mut bytes));
        let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |at| at + 1);
        if bytes.len() - whole <= libc::PIPE_BUF {
            self.partial_line = bytes[whole..].to_vec();
        }
        bytes[..whole].split(|&byte| byte == b'\n').filter_map(Message::decode).collect()
    }

    pub fn is_deleted(&self) -> bool {
        file::is_deleted(&self.fifo)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fifo.as_fd()
    }
}

/// The question of a caller who may have programs run only in a sandbox.
pub(crate) const SANDBOXED_QUESTION: u8 = b's';

/// Asks a service to repeat its readiness checks. Returns false if its runner takes no questions.
pub(crate) fn ask(home: &Home, seat: &Seat, is_sandboxed: bool) -> bool {
    let question = if is_sandboxed { SANDBOXED_QUESTION } else { b'?' };
    let path = Fifo::Questions.path(home, seat);
    // A full FIFO has a question in it already.
    let send = |mut fifo: File| _ = fifo.write(&[question]);
    fifo::open_writer(&path).and_then(|_| fifo::open_both(&path)).map(send).is_ok()
}

/// Its length is the number of answers. A length changes in one step and takes no room, whereas a
/// line for each answer would make the run's record grow.
fn answers_path(home: &Home, seat: &Seat) -> PathBuf {
    Fifo::Questions.path(home, seat).with_extension("answers")
}

pub(crate) fn count_answer(home: &Home, seat: &Seat) -> io::Result<()> {
    file::private().create(true).open(answers_path(home, seat))?.set_len(answers(home, seat) + 1)
}

pub(crate) fn answers(home: &Home, seat: &Seat) -> u64 {
    answers_path(home, seat).metadata().map_or(0, |found| found.len())
}

pub(crate) fn remove_fifos(home: &Home, seat: &Seat) {
    let _ = std::fs::remove_file(answers_path(home, seat));
    for fifo in [Fifo::Control, Fifo::Input, Fifo::StateBell, Fifo::ProgressBell, Fifo::Questions] {
        // Most were never made.
        let _ = std::fs::remove_file(fifo.path(home, seat));
    }
}
