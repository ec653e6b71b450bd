//! The keeper of one batch: it turns what runners, clients and the system say into events of the
//! batch's state, and that state's effects into messages.
//!
//! Runners write their own results to the journal, so that those outlive the keeper.

mod answer;
mod closing;
mod kept;
mod memory;
mod reports;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::time::{Duration, Instant};

use self::answer::AwaitedAnswer;
use super::events::{Attempt, Effect, Event};
use super::offers::{DEAF_NAP, NAP, Offers};
use super::opening::{self, Opened};
use super::reserve::JournalReserve;
use super::round::Round;
use super::spools::UnreadSpools;
use super::timers::Timers;
use crate::error::Context;
use crate::keeper::runners::Runners;
use crate::protocol::{Assignment, BatchContext, Opening, Report, ToRunner};
use crate::store::address::{Address, KEEPER_SEAT};
use crate::store::change::{Answer, ChangeFile};
use crate::store::control::{Action, Message, Termination};
use crate::store::{running_limit, troubles};
use crate::sys::channel::Channel;
use crate::sys::exit_watch::ExitWatch;
use crate::sys::poll::{self, Poll};
use crate::task_ring::{Claimant, HOLDING_SEATS};
use crate::{Error, Result};

const LIMIT_INTERVAL: Duration = Duration::from_millis(50);
/// For so long after a runner has held the ring, reports are heard at once: others wait for them.
const ALERT_FOR: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Wake {
    Signals,
    Owner,
    NamedOwner,
    Control,
    Limit,
    Runner(u32),
}

#[derive(Default)]
struct RunnerSlot {
    /// None once the runner has hung up or is about to.
    link: Option<Channel>,
    /// The first is the one that it reports next. Any others it has claimed since, one by one.
    /// Each comes with a point of the journal that its lines follow.
    tasks: VecDeque<(u32, u64)>,
    /// Those of its tasks that a claim has shown to have succeeded. No report comes for them.
    succeeded: VecDeque<u32>,
}

impl RunnerSlot {
    fn has_first_succeeded(&self) -> bool {
        self.tasks.front().is_some_and(|(task, _)| self.succeeded.front() == Some(task))
    }
}

struct Keeper {
    runners: Runners,
    round: Round,
    join: ToRunner,
    batch_id: String,
    /// For each change that has begun to come, the JSON of its `env_file` variables.
    change_parts: HashMap<String, Vec<u8>>,
    slots: BTreeMap<u32, RunnerSlot>,
    /// The runners that supervise a finished task's leftovers, by seat, each with that task.
    kept: BTreeMap<u32, Address>,
    reserve: JournalReserve,
    offers: Offers,
    limit_bell: Option<File>,
    /// When to read the limit again, where its bell cannot be listened to.
    limit_check: Option<Instant>,
    /// When to look again, while there is too little memory for `min_free_mb`.
    memory_check: Option<Instant>,
    timers: Timers,
    /// Whether a runner holds the ring when its task does not succeed, and when one last did.
    counts_failures: bool,
    last_hold: Option<Instant>,
    ends_with_owner: bool,
    /// When the last two tasks were reported, the later one first.
    reported: [Option<Instant>; 2],
    /// A runner has sent a report in this turn.
    has_heard: bool,
    watching_owner: bool,
    /// The batch's `owner_pid`. None once its end has been acted on.
    named_owner: Option<ExitWatch>,
    /// Runners in a row that died before they had begun anything.
    false_starts: u32,
    /// Present while the client of a warm batch waits for the first imports.
    awaited: Option<AwaitedAnswer>,
    /// Some runner has done the imports of `preload`.
    has_imported: bool,
}

