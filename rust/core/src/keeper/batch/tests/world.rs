//! A round with pretend holders, which is checked against its own journal after each move.

use super::*;

pub(super) struct World {
    home: Home,
    pub round: Round,
    edges: Vec<(u32, u32)>,
    /// What holders have, and whether it has started.
    pub held: BTreeMap<u32, (Attempt, bool)>,
    told_to_stop: BTreeSet<u32>,
    begun: BTreeSet<(u32, u32)>,
    offers: VecDeque<Attempt>,
    pub timers: BTreeSet<Timer>,
    /// The last holder of each task, and the slot of each holder since the last crash.
    holders: BTreeMap<u32, u32>,
    slots: BTreeMap<u32, u32>,
    holders_made: u32,
    /// Each add that was acknowledged, with its answer.
    adds: Vec<(Change, Vec<u8>, u32)>,
}

impl World {
    pub fn new(home: Home, total: u32, edges: Vec<(u32, u32)>, options: BatchOptions) -> Self {
        let directory = home.batch(BATCH);
        file::make_directory(&directory.0).unwrap();
        let task = to_raw_value(&serde_json::json!({"argv": ["true"]})).unwrap();
        let tasks = vec![&*task; total as usize];
        let tasks = plan::Tasks::Listed(&tasks);
        let header = Header::describe(Default::default(), options, tasks.survey().unwrap());
        plan::write(&directory.plan(), &header, tasks).unwrap();
        std::fs::write(directory.journal(), Self::opened(1, header.options.open, None)).unwrap();

        let round = Self::load(&home, &edges, &BTreeMap::new()).0;
        let (held, told_to_stop, begun, offers, timers, holders, slots, adds) = Default::default();
        Self {
            home,
            round,
            edges,
            held,
            told_to_stop,
            begun,
            offers,
            timers,
            holders,
            slots,
            holders_made: 0,
            adds,
        }
    }

    pub fn opened(round: u32, open: bool, only: Option<BTreeSet<u32>>) -> Vec<u8> {
        let tuning = Tuning { open: Some(open), ..Tuning::default() };
        let opened = Opened { keeper: KEEPER.into(), tuning, only, ..Opened::default() };
        let event = record::Event::Opened(Box::new(opened));
        record::encode(&[Line { task: None, attempt: round, event }])
    }

    fn load(home: &Home, edges: &[(u32, u32)], held: &BTreeMap<u32, u32>) -> (Round, Vec<Effect>) {
        let journal = file::private().append(true).open(home.batch(BATCH).journal()).unwrap();
        let ledger = Ledger::load(home, BATCH).unwrap();
        Round::new(home, ledger, edges, journal, held).unwrap()
    }

    pub fn ledger(&self) -> Ledger {
        Ledger::load(&self.home, BATCH).unwrap()
    }

    fn step(&mut self, event: Event) {
        let leaves_offers = match event {
            Event::Claimed { .. } | Event::Started(_) => true,
            Event::Stored { tally, .. } => {
                tally == Tally::Succeeded || self.round.state.failures_left().is_none()
            }
            _ => false,
        };
        let effects = self.round.step(event);
        if !(leaves_offers && self.round.state.may_offer()) {
            self.offers.clear();
        }
        self.obey(effects);
    }

    fn amend(&mut self, change: &Change, lines: &[u8]) -> crate::Result<u32> {
        self.offers.clear();
        let (first, effects) = self.round.amend(change, lines)?;
        self.obey(effects);
        Ok(first)
    }

    /// Up to three tasks, which may wait for any earlier one. One add in six has an unknown one.
    fn add(&mut self, pick: u32) {
        let (first, count, is_bad) = (self.round.plan.header.total, pick % 4, pick % 6 == 5);
        let needs =
            |task: u32| (!(task + pick).is_multiple_of(3)).then(|| pick.checked_rem(task))?;
        let line = |task: u32| {
            let needed = if is_bad && task + 1 == first + count { Some(999) } else { needs(task) };
            let depends_on = Vec::from_iter(needed.map(|needed| needed.to_string()));
            let priority = (task * pick % 5) as i32 / 2 - 1;
            serde_json::json!({"argv": ["true"], "depends_on": depends_on, "priority": priority})
        };
        let lines: String =
            (first..first + count).map(|task| format!("{}\n", line(task))).collect();
        let key = format!("{first} {pick} {}", self.adds.len());
        let addition = Some(Addition { count, key, ..Addition::default() });
        let change = Change { addition, close: pick == 7, ..Change::default() };

        let was_halted = self.ledger().halted_as.is_some();
        match self.amend(&change, lines.as_bytes()) {
            Ok(answer) => {
                assert!(answer == first && !was_halted && !is_bad);
                let edges = (first..first + count).filter_map(|task| Some((needs(task)?, task)));
                self.edges.extend(edges);
                self.adds.push((change, lines.into_bytes(), first));
            }
            Err(error) => {
                assert!(if was_halted { error.code == Code::Conflict } else { is_bad });
                assert_eq!(self.round.plan.header.total, first);
            }
        }
    }

