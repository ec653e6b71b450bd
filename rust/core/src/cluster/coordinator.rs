//! Drives one round's state with chunks for holders, and stores what their nodes report.
//!
//! Nothing may leave for a node before [`Coordinator::flush`] has succeeded. One that is killed
//! then comes back knowing every chunk that may exist.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::time::Instant;

use super::chunk::{Ending, Report, part_name};
use super::store::{Store, keeper_id, put};
use crate::client::draft::AmendRequest;
use crate::client::{parse, to_json};
use crate::error::Context;
use crate::keeper::batch::events::{Effect, Event};
use crate::keeper::batch::round::Round;
use crate::keeper::batch::state::BatchState;
use crate::spec::BatchOptions;
use crate::status::{Outcome, Tally};
use crate::store::address::{Address, Seat};
use crate::store::control::{Action, Termination};
use crate::store::home::{Home, open_creating};
use crate::store::ledger::Ledger;
use crate::store::output::{self, STREAMS};
use crate::store::plan::secrets;
use crate::store::record::{self, Ended, Handed, Started, clip};
use crate::store::{plan, run};
use crate::sys::file;
use crate::{Result, ids};

/// Tasks that one node runs as a local batch. It knows each by its position.
pub struct Chunk {
    pub handed: Handed,
    /// The tasks whose fate is not known, and those of them that are known to have started.
    pub held: BTreeSet<u32>,
    pub started: BTreeSet<u32>,
    /// Each for a position, or with None for the whole chunk.
    pub stops: Vec<(Option<u32>, Termination)>,
    /// Start no more of them.
    pub drain: bool,
}

pub struct Coordinator {
    home: Home,
    batch_id: String,
    round: Round,
    /// By their numbers, which are the state's holders.
    pub chunks: BTreeMap<u32, Chunk>,
    chunks_made: u32,
    /// Chunks whose nodes have something new to be told.
    pub redirected: BTreeSet<u32>,
    /// The files that the tasks with little output share.
    shared_output: [Option<File>; 2],
}

impl Coordinator {
    /// Takes the round up where its journal ends. None if it is over, or has never opened.
    pub fn resume(store: &Store, batch_id: String, number: u32) -> Result<Option<Self>> {
        let (home, directory) = (store.0.clone(), store.0.batch(&batch_id));
        if !run::is_stored(&home, &batch_id) {
            return Ok(None);
        }
        let ledger = Ledger::load(&home, &batch_id)?;
        if ledger.summary.finished || ledger.summary.round != number {
            return Ok(None);
        }

        let path = directory.journal();
        let journal = file::private().append(true).open(&path).at("open", &path)?;
        let (mut handed, mut holders) = (Vec::new(), BTreeMap::new());
        for line in BufReader::new(&journal).split(b'\n') {
            let Some(line) = record::parse(&line.at("read", &path)?) else { continue };
            match (line.task, line.event) {
                (_, record::Event::Opened(_)) => holders.clear(),
                (_, record::Event::Handed(chunk)) => {
                    holders.extend(chunk.tasks.iter().map(|&task| (task, handed.len() as u32)));
                    handed.push(chunk);
                }
                (_, record::Event::Returned { tasks }) => {
                    tasks.iter().for_each(|task| _ = holders.remove(task));
                }
                (Some(task), record::Event::Ended(_)) => _ = holders.remove(&task),
                _ => {}
            }
        }

        let edges = ledger.plan.edges()?;
        let (round, effects) = Round::new(&home, ledger, &edges, journal, &holders)?;
        let (chunks, redirected, shared_output) = Default::default();
        let mut this =
            Self { home, batch_id, round, chunks, chunks_made: 0, redirected, shared_output };
        handed.into_iter().for_each(|chunk| this.add_chunk(chunk));
        this.chunks.retain(|_, chunk| !chunk.held.is_empty());
        this.obey(effects);
        this.drain_if_too_wide();
        Ok(Some(this))
    }

    pub fn state(&self) -> &BatchState {
        &self.round.state
    }

    /// How many tasks are over, how many are with nodes, and how many wait.
    pub fn progress(&self) -> (u32, u32, u32) {
        let unfinished = self.state().counts().unfinished();
        let held = self.state().in_flight().len() as u32;
        (self.round.plan.header.total - unfinished, held, unfinished - held)
    }