pub fn keep(
    runners: Runners,
    client: Channel,
    opening: &Opening,
    environment: Vec<u8>,
) -> Result<()> {
    let opened = opening::open(&runners.home, opening, &environment, &|row| {
        runners.roster.write(KEEPER_SEAT, row)?;
        Ok((runners.seat.keeper.clone(), row.pid))
    });
    let round = match opened {
        Ok(Opened::Round(round)) => *round,
        Ok(Opened::Already(batch_id)) => {
            return client.send(&Report::Accepted(batch_id)).doing("reply");
        }
        Err(error) => return client.send(&Report::Refused(error)).doing("reply"),
    };
    let header = &round.plan.header;
    let awaited = Some(AwaitedAnswer::new(client, &opening.batch_id));
    let awaited = awaited.filter(|_| header.options.is_warm());

    let mut options = round.summary.controls.options(header);
    options.defaults = round.defaults_to_run_with();
    options.defaults.lifetime = opening.lifetime.or(options.defaults.lifetime);
    let ends_with_owner = options.defaults.ends_with_owner();
    let named_owner = options.defaults.owner_pid.and_then(|pid| ExitWatch::open(pid).ok()?);
    if named_owner.is_none() && opening.draft.is_none() {
        // A batch that its owner's end has stopped could otherwise never be retried.
        options.defaults.owner_pid = None;
    }
    let mut keeper = Keeper {
        named_owner,
        counts_failures: options.max_failures.is_some(),
        last_hold: None,
        ends_with_owner,
        watching_owner: ends_with_owner,
        join: ToRunner::Join(Box::new(BatchContext {
            batch_id: opening.batch_id.clone(),
            workspace: header.place.workspace.clone(),
            options,
            spool: opening.spool,
        })),
        batch_id: opening.batch_id.clone(),
        runners,
        round,
        change_parts: HashMap::new(),
        slots: BTreeMap::new(),
        kept: BTreeMap::new(),
        reserve: JournalReserve::default(),
        offers: Offers::new(),
        limit_bell: None,
        limit_check: None,
        memory_check: None,
        timers: Timers::default(),
        reported: [None; 2],
        has_heard: false,
        false_starts: 0,
        awaited,
        has_imported: false,
    };

    keeper.obey_effects(Vec::new());
    keeper.dispatch();
    keeper.runners.prune_if_due();
    while !keeper.round.state.is_over() {
        // A summary that is torn or stale sends readers to the journal.
        let _ = keeper.round.publish();
        keeper.runners.bells.progressed();
        keeper.answer_unless_importing();
        keeper.turn();
        keeper.dispatch();
        keeper.offer();
    }

    let output = keeper.runners.home.batch(&opening.batch_id).output();
    let spools = opening.spool.then(|| UnreadSpools::list(&output, !ends_with_owner));
    keeper.close(spools.unwrap_or_default());
    Ok(())
}

impl Keeper {
    fn step(&mut self, event: Event) -> Option<(Attempt, u32)> {
        if !matches!(event, Event::Claimed { .. } | Event::Started(_) | Event::Stored { .. }) {
            self.withdraw_offers();
        }
        let effects = self.round.step(event);
        self.obey_effects(effects)
    }

    /// Carries out all the effects but a start, which it returns with its slot.
    fn obey_effects(&mut self, effects: Vec<Effect>) -> Option<(Attempt, u32)> {
        if !self.round.unwritten.is_empty() {
            self.reserve.forget();
            // A task whose line cannot be written reads as lost once the batch is over.
            if let Err(cause) = self.round.flush() {
                troubles::note(format!("cannot write the journal of {}: {cause}", self.batch_id));
            }
            self.round.unwritten.clear();
            self.round.sync_soon();
        }

        let mut start = None;
        for effect in effects {
            match effect {
                Effect::Start { attempt, slot } => start = Some((attempt, slot)),
                Effect::Tell { holder, task, action } => self.tell(holder, task, action),
                Effect::SetTimer(timer, delay) => self.timers.set(timer, delay),
                Effect::Record(_) => unreachable!("the round keeps its records"),
            }
        }
        start
    }

