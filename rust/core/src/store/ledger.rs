//! A batch's journal, replayed. The journal is the truth; the summary file only saves the replay.

mod warnings;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use serde::{Deserialize, Serialize};

use self::warnings::Warnings;
use super::address::{Address, Seat};
use super::home::Home;
use super::plan::{self, Header, Plan};
use super::record::{self, Ended, Event, Line};
use super::roster::{self, Roster};
use super::run::Attempt;
use super::sealed;
use crate::Result;
use crate::error::Context;
use crate::status::{BatchStatus, Counts, Outcome, State, Tally};
use crate::sys::file;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub round: u32,
    pub keeper: String,
    pub keeper_pid: i32,
    pub counts: Counts,
    pub stop_requested: bool,
    pub error: Option<String>,
    pub finished: bool,
    pub ended_us: Option<u64>,
    /// The journal's length when the batch finished. Any other length outdates this summary.
    pub journal_bytes: u64,
    #[serde(default, skip_serializing_if = "Warnings::is_empty")]
    pub warnings: Warnings,
}

impl Summary {
    /// The keeper's own summary, if it can be trusted.
    pub fn stored(home: &Home, batch_id: &str) -> Result<Option<Self>> {
        let directory = home.batch(batch_id);
        let Some(summary) = sealed::read::<Self>(&directory.summary()) else { return Ok(None) };
        let current = if summary.finished {
            directory
                .journal()
                .metadata()
                .is_ok_and(|journal| journal.len() == summary.journal_bytes)
        } else {
            roster::keeper_is_alive(home, &summary.keeper)?
        };
        Ok(current.then_some(summary))
    }

    pub fn status(&self, batch_id: &str, header: &Header) -> BatchStatus {
        BatchStatus {
            batch_id: batch_id.to_owned(),
            workspace: header.place.workspace.clone(),
            account: header.place.account.clone(),
            state: match (self.finished, self.stop_requested) {
                (true, _) => State::Finished,
                (false, true) => State::Stopping,
                (false, false) => State::Running,
            },
            outcome: self.finished.then(|| self.counts.outcome(self.stop_requested)),
            total: header.total,
            counts: self.counts,
            concurrency: header.concurrency,
            round: self.round.max(1),
            command: header.command.clone(),
            cwd: header.options.defaults.cwd.clone(),
            created_us: header.created_us,
            ended_us: self.ended_us,
            error: self.error.clone(),
            // A Ray coordinator has no pid that a caller could use, and gives 0.
            keeper_pid: Some(self.keeper_pid).filter(|&pid| pid != 0 && !self.finished),
            warnings: self.warnings.sentences(),
        }
    }
}

/// Where a line is in the journal. A length of 0 means that there is none.
#[derive(Clone, Copy, Debug, Default)]
struct Span {
    offset: u64,
    len: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub tally: Tally,
    pub attempt: u32,
    started: Span,
    ended: Span,
    pub stopping: bool,
    input_closed: bool,
}

impl Entry {
    pub fn has_own_line(&self) -> bool {
        self.started.len > 0 || self.ended.len > 0
    }
}

pub struct Ledger {
    pub batch_id: String,
    pub plan: Plan,
    pub summary: Summary,
    pub entries: Vec<Entry>,
    /// Tasks in the order that they finished, starting with those carried over by a retry.
    pub finish_order: Vec<u32>,
    pub carried_over: usize,
    /// Once the keeper is dead: the runners still at work, each with its task.
    pub orphans: Vec<(Seat, Address)>,
    pub halted_as: Option<Tally>,
    halted_us: Option<u64>,
    /// For the tasks that have been retried in this round, the attempt that they began it with.
    first_attempts: HashMap<u32, u32>,
    replayed_bytes: u64,
}

impl Ledger {
    pub fn load(home: &Home, batch_id: &str) -> Result<Self> {
        let mut ledger = Self::blank(batch_id, Plan::load(&home.batch(batch_id).plan())?);
        ledger.refresh(home)?;
        Ok(ledger)
    }

    pub fn blank(batch_id: &str, plan: Plan) -> Self {
        let total = plan.header.total;
        Self {
            batch_id: batch_id.to_owned(),
            plan,
            summary: Summary {
                counts: Counts { queued: total, ..Counts::default() },
                ..Summary::default()
            },
            entries: vec![Entry { attempt: 1, ..Entry::default() }; total as usize],
            finish_order: Vec::new(),
            carried_over: 0,
            orphans: Vec::new(),
            halted_as: None,
            halted_us: None,
            first_attempts: HashMap::new(),
            replayed_bytes: 0,
        }
    }