    fn add_chunk(&mut self, handed: Handed) {
        let (mut held, mut started) = (BTreeSet::new(), BTreeSet::new());
        for (position, task) in (0..).zip(&handed.tasks) {
            let in_flight = self.state().in_flight().get(task);
            if let Some(task) = in_flight.filter(|task| task.holder == self.chunks_made) {
                held.insert(position);
                started.extend((task.tally == Tally::Running).then_some(position));
            }
        }

        let chunk = Chunk { handed, held, started, stops: Vec::new(), drain: false };
        self.chunks.insert(self.chunks_made, chunk);
        self.chunks_made += 1;
    }

    /// Returns the tasks that are to start.
    fn step(&mut self, event: Event) -> Vec<u32> {
        let effects = self.round.step(event);
        self.obey(effects)
    }

    fn obey(&mut self, effects: Vec<Effect>) -> Vec<u32> {
        let mut starts = Vec::new();
        for effect in effects {
            match effect {
                Effect::Start { attempt, .. } => starts.push(attempt.task),
                Effect::Tell { holder, task, action } => self.tell(holder, task, action),
                // Shortages are for each node's own keeper to meet.
                Effect::SetTimer(..) | Effect::Record(_) => {}
            }
        }
        starts
    }

    fn tell(&mut self, number: u32, task: u32, action: Action) {
        let (is_for_all, attempt) = (self.state().is_stopped(), self.state().attempt(task));
        let Some(chunk) = self.chunks.get_mut(&number) else { return };
        let Action::Stop(how) = action else {
            self.redirected.extend((!chunk.drain).then_some(number));
            chunk.drain = true;
            return;
        };

        let stop = (if is_for_all { None } else { chunk.position(task) }, how);
        if !chunk.stops.contains(&stop) {
            chunk.stops.push(stop);
            chunk.drain |= is_for_all;
            self.redirected.insert(number);
            if let Some(attempt) = attempt.filter(|_| !is_for_all) {
                self.round.note(Some(task), attempt, record::Event::Stopping);
            }
        }
    }

    /// Makes a chunk of at most `tasks`, to run at most `slots` at a time, and returns its number.
    pub fn hand_out(&mut self, node_id: String, slots: u32, tasks: usize) -> Result<Option<u32>> {
        let (holder, id) = (self.chunks_made, format!("b-{}", ids::random_hex()?));
        let tasks = self.step(Event::Room { holder, tasks });
        if tasks.is_empty() {
            return Ok(None);
        }

        let handed = Handed { id, node_id, width: slots.min(tasks.len() as u32), tasks };
        self.round.note_of_batch(record::Event::Handed(handed.clone()));
        self.add_chunk(handed);
        Ok(Some(holder))
    }

    /// A chunk's lines of the plan, and the options of its local batch. None once its node has
    /// shown that it has the chunk.
    pub fn order(&self, number: u32) -> Result<Option<(Vec<u8>, String)>> {
        let (Round { plan, plan_file, state, summary, .. }, chunk) =
            (&self.round, &self.chunks[&number]);
        if !chunk.started.is_empty() || chunk.held.len() < chunk.handed.tasks.len() {
            return Ok(None);
        }

        let mut lines = Vec::new();
        for run in
            chunk.handed.tasks.chunk_by(|task, next| plan.line(*task).1 == plan.line(*next).0)
        {
            let (start, end) = (plan.line(run[0]).0, plan.line(run[run.len() - 1]).1);
            let bytes = file::read_range(plan_file, start, (end - start) as usize);
            let bytes = bytes.doing("read a batch's plan")?;
            for (&task, line) in run.iter().zip(String::from_utf8_lossy(&bytes).lines()) {
                let reveal = |spec: &mut _| secrets::reveal(&self.round.directory, task, spec);
                lines.extend(plan::edit_line(line, &["\"secrets\""], reveal)?.as_bytes());
                lines.push(b'\n');
            }
        }

        // Its share of the failures, after which it gives the rest of its tasks back.
        let width = chunk.handed.width;
        let share =
            |left| (u64::from(left) * u64::from(width) / state.concurrency().max(1) as u64) as u32;
        let options = BatchOptions {
            defaults: self.round.defaults_to_run_with(),
            concurrency: Some(width),
            max_failures: state.failures_left().map(|left| share(left).max(1)),
            overriding_timeout_s: summary.controls.options(&plan.header).overriding_timeout_s,
            // Each chunk would count its own from 1.
            hides_slot: true,
            warm: plan.header.options.warm,
            preload: plan.header.options.preload.clone(),
            ..BatchOptions::default()
        };
        Ok(Some((lines, to_json(&options))))
    }