    fn take_slot(&mut self, task: u32, slot: u32) {
        let holder = self.holders_made;
        let mut others = self.held.keys().map(|task| self.holders[task]).filter(|&it| it != holder);
        assert!(others.all(|other| self.slots.get(&other) != Some(&slot)));
        let pool = self.round.plan.header.options.pool_size();
        assert!((1..=pool.unwrap_or(self.held.len() as u32 + 1)).contains(&slot));
        self.holders.insert(task, holder);
        self.slots.insert(holder, slot);
    }

    fn obey(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Start { attempt, slot } => {
                    self.take_slot(attempt.task, slot);
                    self.hold(attempt);
                }
                Effect::SetTimer(timer, _) => _ = self.timers.insert(timer),
                Effect::Tell { task, action: Action::Stop(_), .. } => {
                    assert!(self.held.contains_key(&task));
                    self.told_to_stop.insert(task);
                }
                _ => {}
            }
        }
    }

    /// What may start is judged by the journal and the timers alone. Of the tasks that are
    /// ready, it has the highest priority, and then is a retry, and then is the earliest.
    fn hold(&mut self, attempt: Attempt) {
        let ledger = self.ledger();
        let entry = |task: u32| ledger.entries[task as usize];
        let is_free =
            |&task: &u32| entry(task).tally == Tally::Queued && !self.held.contains_key(&task);
        let is_retry = |&task: &u32| entry(task).attempt > ledger.first_attempt(task);
        let is_ready = |&task: &u32| {
            let mut needs = self.edges.iter().filter(|edge| edge.1 == task);
            needs.all(|edge| entry(edge.0).tally == Tally::Succeeded)
        };
        let free = || (0..ledger.plan.header.total).filter(is_free);
        let is_due = |&task: &u32| !self.timers.contains(&Timer::Retry(task));
        let priority = |task: &u32| ledger.plan.priorities.get(task).copied().unwrap_or(0);
        let order = |task: &u32| (Reverse(priority(task)), !is_retry(task), *task);
        assert_eq!(free().filter(is_ready).filter(is_due).min_by_key(order), Some(attempt.task));
        assert!(!ledger.summary.controls.paused && !self.timers.contains(&Timer::Gap));
        assert!(is_retry(&attempt.task) || !Self::has_reached_a_maximum(&ledger));
        assert_eq!(entry(attempt.task).attempt, attempt.number);
        assert!(!ledger.summary.stop_requested);
        self.held.insert(attempt.task, (attempt, false));
    }

    fn has_reached_a_maximum(ledger: &Ledger) -> bool {
        let (options, now, before) =
            (&ledger.plan.header.options, ledger.summary.counts, ledger.carried);
        let failures = now.failed + now.lost - before.failed - before.lost;
        let is_enough =
            |most| now.succeeded >= most + before.succeeded * u32::from(before.succeeded >= most);
        options.max_failures.is_some_and(|most| failures >= most)
            || options.max_successes.is_some_and(is_enough)
    }

    pub fn fire(&mut self, timer: Timer) {
        self.timers.remove(&timer);
        self.step(Event::Timer(timer));
    }

    pub fn play(&mut self, action: Move, pick: u32) {
        let chosen = self.held.values().nth(pick as usize % self.held.len().max(1)).copied();
        let how = Termination::default();
        match (action, chosen) {
            (Move::Stop, _) => self.step(Event::Stop(how)),
            (Move::SkipTheRest, _) => self.step(Event::SkipTheRest),
            (Move::StopTask, _) => {
                self.step(Event::StopTask { task: pick % 12, attempt: u32::MAX, how });
            }
            (Move::Shortage, _) => {
                self.step(Event::Shortage { busy: self.held.len(), cause: "no room".into() });
            }
            (Move::Timer, _) => {
                let timer = self.timers.iter().nth(pick as usize % self.timers.len().max(1));
                self.fire(timer.copied().unwrap_or(Timer::Throttle));
            }
            (Move::Add, _) => self.add(pick),
            (Move::RepeatAdd, _) => {
                let earlier = self.adds.get(pick as usize % self.adds.len().max(1)).cloned();
                if let Some((change, lines, first)) = earlier {
                    let total = self.round.plan.header.total;
                    assert_eq!(self.amend(&change, &lines).unwrap(), first);
                    assert_eq!(self.round.plan.header.total, total);
                }
            }
            (Move::Close, _) => {
                _ = self.amend(&Change { close: true, ..Change::default() }, b"").unwrap()
            }
            (Move::SetConcurrency, _) => {
                self.amend(&Change { concurrency: Some(pick % 6), ..Change::default() }, b"")
                    .unwrap();
            }
            (Move::SetPriority, _) => {
                let task = pick % self.round.plan.header.total;
                let priority = Some((task, pick as i32 % 5 - 2));
                let waits = self.ledger().entries[task as usize].tally == Tally::Queued;
                let answer = self.amend(&Change { priority, ..Change::default() }, b"");
                assert_eq!(answer.is_ok(), waits && !self.held.contains_key(&task));
            }
            (Move::Offer, _) => {
                let newest = |offers: &VecDeque<Attempt>| offers.back().map(|offer| offer.task);
                while let Some(offer) = self.round.state.offer_after(newest(&self.offers)) {
                    self.offers.push_back(offer);
                }
            }
            (Move::Claim, Some((previous, _))) => {
                if let Some(attempt) = self.offers.pop_front() {
                    let holder = self.holders[&previous.task];
                    self.hold(attempt);
                    self.holders.insert(attempt.task, holder);
                    self.step(Event::Claimed { holder, task: attempt.task });
                }
            }
            (Move::Room, _) | (_, None) => {
                self.holders_made += 1;
                self.step(Event::Room { holder: self.holders_made, tasks: pick as usize % 3 + 1 });
            }
            (Move::Return, Some((attempt, false))) => {
                self.held.remove(&attempt.task);
                self.step(Event::Returned(attempt.task));
            }
            (_, Some((attempt, false))) => self.start(attempt),
            (Move::Advance(tally), Some((attempt, true))) => self.end(attempt, tally, pick),
            (Move::Return, Some(_)) => {}
        }
    }

    fn start(&mut self, attempt: Attempt) {
        assert!(self.begun.insert((attempt.task, attempt.number)), "{attempt:?} ran twice");
        self.held.insert(attempt.task, (attempt, true));
        let text = r#"{"at_us": 1, "pid": 2, "runner_pid": 3, "whole_tree": true,
            "seat": {"keeper": "0", "number": 1}, "output_at": [0, 0]}"#;
        let started: Started = serde_json::from_str(text).unwrap();
        self.round.note(Some(attempt.task), attempt.number, record::Event::Started(started));
        self.round.flush().unwrap();
        self.step(Event::Started(attempt.task));
    }

    fn end(&mut self, Attempt { task, number, may_retry }: Attempt, tally: Tally, pick: u32) {
        self.held.remove(&task);
        let outcome = if tally == Tally::Lost { Outcome::Lost } else { Outcome::Exited };
        let exit_code = Some(i32::from(tally != Tally::Succeeded));
        let warnings =
            pick.is_multiple_of(3).then(|| format!("about {task}")).into_iter().collect();
        let mut ended = Ended { outcome, exit_code, warnings, ..Ended::default() };
        if tally == Tally::Lost || pick.is_multiple_of(2) {
            return self.step(Event::Ended(task, Box::new(ended)));
        }

        // As a local runner does it, which may not have heard of a stop yet.
        let again = may_retry && tally == Tally::Failed;
        ended.again = again;
        self.round.summary.warnings.note_end(task, &ended);
        self.round.note(Some(task), number, record::Event::Ended(ended));
        self.round.flush().unwrap();
        self.step(Event::Stored { task, tally, again });
    }

    /// Holders keep what they had before the step that was cut short, and will report it again.
    pub fn crash(&mut self, share: f64, before: BTreeMap<u32, (Attempt, bool)>) {
        let written = (self.round.unwritten.len() as f64 * share) as usize;
        self.round.journal.write_all(&self.round.unwritten[..written]).unwrap();

        let ledger = self.ledger();
        self.held = before.into_iter().chain(std::mem::take(&mut self.held)).collect();
        self.held.retain(|&task, (attempt, _)| {
            let entry = ledger.entries[task as usize];
            !entry.tally.is_final() && entry.attempt == attempt.number
        });
        self.told_to_stop.retain(|task| !self.held.contains_key(task));
        let holders = self.held.keys().map(|&task| (task, self.holders[&task])).collect();
        (self.offers, self.timers, self.slots) = Default::default();
        let (round, effects) = Self::load(&self.home, &self.edges, &holders);
        self.round = round;
        self.obey(effects);
    }

    /// The driver dies within the line that would have made a change count, and gave no answer.
    pub fn tear(&mut self, share: f64, length_before: u64) {
        let length = self.round.journal.metadata().unwrap().len();
        let kept = ((length - length_before) as f64 * share) as u64;
        self.round.journal.set_len(length_before + kept).unwrap();
        self.round.unwritten.clear();

        let total = self.ledger().plan.header.total;
        self.edges.retain(|edge| edge.1 < total);
        let additions = self.ledger().additions.len();
        assert!(self.adds.len() - additions <= 1);
        self.adds.truncate(additions);
    }

    pub fn check(&mut self) {
        self.round.flush().unwrap();
        self.round.publish().unwrap();
        let ledger = self.ledger();
        let status = |summary: &crate::store::ledger::Summary| {
            serde_json::to_string(&summary.status(BATCH, &ledger.plan.header)).unwrap()
        };
        assert_eq!(status(&self.round.summary), status(&ledger.summary));

        let options = &ledger.plan.header.options;
        let tally = |task: u32| ledger.entries[task as usize].tally;
        for (task, entry) in (0..).zip(&ledger.entries) {
            let expected = (!entry.tally.is_final()).then_some(entry.attempt);
            assert_eq!(self.round.state.attempt(task), expected);
            let retried = entry.attempt - ledger.first_attempt(task);
            assert!(retried <= options.retries.max(options.retry_lost.into()));
            let is_due_more = entry.tally == Tally::Failed && retried < options.retries;
            let is_carried = ledger.finish_order[..ledger.carried_over].contains(&task);
            assert!(!is_due_more || is_carried || self.told_to_stop.contains(&task));
        }
        for &(dependency, task) in &self.edges {
            let let_down = tally(dependency).is_final() && tally(dependency) != Tally::Succeeded;
            let is_carried = ledger.finish_order[..ledger.carried_over].contains(&task);
            assert!(
                !let_down || is_carried || matches!(tally(task), Tally::Skipped | Tally::Stopped)
            );
        }

        let counts = ledger.summary.counts;
        let ended =
            counts.succeeded + counts.failed + counts.stopped + counts.skipped + counts.lost;
        assert_eq!(ended + counts.unfinished(), ledger.plan.header.total);
        assert_eq!(ledger.additions.len(), self.adds.len());
        for (added, (_, lines, _)) in ledger.additions.iter().zip(&self.adds) {
            let read = |(start, end)| {
                file::read_range(&self.round.plan_file, start, (end - start) as usize)
            };
            let tasks = added.first..added.first + added.count;
            assert_eq!(
                &Vec::from_iter(tasks.flat_map(|task| read(ledger.plan.line(task)).unwrap())),
                lines
            );
        }
        let is_waiting = ledger.summary.controls.open && ledger.halted_as.is_none();
        assert_eq!(self.round.state.is_over(), counts.unfinished() == 0 && !is_waiting);

        let has_reached = Self::has_reached_a_maximum(&ledger);
        assert!(!has_reached || ledger.halted_as.is_some());
        if ledger.summary.stop_requested || (has_reached && options.halt == Some(Halt::Now)) {
            assert!(self.held.keys().all(|task| self.told_to_stop.contains(task)));
        }
    }
}