    /// Catches up with the journal, and concludes what a dead keeper has left undone.
    pub fn refresh(&mut self, home: &Home) -> Result<()> {
        self.orphans.clear();
        self.replay(home)?;
        while !self.summary.finished && !roster::keeper_is_alive(home, &self.summary.keeper)? {
            let keeper = self.summary.keeper.clone();
            let rows =
                Roster::find(home, &keeper)?.map(|roster| roster.supervised()).transpose()?;
            // After the locks, so that whatever the dead wrote is seen.
            self.replay(home)?;
            if self.summary.keeper == keeper {
                let rows = rows.into_iter().flatten().filter(|(_, row)| row.address.task.is_some());
                let seat = |number| Seat { keeper: keeper.clone(), number };
                self.orphans = rows.map(|(number, row)| (seat(number), row.address)).collect();
                let held = self.orphans.iter().filter_map(|(_, address)| address.task).collect();
                self.settle(|tally| !tally.is_final(), Tally::Lost, &held);
                self.summary.finished = self.summary.counts.unfinished() == 0;
                break;
            }
        }
        Ok(())
    }

    fn replay(&mut self, home: &Home) -> Result<()> {
        let path = home.batch(&self.batch_id).journal();
        let mut journal = File::open(&path).at("open", &path)?;
        let len = journal.metadata().at("read", &path)?.len();
        if len == self.replayed_bytes {
            return Ok(());
        }
        if len < self.replayed_bytes {
            *self = Self::blank(&self.batch_id, Plan::load(&home.batch(&self.batch_id).plan())?);
        }
        journal.seek(SeekFrom::Start(self.replayed_bytes)).at("read", &path)?;
        let mut reader = BufReader::with_capacity(1 << 16, journal);
        let mut bytes = Vec::new();
        while reader.read_until(b'\n', &mut bytes).at("read", &path)? > 0 {
            let span = Span { offset: self.replayed_bytes, len: bytes.len() as u32 };
            match record::parse(bytes.trim_ascii_end()) {
                Some(line) => self.apply(line, span),
                // It may be half written, and is read again next time.
                None if bytes.last() != Some(&b'\n') => break,
                None => {}
            }
            self.replayed_bytes += bytes.len() as u64;
            bytes.clear();
        }

        if !self.summary.warnings.is_empty() {
            let path = home.batch(&self.batch_id).plan();
            let plan_file = File::open(&path).at("open", &path)?;
            self.summary.warnings.name_tasks(|task| self.plan.name(&plan_file, task));
        }
        Ok(())
    }

    /// The attempt with which a task began this round.
    pub fn first_attempt(&self, task: u32) -> u32 {
        self.first_attempts.get(&task).copied().unwrap_or(self.entries[task as usize].attempt)
    }

    fn apply(&mut self, Line { task, attempt, event }: Line, span: Span) {
        let Some(task) = task else { return self.apply_to_batch(attempt, event) };
        let entry = self.entries.get_mut(task as usize);
        let Some(entry) = entry.filter(|entry| attempt >= entry.attempt && !entry.tally.is_final())
        else {
            return;
        };
        entry.attempt = attempt;
        let mut next = *entry;
        match event {
            Event::Started(_) => (next.tally, next.started) = (Tally::Running, span),
            Event::Stopping => next.stopping = true,
            Event::InputClosed => next.input_closed = true,
            Event::Ended(ended) if ended.again => {
                self.first_attempts.entry(task).or_insert(attempt);
                next = Entry { attempt: attempt.saturating_add(1), ..Entry::default() };
            }
            Event::Ended(ended) => {
                (next.tally, next.ended) = (ended.tally(), span);
                self.summary.warnings.note_end(task, &ended);
            }
            _ => {}
        }
        self.replace(task, next);
    }

