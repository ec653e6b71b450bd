//! Reaching into a live run: its input, its terminal, its processes and their ports.

use std::io::ErrorKind;

use serde::Serialize;

use super::Client;
use super::watch::check_reachable;
use crate::error::{Code, Context};
use crate::ids::Scope;
use crate::os_text::OsText;
use crate::spec::Stdin;
use crate::store::control::{self, Action, Fifo, INPUT_CHUNK_BYTES};
use crate::store::roster::Roster;
use crate::store::run::Attempt;
use crate::sys::net::Listeners;
use crate::sys::processes::{self, Process};
use crate::sys::signal;
use crate::{Error, Result};

#[derive(Debug, Serialize)]
pub struct ProcessInfo {
    pub pid: i32,
    pub parent_pid: i32,
    pub command: String,
    pub cpu_s: f64,
    pub rss_bytes: u64,
}

fn conflict(attempt: &Attempt, problem: &str, hint: &str) -> Error {
    Error::new(Code::Conflict, format!("{} {problem}", attempt.public_id()), hint)
}

impl Client {
    fn observe_live(&self, scope: &Scope, reference: &str) -> Result<Attempt> {
        let attempt = self.observe_run(scope, reference)?;
        match (&attempt.ended, &attempt.started) {
            (Some(_), _) => {
                Err(conflict(&attempt, "has finished", "Read its output, or start it again."))
            }
            (None, None) => Err(conflict(&attempt, "is still queued", "Wait until it is running.")),
            (None, Some(_)) => {
                check_reachable(&self.home, &attempt.seat, &attempt.address).map(|()| attempt)
            }
        }
    }

    /// Sends what the runner has room for, and returns how many bytes that was. End of file
    /// counts as one more.
    pub fn send_input(
        &self,
        scope: &Scope,
        reference: &str,
        data: &[u8],
        eof: bool,
    ) -> Result<usize> {
        let attempt = self.observe_live(scope, reference)?;
        if attempt.request.stdin == Stdin::Closed {
            let hint = "Start it with stdin=\"pipe\", or stdin=\"pty\" for a program that wants a terminal.";
            return Err(Error::invalid(
                format!("{} was started with its input closed", attempt.public_id()),
                hint,
            ));
        }
        if attempt.input_closed && !data.is_empty() {
            return Err(conflict(
                &attempt,
                "no longer reads input",
                "Its input was closed; start it again.",
            ));
        }
        let fifo = match Fifo::Input.connect(&self.home, &attempt.seat) {
            // The run is ending, and the next call will say so.
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(0),
            fifo => fifo.doing("reach the run's input")?,
        };
        let chunks = data
            .chunks(INPUT_CHUNK_BYTES)
            .map(|chunk| (chunk.len(), Action::Input(OsText(chunk.to_vec()))));
        let send =
            |(len, action)| control::post(&fifo, &attempt.address, action).ok().map(|()| len);
        Ok(chunks.chain(eof.then_some((1, Action::Eof))).map_while(send).sum())
    }

    /// To one process of the tree, or without a pid, to the program's group.
    pub fn send_signal(
        &self,
        scope: &Scope,
        reference: &str,
        name: &str,
        pid: Option<i32>,
    ) -> Result<()> {
        if signal::number(name).is_none() {
            return Err(Error::invalid(
                format!("{name:?} is not a signal"),
                "Use a name such as SIGINT or SIGHUP.",
            ));
        }
        let attempt = self.observe_live(scope, reference)?;
        // For the error alone. The runner decides for itself what belongs to its tree.
        if let Some(pid) = pid
            && self.members(&attempt)?.iter().all(|member| member.pid != pid)
        {
            let message = format!("{} has no process {pid}", attempt.public_id());
            return Err(Error::new(Code::NotFound, message, "List its processes again."));
        }
        self.instruct(&attempt, Action::Signal { name: name.to_owned(), pid })
    }

    pub fn resize(&self, scope: &Scope, reference: &str, rows: u16, cols: u16) -> Result<()> {
        let attempt = self.observe_live(scope, reference)?;
        check_terminal(&attempt)?;
        self.instruct(&attempt, Action::Resize { rows, cols })
    }

    fn instruct(&self, attempt: &Attempt, action: Action) -> Result<()> {
        let sent = self.tell(&attempt.seat, &attempt.address, action)?;
        sent.then_some(())
            .ok_or_else(|| conflict(attempt, "is not taking messages", "Check its status."))
    }

    pub fn processes(&self, scope: &Scope, reference: &str) -> Result<Vec<ProcessInfo>> {
        let describe = |process: Process| ProcessInfo {
            pid: process.pid,
            parent_pid: process.parent,
            command: crate::store::record::clip(&processes::command_line(process.pid).join(" ")),
            cpu_s: process.cpu_s,
            rss_bytes: process.rss_bytes,
        };
        self.inspect(scope, reference, |members| members.into_iter().map(describe).collect())
    }

    /// Whether a process of this run's own tree listens on the TCP port.
    pub fn is_listening(&self, scope: &Scope, reference: &str, port: u16) -> Result<bool> {
        let attempt = self.observe_run(scope, reference)?;
        self.check_pids_are_ours(&attempt)?;
        let Some(runner) = attempt.runner_pid else { return Ok(false) };
        let listeners = Listeners::seen_by(runner);
        if !listeners.may_have_port(port) {
            return Ok(false);
        }
        let holds_it = |members: Vec<Process>| listeners.of_run(runner, &members, port).is_some();
        self.inspect(scope, reference, holds_it)
    }

    pub(super) fn inspect<T: Default>(
        &self,
        scope: &Scope,
        reference: &str,
        look: impl FnOnce(Vec<Process>) -> T,
    ) -> Result<T> {
        let attempt = self.observe_run(scope, reference)?;
        if attempt.ended.is_some() {
            return Ok(T::default());
        }
        let seen = look(self.members(&attempt)?);
        // Had it finished meanwhile, we might have seen the runner's next run.
        let now = self.observe_run(scope, &attempt.public_id())?;
        Ok(if now.ended.is_none() && now.address == attempt.address { seen } else { T::default() })
    }

    fn members(&self, attempt: &Attempt) -> Result<Vec<Process>> {
        self.check_pids_are_ours(attempt)?;
        let Some(started) = &attempt.started else { return Ok(Vec::new()) };
        let mut members = processes::of_run(started.runner_pid, started.pid, started.whole_tree);
        members.retain(|member| !started.templates.contains(&member.pid));
        Ok(members)
    }

    pub(super) fn check_pids_are_ours(&self, attempt: &Attempt) -> Result<()> {
        if attempt.ended.is_some() {
            return Ok(());
        }
        check_reachable(&self.home, &attempt.seat, &attempt.address)?;

        let roster = Roster::open(&self.home, &attempt.seat.keeper)?;
        let row = roster.map(|roster| roster.row(attempt.seat.number)).transpose()?.flatten();
        if row.is_none_or(|row| row.shares_our_pids()) {
            return Ok(());
        }
        Err(Error::new(
            Code::Unsupported,
            format!("the processes of {} are in another pid namespace", attempt.public_id()),
            "Make this call in the container that started it. Its output and a stop work from here.",
        ))
    }
}

pub(super) fn check_terminal(attempt: &Attempt) -> Result<()> {
    if attempt.request.stdin == Stdin::Pty {
        return Ok(());
    }
    Err(Error::invalid(
        format!("{} has no terminal", attempt.public_id()),
        "Only a run with stdin=\"pty\" has a screen and a size.",
    ))
}
