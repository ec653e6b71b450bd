//! A batch's journal, replayed. The journal is the truth; the summary file only saves the replay.

mod outage;
mod summary;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use self::outage::LastMinute;
pub use self::summary::Summary;
use super::address::{Address, Seat};
use super::durable;
use super::home::Home;
use super::origin::{self, Origin};
use super::plan::{self, Plan, secrets};
use super::record::{self, Added, Ended, Event, Line, Opened, Started};
use super::roster::{self, Roster};
use super::run::{Attempt, History};
use crate::Result;
use crate::error::Context;
use crate::inherited::Inherited;
use crate::status::{Counts, Outcome, Tally};
use crate::sys::file;

/// Where a line begins in the journal, in few bytes because a million tasks have two each. The
/// default means that there is none: a journal begins with a newline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Position([u8; 5]);

impl Position {
    fn at(offset: u64) -> Self {
        let [a, b, c, d, e, ..] = offset.to_le_bytes();
        Self([a, b, c, d, e])
    }

    fn is_set(self) -> bool {
        self != Self::default()
    }

    fn read(self, journal: &File) -> Result<Option<Event>> {
        if !self.is_set() {
            return Ok(None);
        }

        let [a, b, c, d, e] = self.0;
        let (offset, mut len) = (u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]), 512);
        loop {
            let bytes = file::read_range(journal, offset, len).doing("read a batch's journal")?;
            let end = memchr::memchr(b'\n', &bytes).unwrap_or(bytes.len());
            if end < len {
                return Ok(record::parse(&bytes[..end]).map(|line| line.event));
            }
            len *= 8;
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub tally: Tally,
    pub attempt: u32,
    started: Position,
    ended: Position,
    /// `ended` is the line that halted its round.
    is_halted: bool,
    pub stopping: bool,
    /// It has ended, printed nothing, and kept nothing that may print later.
    pub is_silent: bool,
    input_closed: bool,
}