    /// A task at an attempt, or with None the whole batch.
    pub fn stop(&mut self, task: Option<(u32, u32)>, how: Termination) {
        self.step(match task {
            Some((task, attempt)) => Event::StopTask { task, attempt, how },
            None => Event::Stop(how),
        });
    }

    /// Carries out a request to change the batch, or its `task`. Returns the first new index.
    pub fn amend(&mut self, request: &str, task: Option<u32>) -> Result<u32> {
        let (change, lines) = parse::<AmendRequest>(request)?.prepare(task)?;
        let (first, effects) = self.round.amend(&change, &lines)?;
        self.obey(effects);
        if change.concurrency.is_some() {
            self.drain_if_too_wide();
        }
        self.round.sync_change(&change)?;
        Ok(first)
    }

    /// Has the nodes give back what they have not started, if they could run too many at once.
    fn drain_if_too_wide(&mut self) {
        let width = |chunk: &Chunk| chunk.held.len().min(chunk.handed.width as usize);
        if self.chunks.values().map(width).sum::<usize>() > self.state().concurrency() {
            for (&number, chunk) in self.chunks.iter_mut().filter(|(_, chunk)| !chunk.drain) {
                chunk.drain = true;
                self.redirected.insert(number);
            }
        }
    }

    pub fn give_up(&mut self, reason: String) {
        self.step(Event::GiveUp(reason));
    }

    /// The node of a task that is running, and its id there.
    pub fn locate(&self, task: u32) -> Option<(String, String)> {
        let held = self.state().in_flight().get(&task).filter(|it| it.tally == Tally::Running)?;
        let chunk = self.chunks.get(&held.holder)?;
        let local_id = format!("{}/{}", chunk.handed.id, chunk.position(task)?);
        Some((chunk.handed.node_id.clone(), local_id))
    }

    /// Stores a report, once its pieces have been put in place. `failure` is why some have not.
    pub fn take_in(&mut self, number: u32, report: &[u8], failure: Option<&str>) -> Result<()> {
        let Some(line_end) = memchr::memchr(b'\n', report) else { return Ok(()) };
        let mut streams = &report[line_end + 1..];
        let report: Report = parse(&String::from_utf8_lossy(&report[..line_end]))?;

        report.warning.into_iter().for_each(|text| self.round.warn(text));
        for (position, started) in report.started {
            self.note_start(number, position, started, self.shared_seat(), [0, 0]);
        }
        for mut ending in report.ended {
            let inline = ending.inline.map(|len| streams.split_off(..len).unwrap_or_default());
            if let Some(started) = ending.started.take() {
                let place = match failure.filter(|_| !ending.files.is_empty()) {
                    Some(cause) => Err(crate::Error::invalid(cause, "")),
                    None => self.keep_output(number, &ending, inline),
                };
                if let (Err(error), Some(usage)) = (&place, &mut ending.ended.usage) {
                    usage.kept = [0, 0];
                    usage.output_error = Some(clip(&format!("not kept on the head: {error}")));
                }
                let (seat, output_at) = place.unwrap_or_else(|_| (self.shared_seat(), [0, 0]));
                self.note_start(number, ending.position, started, seat, output_at);
            }
            self.end(number, ending.position, ending.ended);
        }
        self.take_back(number, report.returned);
        Ok(())
    }

    /// Forgets a chunk. What it still holds has not started, unless there is a `loss`, in which
    /// case any of it may have run, and nobody can say.
    pub fn retire(&mut self, number: u32, loss: Option<String>) {
        let held: Vec<u32> = self.chunks[&number].held.iter().copied().collect();
        match loss {
            None => self.take_back(number, held),
            Some(error) => {
                let error = Some(error);
                let lost = Ended { outcome: Outcome::Lost, error, ..Ended::default() };
                held.into_iter().for_each(|position| self.end(number, position, lost.clone()));
            }
        }
        self.chunks.remove(&number);
    }

    fn address(&self, number: u32, position: u32) -> Address {
        let task = self.chunks[&number].handed.tasks[position as usize];
        let attempt = self.state().attempt(task).unwrap_or_default();
        Address { id: self.batch_id.clone(), task: Some(task), attempt }
    }