    pub fn apply_to_batch(&mut self, round: u32, event: Event) {
        match event {
            Event::Opened { keeper, keeper_pid } => {
                let further = u32::from(self.summary.round > 0);
                for task in 0..self.plan.header.total {
                    let Entry { tally, attempt, .. } = self.entries[task as usize];
                    if tally != Tally::Succeeded {
                        let attempt = attempt.saturating_add(further);
                        self.replace(task, Entry { attempt, ..Entry::default() });
                    }
                }
                self.finish_order.retain(|&task| self.entries[task as usize].tally.is_final());
                self.carried_over = self.finish_order.len();
                self.halted_as = None;
                self.first_attempts.clear();

                let (counts, warnings) =
                    (self.summary.counts, self.summary.warnings.for_next_round());
                self.summary =
                    Summary { round, keeper, keeper_pid, counts, warnings, ..Summary::default() };
            }
            Event::Halted { at_us, tally, except, error } => {
                (self.halted_as, self.halted_us) = (Some(tally), Some(at_us));
                self.summary.stop_requested |= tally == Tally::Stopped;
                self.summary.error = self.summary.error.take().or(error);
                self.settle(|now| now == Tally::Queued, tally, &except.into_iter().collect());
            }
            Event::Warned { text } => self.summary.warnings.of_batch = Some(text),
            Event::Closed { at_us } => {
                self.settle(|tally| !tally.is_final(), Tally::Lost, &HashSet::new());
                (self.summary.finished, self.summary.ended_us) = (true, Some(at_us));
            }
            _ => {}
        }
    }

    /// Gives many tasks an outcome that has no line of its own.
    fn settle(&mut self, applies: fn(Tally) -> bool, tally: Tally, except: &HashSet<u32>) {
        if self.summary.counts.unfinished() == 0 {
            return;
        }
        for task in 0..self.plan.header.total {
            let entry = self.entries[task as usize];
            if applies(entry.tally) && !except.contains(&task) {
                self.replace(task, Entry { tally, ..entry });
            }
        }
    }

    fn replace(&mut self, task: u32, next: Entry) {
        let previous = std::mem::replace(&mut self.entries[task as usize], next);
        self.summary.counts.shift(previous.tally, next.tally, 1);
        if next.tally.is_final() {
            self.finish_order.push(task);
        }
    }

    pub fn attempts(
        &self,
        home: &Home,
        tasks: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<Attempt>> {
        let directory = home.batch(&self.batch_id);
        let plan = File::open(directory.plan()).at("open", &directory.plan())?;
        let journal = File::open(directory.journal()).at("open", &directory.journal())?;
        tasks.into_iter().map(|task| self.attempt(&plan, &journal, task)).collect()
    }

    fn attempt(&self, plan: &File, journal: &File, task: u32) -> Result<Attempt> {
        let entry = self.entries[task as usize];
        let header = &self.plan.header;
        let event = |span: Span| -> Result<Option<Event>> {
            let bytes = file::read_range(journal, span.offset, span.len as usize);
            Ok(record::parse(&bytes.doing("read a batch's journal")?).map(|line| line.event))
        };
        let started = match event(entry.started)? {
            Some(Event::Started(started)) => Some(started),
            _ => None,
        };
        let halted = |outcome| Ended {
            at_us: self.halted_us,
            ..Ended::unstarted(outcome, self.summary.error.clone())
        };
        let ended = match (event(entry.ended)?, entry.tally) {
            (Some(Event::Ended(ended)), _) => Some(ended),
            (_, Tally::Queued | Tally::Running) => None,
            (_, Tally::Stopped) => Some(halted(Outcome::Stopped)),
            (_, Tally::Skipped) => Some(halted(Outcome::Skipped)),
            _ => Some(Ended::abandoned()),
        };
        let orphan = self.orphans.iter().find(|(_, address)| address.task == Some(task));
        let seat = started.as_ref().map(|started| &started.seat).or(orphan.map(|(seat, _)| seat));
        let spec =
            plan::read_task(plan, task, self.plan.line(task))?.over(&header.options.defaults);
        Ok(Attempt {
            address: Address {
                id: self.batch_id.clone(),
                task: Some(task),
                attempt: entry.attempt,
            },
            place: header.place.clone(),
            request: (&spec).into(),
            created_us: header.created_us,
            seat: seat.cloned().unwrap_or_else(|| Seat::of_keeper(&self.summary.keeper)),
            runner_pid: started.as_ref().map(|started| started.runner_pid),
            started,
            stopping: entry.stopping,
            input_closed: entry.input_closed,
            ended,
            history: Default::default(),
        })
    }
}