impl Entry {
    pub fn has_own_line(&self) -> bool {
        self.started.is_set() || (self.ended.is_set() && !self.is_halted)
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
    /// The counts with which this round began.
    pub carried: Counts,
    pub additions: Vec<Added>,
    /// The inherited variables that its commands name, as each round must have them.
    pub inherited: Inherited,
    /// From a journal of format 2: the names of all that the first round inherited.
    pub inherited_names: BTreeSet<String>,
    /// Once the keeper is dead: the runners still at work, each with its task.
    pub orphans: Vec<(Seat, Address)>,
    pub halted_as: Option<Tally>,
    /// When and why each halt came.
    halts: HashMap<Position, (u64, Option<String>)>,
    /// For the tasks that have been retried in this round, the attempt that they began it with.
    first_attempts: HashMap<u32, u32>,
    /// For the running tasks that a sandbox has refused something, the last line that says what.
    denials: HashMap<u32, Position>,
    /// Where the attempts that have been retried started, since their output is still stored.
    earlier_starts: BTreeMap<(u32, u32), Position>,
    last_minute: LastMinute,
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
            halts: HashMap::new(),
            carried: Counts::default(),
            additions: Vec::new(),
            inherited: Inherited::new(batch_id),
            inherited_names: BTreeSet::new(),
            first_attempts: HashMap::new(),
            denials: HashMap::new(),
            earlier_starts: BTreeMap::new(),
            last_minute: LastMinute::default(),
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
                self.settle(Tally::Lost, None, &held);
                self.summary.finished = self.summary.counts.unfinished() == 0;
                if origin::origin(&keeper) != Origin::ThisBoot {
                    self.note_outage();
                    self.name_warned_tasks(home)?;
                }
                if self.summary.is_complete(self.plan.header.total) {
                    // A reader that may not write leaves it to the next.
                    let _ = self.erase_secrets(home);
                }
                break;
            }
        }
        Ok(())
    }

    /// The round was never closed, and the machine has booted since.
    fn note_outage(&mut self) {
        self.summary.warnings.note_outage(&self.last_minute.cut_short());
    }

    /// In place of a keeper that died before it could close the round.
    fn erase_secrets(&self, home: &Home) -> Result<()> {
        let directory = home.batch(&self.batch_id);
        let plan = file::private().open(&self.plan.path).at("open", &self.plan.path)?;
        // A retry holds this lock while it reopens the batch, and then the journal is longer.
        file::lock_byte(&plan, 0).at("lock", &self.plan.path)?;
        let _lock = file::Exclusive(plan);

        let journal = directory.journal();
        match journal.metadata().at("read", &journal)?.len() == self.replayed_bytes {
            // A power cut must not take the results that made the secrets needless.
            true if directory.secrets().exists() => {
                durable::sync_path(&journal).and_then(|_| secrets::erase(&directory))
            }
            true => secrets::erase(&directory),
            false => Ok(()),
        }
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
            match record::parse(bytes.trim_ascii_end()) {
                Some(line) => self.apply(line, Position::at(self.replayed_bytes))?,
                // It may be half written, and is read again next time.
                None if bytes.last() != Some(&b'\n') => break,
                None => {}
            }
            self.replayed_bytes += bytes.len() as u64;
            bytes.clear();
        }
        self.name_warned_tasks(home)
    }

    fn name_warned_tasks(&mut self, home: &Home) -> Result<()> {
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

    fn apply(&mut self, Line { task, attempt, event }: Line, at: Position) -> Result<()> {
        match (task, event) {
            (Some(task), event) => self.apply_to_task(task, attempt, event, at),
            (None, Event::Added(added)) => self.add(*added)?,
            (None, event) => self.apply_to_batch(attempt, event, at),
        }
        Ok(())
    }

    fn add(&mut self, added: Added) -> Result<()> {
        self.plan.load_added(added.from, added.count)?;
        self.entries
            .resize(self.plan.header.total as usize, Entry { attempt: 1, ..Entry::default() });
        self.summary.counts.queued += added.count;
        self.summary.note_addition(&added);
        self.inherited.digests.extend(added.digests.clone());
        self.additions.push(added);
        Ok(())
    }

    fn apply_to_task(&mut self, task: u32, attempt: u32, event: Event, at: Position) {
        let entry = self.entries.get_mut(task as usize);
        let Some(entry) = entry.filter(|entry| attempt >= entry.attempt && !entry.tally.is_final())
        else {
            return;
        };
        entry.attempt = attempt;
        let mut next = *entry;
        self.last_minute.note(task, &event);
        if let Event::Ended(Ended { leftovers_run_id: Some(_), .. }) = &event {
            self.summary.leftovers_kept += 1;
        }
        if matches!(event, Event::Started(_) | Event::Ended(_)) {
            self.denials.remove(&task);
        }
        match event {
            Event::Denied(_) => _ = self.denials.insert(task, at),
            Event::Started(_) => (next.tally, next.started) = (Tally::Running, at),
            Event::Prioritized { priority } => _ = self.plan.priorities.insert(task, priority),
            Event::Stopping => next.stopping = true,
            Event::InputClosed => next.input_closed = true,
            Event::Ended(ended) if ended.again => {
                self.first_attempts.entry(task).or_insert(attempt);
                next = Entry { attempt: attempt.saturating_add(1), ..Entry::default() };
            }
            Event::Ended(ended) => {
                (next.tally, next.ended) = (ended.tally(), at);
                next.is_silent = ended.leftovers_run_id.is_none()
                    && ended.usage.as_ref().is_some_and(|it| it.produced == [0, 0]);
                self.summary.warnings.note_end(task, &ended);
            }
            _ => {}
        }
        self.replace(task, next);
    }

    /// Takes the round's first line into account.
    pub fn open(&mut self, round: u32, opened: Opened) {
        let Opened { keeper, keeper_pid, tuning, only, digests, inherited } = opened;
        self.inherited.digests.extend(digests);
        if self.summary.round == 0 {
            self.inherited_names = inherited;
        } else {
            self.settle(Tally::Lost, None, &HashSet::new());
            self.queue_again(only.as_ref());
        }
        match origin::is_same_boot(&self.summary.keeper, &keeper) {
            true => self.last_minute.forget(),
            false => self.note_outage(),
        }
        self.carried_over = self.finish_order.len();
        self.carried = self.summary.counts;
        self.halted_as = None;
        self.first_attempts.clear();

        self.summary = Summary {
            round,
            keeper,
            keeper_pid,
            counts: self.summary.counts,
            warnings: self.summary.warnings.for_next_round(),
            total: self.summary.total,
            leftovers_kept: self.summary.leftovers_kept,
            controls: self.summary.controls.for_next_round(),
            command: self.summary.command.take(),
            ..Summary::default()
        };
        self.summary.controls.apply(&tuning);
    }

    fn queue_again(&mut self, only: Option<&BTreeSet<u32>>) {
        for task in 0..self.plan.header.total {
            let Entry { tally, attempt, .. } = self.entries[task as usize];
            if tally != Tally::Succeeded && only.is_none_or(|only| only.contains(&task)) {
                let attempt = attempt.saturating_add(1);
                self.replace(task, Entry { attempt, ..Entry::default() });
            }
        }
        self.finish_order.retain(|&task| self.entries[task as usize].tally.is_final());
    }

    fn apply_to_batch(&mut self, round: u32, event: Event, at: Position) {
        match event {
            Event::Opened(opened) => self.open(round, *opened),
            Event::Tuned(tuning) => self.summary.controls.apply(&tuning),
            Event::Halted { at_us, tally, except, error, satisfied } => {
                self.halted_as = Some(tally);
                self.summary.note_halt(tally, satisfied);
                self.summary.error = self.summary.error.take().or(error);
                self.halts.insert(at, (at_us, self.summary.error.clone()));
                self.settle(tally, Some(at), &except.into_iter().collect());
            }
            Event::Warned { text } => _ = self.summary.warnings.note_of_batch(&text),
            Event::Closed { at_us } => {
                self.last_minute.forget();
                self.settle(Tally::Lost, None, &HashSet::new());
                (self.summary.finished, self.summary.ended_us) = (true, Some(at_us));
            }
            _ => {}
        }
    }

    /// Gives unfinished tasks an outcome that has no line of its own. A `halt` spares the running.
    fn settle(&mut self, tally: Tally, halt: Option<Position>, except: &HashSet<u32>) {
        if self.summary.counts.unfinished() == 0 {
            return;
        }

        let (ended, is_halted) = (halt.unwrap_or_default(), halt.is_some());
        for task in 0..self.plan.header.total {
            let entry = self.entries[task as usize];
            let applies =
                entry.tally == Tally::Queued || (entry.tally == Tally::Running && !is_halted);
            if applies && !except.contains(&task) {
                self.replace(task, Entry { tally, ended, is_halted, ..entry });
            }
        }
    }

    fn replace(&mut self, task: u32, next: Entry) {
        let previous = std::mem::replace(&mut self.entries[task as usize], next);
        if previous.attempt < next.attempt && previous.started.is_set() {
            self.earlier_starts.insert((task, previous.attempt), previous.started);
        }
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

    /// The number and the start of each attempt that a task had before its latest.
    pub fn earlier_starts(&self, journal: &File, task: u32) -> Result<Vec<(u32, Started)>> {
        let mut starts = Vec::new();
        for (&(_, attempt), position) in self.earlier_starts.range((task, 0)..=(task, u32::MAX)) {
            if let Some(Event::Started(started)) = position.read(journal)? {
                starts.push((attempt, started));
            }
        }
        Ok(starts)
    }

    fn attempt(&self, plan: &File, journal: &File, task: u32) -> Result<Attempt> {
        let entry = self.entries[task as usize];
        let header = &self.plan.header;
        let started = match entry.started.read(journal)? {
            Some(Event::Started(started)) => Some(started),
            _ => None,
        };
        let mut ended = match self.halts.get(&entry.ended) {
            Some((at_us, error)) => {
                let is_stopped = entry.tally == Tally::Stopped;
                let outcome = if is_stopped { Outcome::Stopped } else { Outcome::Skipped };
                Some(Ended { at_us: Some(*at_us), ..Ended::unstarted(outcome, error.clone()) })
            }
            None => match entry.ended.read(journal)? {
                Some(Event::Ended(ended)) => Some(ended),
                _ => entry.tally.is_final().then(Ended::abandoned),
            },
        };
        if let Some(ended) = ended.as_mut().filter(|_| self.last_minute.is_in_doubt(task)) {
            ended.warnings.push(outage::TASK_WARNING.to_owned());
        }
        let denied = match self.denials.get(&task).copied().unwrap_or_default().read(journal)? {
            Some(Event::Denied(denied)) => denied,
            _ => Vec::new(),
        };
        let orphan = self.orphans.iter().find(|(_, address)| address.task == Some(task));
        let seat = started.as_ref().map(|started| &started.seat).or(orphan.map(|(seat, _)| seat));
        let mut spec =
            plan::read_task(plan, task, self.plan.line(task))?.over(&header.options.defaults);
        spec.priority = self.plan.priorities.get(&task).copied();
        let additions = &self.additions[..self.additions.partition_point(|it| it.first <= task)];
        Ok(Attempt {
            address: Address {
                id: self.batch_id.clone(),
                task: Some(task),
                attempt: entry.attempt,
            },
            place: header.place.clone(),
            request: (&spec).into(),
            created_us: additions.last().map_or(header.created_us, |added| added.at_us),
            seat: seat.cloned().unwrap_or_else(|| Seat::of_keeper(&self.summary.keeper)),
            runner_pid: started.as_ref().map(|started| started.runner_pid),
            started,
            stopping: entry.stopping,
            input_closed: entry.input_closed,
            ended,
            history: History { denied, ..History::default() },
        })
    }
}