    fn tell(&self, seat: u32, task: u32, action: Action) {
        // Any task before a runner's last is over.
        if let Some(RunnerSlot { link: Some(link), tasks, .. }) = self.slots.get(&seat)
            && tasks.back().is_some_and(|&(last, _)| last == task)
        {
            // A runner that cannot be told is dead, and its tree is about to be killed.
            let _ = link.send(&ToRunner::Control { task, action });
        }
    }

    fn turn(&mut self) {
        let now = Instant::now();
        let nap_until = (self.offers.len() > 0).then_some(now + NAP);
        let is_alert = self.last_hold.is_some_and(|at| at.elapsed() < ALERT_FOR);
        let has_heard = std::mem::take(&mut self.has_heard);
        if has_heard && !is_alert && self.offers.are_plenty(self.round.state.concurrency()) {
            // Reports gather meanwhile, and one wake-up serves them all.
            self.listen(false, Some(now + DEAF_NAP));
        }
        // Nothing else would wake us for a success that a withdrawal of offers has brought to light.
        let has_uncounted = self.slots.values().any(RunnerSlot::has_first_succeeded);
        self.listen(true, if has_uncounted { Some(now) } else { nap_until });

        self.note_claims();
        let uncounted = self.slots.iter().filter(|(_, slot)| slot.has_first_succeeded());
        for seat in uncounted.map(|(&seat, _)| seat).collect::<Vec<_>>() {
            self.count_successes(seat);
        }
    }

    fn listen(&mut self, to_runners: bool, until: Option<Instant>) {
        let mut poll = Poll::new();
        if self.watching_owner {
            poll.readable(Wake::Owner, &self.runners.owner);
        }
        self.named_owner.iter().for_each(|owner| poll.readable(Wake::NamedOwner, owner));
        poll.readable(Wake::Control, &self.runners.control);
        self.limit_bell.iter().for_each(|bell| poll.readable(Wake::Limit, bell));
        for (&seat, slot) in self.slots.iter().filter(|_| to_runners) {
            slot.link.iter().for_each(|link| poll.readable(Wake::Runner(seat), link));
        }
        poll.readable(Wake::Signals, &self.runners.inbox);

        let sweep = self.runners.next_sweep();
        let next_check = self.limit_check.take().into_iter().chain(self.memory_check.take()).min();
        let mut must_reap = sweep.is_some();
        let answer_at = self.awaited.as_ref().map(|awaited| awaited.due);
        let deadlines =
            [sweep, until, self.timers.next(), next_check, self.round.syncer.due(), answer_at];
        let mut wakes = poll.wait(deadlines.into_iter().flatten().min()).peekable();
        self.round.syncer.start_if_due();
        if wakes.peek().is_some() {
            self.round.sync_soon();
        }

        for wake in wakes {
            match wake {
                Wake::Owner => {
                    self.watching_owner = false;
                    self.step(Event::Stop(Termination::default()));
                }
                Wake::NamedOwner => {
                    if self.named_owner.take_if(|owner| owner.has_ended()).is_some() {
                        self.step(Event::Stop(Termination::default()));
                    }
                }
                Wake::Control => {
                    for message in self.runners.control.collect() {
                        self.obey(message);
                    }
                }
                Wake::Runner(seat) => {
                    self.hear(seat);
                    while self.offers.len() > 0
                        && self.slots[&seat].link.as_ref().is_some_and(poll::is_readable)
                    {
                        self.hear(seat);
                    }
                }
                Wake::Limit => self.limit_bell = None,
                Wake::Signals => must_reap = true,
            }
        }

        if must_reap {
            for departure in self.runners.departures() {
                self.account_for(&departure);
            }
        }
        while let Some(timer) = self.timers.take_due() {
            self.step(Event::Timer(timer));
        }
        if self.runners.inbox.told_to_quit() && !self.round.state.is_stopped() {
            self.step(Event::Stop(Termination::default()));
        }
    }