    /// A stream's tag shows whose it is not, so this also serves a task with no output here.
    fn shared_seat(&self) -> Seat {
        Seat { keeper: self.round.summary.keeper.clone(), number: 1 }
    }

    /// Saying so again replaces what was said.
    fn note_start(
        &mut self,
        number: u32,
        position: u32,
        started: Started,
        seat: Seat,
        output_at: [u64; 2],
    ) {
        let Address { task, attempt, .. } = self.address(number, position);
        let started = Started { seat, output_at, ..started };
        self.round.note(task, attempt, record::Event::Started(started));
        self.chunks.entry(number).and_modify(|chunk| _ = chunk.started.insert(position));
        task.into_iter().for_each(|task| _ = self.step(Event::Started(task)));
    }

    fn let_go(&mut self, number: u32, position: u32) -> u32 {
        let chunk = self.chunks.get_mut(&number).expect("the chunk has not been retired");
        chunk.held.remove(&position);
        chunk.started.remove(&position);
        chunk.handed.tasks[position as usize]
    }

    fn end(&mut self, number: u32, position: u32, ended: Ended) {
        let task = self.let_go(number, position);
        self.step(Event::Ended(task, Box::new(ended)));
    }

    fn take_back(&mut self, number: u32, positions: Vec<u32>) {
        let tasks: Vec<u32> = positions.into_iter().map(|at| self.let_go(number, at)).collect();
        for &task in &tasks {
            self.step(Event::Returned(task));
        }
        // After any ends that this has caused, or a crash between the two would leave them out.
        if !tasks.is_empty() {
            self.round.note_of_batch(record::Event::Returned { tasks });
        }
    }

    /// Returns the seat and the offsets by which the streams are found.
    fn keep_output(
        &mut self,
        number: u32,
        ending: &Ending,
        inline: [&[u8]; 2],
    ) -> Result<(Seat, [u64; 2])> {
        let address = self.address(number, ending.position);
        let tag = output::tag(&address).to_le_bytes();
        let (mut seat, mut output_at) = (self.shared_seat(), [0, 0]);

        for (stream, bytes) in inline.into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let path = output::stream_path(&self.home, &address, &seat, stream);
            let shared = match &mut self.shared_output[stream] {
                Some(shared) => shared,
                absent => absent.insert(open_creating(file::private().create(true), &path)?),
            };
            output_at[stream] = shared.seek(SeekFrom::End(0)).at("write", &path)?;
            shared.write_all(&[&tag, &bytes[tag.len()..]].concat()).at("write", &path)?;
        }

        for extension in &ending.files {
            let name = part_name(&self.chunks[&number].handed.id, ending.position, extension);
            let part = self.home.batch(&self.batch_id).0.join(name);
            let mut path = output::attempt_path(&self.home, &address, extension);
            if let Some(stream) = STREAMS.iter().position(|name| name == extension) {
                // A seat of its own gives it files of its own.
                seat.keeper = format!("{:016x}", output::tag(&address));
                path = output::stream_path(&self.home, &address, &seat, stream);
                put(&part, 0, &tag)?;
            }
            fs::rename(&part, &path).at("create", &path)?;
        }
        Ok((seat, output_at))
    }

    /// Returns whether all that has been decided is on disk.
    pub fn flush(&mut self) -> bool {
        self.round.sync_soon();
        self.round.flush().and_then(|()| self.round.publish()).is_ok()
    }

    /// Begins a sync of the results if one is due. Returns in how many seconds to call it again.
    pub fn sync_if_due(&mut self) -> Option<f64> {
        self.round.syncer.start_if_due();
        let due = self.round.syncer.due()?;
        Some(due.saturating_duration_since(Instant::now()).as_secs_f64())
    }

    /// Returns whether that is on disk.
    pub fn close(&mut self) -> bool {
        if self.round.close().is_err() {
            return false;
        }
        let keeper = keeper_id(&self.batch_id, self.round.summary.round);
        let _ = fs::remove_dir_all(self.home.live().join(keeper));
        true
    }
}

impl Chunk {
    fn position(&self, task: u32) -> Option<u32> {
        self.handed.tasks.iter().position(|&other| other == task).map(|position| position as u32)
    }
}