    fn obey(&mut self, Message { to, action, .. }: Message) {
        let is_this_round = to.attempt == self.round.summary.round;
        let event = match (to.task, action) {
            _ if to.id != self.batch_id => return,
            (None, Action::Change { id, part: Some(part) }) => {
                return self.change_parts.entry(id).or_default().extend(part.0);
            }
            (None, Action::Change { id, part: None }) => return self.answer(id),
            (None, Action::Skip) if is_this_round => Event::SkipTheRest,
            (None, Action::Stop(how)) if is_this_round => Event::Stop(how),
            (Some(task), Action::Stop(how)) => Event::StopTask { task, attempt: to.attempt, how },
            _ => return,
        };
        if let Event::Stop(how) | Event::StopTask { how, .. } = &event {
            self.stop_kept(to.task, how);
        }
        self.step(event);
    }

    fn answer(&mut self, change_id: String) {
        let env_files = self.change_parts.remove(&change_id);
        let Ok(mut file) = ChangeFile::open(&self.runners.home, &self.batch_id, change_id) else {
            return;
        };
        let answer = self.amend(&mut file, env_files);
        // First, so that the caller's next look shows the change.
        let _ = self.round.publish();
        file.reply(&answer);
        self.runners.bells.state_changed();
    }

    fn amend(&mut self, file: &mut ChangeFile, env_files: Option<Vec<u8>>) -> Answer {
        let (mut change, lines) = file.read()?;
        if let (Some(addition), Some(json)) = (&mut change.addition, env_files) {
            // The round refuses tasks whose variables have not come whole.
            addition.env_files = serde_json::from_slice(&json).unwrap_or_default();
        }
        if self.ends_with_owner && change.addition.as_ref().is_some_and(|it| it.has_detached) {
            let message = "a task cannot be detached in a batch that ends with its owner";
            return Err(Error::invalid(message, "Leave out its lifetime."));
        }

        self.withdraw_offers();
        self.reserve.forget();
        let (first, effects) = self.round.amend(&change, &lines)?;
        self.obey_effects(effects);
        self.round.sync_change(&change)?;
        Ok(first)
    }

    fn busy(&self) -> usize {
        self.slots.values().filter(|slot| !slot.tasks.is_empty()).count()
    }

    fn running_limit(&self) -> Result<Option<u32>> {
        running_limit::read(&self.runners.home, &self.round.plan.header.place.workspace)
    }

    fn dispatch(&mut self) {
        while self.round.state.has_ready() {
            let busy = self.busy();
            if busy >= self.round.state.concurrency()
                || self.waits_for_limit(busy)
                || self.waits_for_memory()
            {
                return;
            }
            if let Err(error) = self.hand_out() {
                self.step(Event::Shortage { busy, cause: error.message });
            }
        }
    }

    /// Only one task at a time queues for the workspace's limit, which keeps them in order.
    fn waits_for_limit(&mut self, busy: usize) -> bool {
        // Each busy runner's first task counts as running, unless it waits for that limit.
        if busy > self.round.state.counts().running as usize {
            return true;
        }

        // Nor may it take the slot of a task whose end may halt the batch, before we have counted it.
        let is_full = |keeper: &Self| {
            (keeper.counts_failures || keeper.round.plan.header.options.max_successes.is_some())
                && matches!(keeper.running_limit(), Ok(Some(limit)) if busy >= limit as usize)
        };
        if !is_full(self) {
            self.limit_bell = None;
            return false;
        }

        let workspace = &self.round.plan.header.place.workspace;
        self.limit_bell = running_limit::listen_for_change(&self.runners.home, workspace);
        self.limit_check = self.limit_bell.is_none().then(|| Instant::now() + LIMIT_INTERVAL);
        // The limit may have changed before we listened.
        is_full(self)
    }

    fn hand_out(&mut self) -> Result<()> {
        self.withdraw_offers();
        let journal_from = self.reserve.take(&self.round, 0)?;
        let limited = self.running_limit()?.is_some();
        let idle = self.slots.iter().find(|(_, slot)| slot.tasks.is_empty() && slot.link.is_some());
        let seat = match idle {
            Some((&seat, _)) => seat,
            None => self.start_runner()?,
        };

        let Some((attempt, slot)) = self.step(Event::Room { holder: seat, tasks: 1 }) else {
            return Ok(());
        };
        let order = ToRunner::Task(Assignment { limited, slot, ..self.assignment(attempt) });
        let env_file = self
            .round
            .env_files
            .of_task(attempt.task)
            .map(|it| serde_json::to_vec(it).expect("variables serialize"));
        let env_file = env_file.as_deref().unwrap_or_default();
        let slot = self.slots.get_mut(&seat).expect("the seat was just found");
        if slot.link.as_ref().is_none_or(|link| link.send_with(&order, env_file, &[]).is_err()) {
            // The runner died while idle, so the task has certainly not begun.
            slot.link = None;
            self.false_starts += 1;
            self.step(Event::Returned(attempt.task));
            return Ok(());
        }

        slot.tasks.push_back((attempt.task, journal_from));
        if !limited {
            self.step(Event::Started(attempt.task));
        }
        Ok(())
    }

    fn assignment(&self, Attempt { task, number, may_retry }: Attempt) -> Assignment {
        let line = self.round.plan.line(task);
        Assignment { task, attempt: number, line, may_retry, limited: false, slot: 0 }
    }

    fn start_runner(&mut self) -> Result<u32> {
        if self.false_starts > 20 + self.round.state.concurrency() as u32 {
            let cause = std::io::Error::other("each dies at once");
            return Err(Error::system("start a runner", &cause));
        }

        let (link, far_end) = Channel::pair().doing("start a runner")?;
        let seat = self.runners.start_runner(&far_end, true)?;
        drop(far_end);

        // If it is dead already, handing it a task will show that.
        let _ =
            link.send_with(&self.join, &self.round.environment, self.offers.memory().as_slice());
        self.slots.insert(seat, RunnerSlot { link: Some(link), ..RunnerSlot::default() });
        Ok(seat)
    }

    /// Puts tasks on the ring, for as long as they finish in quick succession.
    fn offer(&mut self) {
        let is_quick = self.reported[1].is_some_and(|at| at.elapsed() < NAP);
        let can_all_hold =
            self.slots.last_key_value().is_none_or(|(&seat, _)| seat < HOLDING_SEATS);
        // The ring has no room for the variables of a task's own file.
        let may_offer = (can_all_hold || !self.counts_failures)
            && !self.round.env_files.has_tasks()
            && self.round.state.may_offer();
        if !(is_quick && may_offer && matches!(self.running_limit(), Ok(None))) {
            return self.withdraw_offers();
        }

        while self.offers.has_room(self.round.state.concurrency()) {
            let Some(attempt) = self.round.state.offer_after(self.offers.newest()) else { return };
            let Ok(journal_from) = self.reserve.take(&self.round, self.offers.len()) else {
                return;
            };
            self.offers.add(&self.assignment(attempt), journal_from);
        }
    }

    fn withdraw_offers(&mut self) {
        self.offers.withdraw();
        self.note_claims();
    }

    fn note_claims(&mut self) {
        while let Some((claimant, task, journal_from)) = self.offers.next_claim() {
            let Claimant { seat, has_succeeded } = claimant;
            if let Some(slot) = self.slots.get_mut(&seat) {
                let last = slot.tasks.back().filter(|_| has_succeeded);
                slot.succeeded.extend(last.map(|&(last, _)| last));
                slot.tasks.push_back((task, journal_from));
                self.step(Event::Claimed { holder: seat, task });
            }
        }
    }
}
