//! A runner in a batch: one task after another, from its keeper or from the ring.

use std::fs::File;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;

use super::context::RunnerContext;
use super::ending::conclusion::Conclusion;
use super::ending::kept;
use super::start::attachments::Attachments;
use super::start::earlier;
use super::start::launch::carry_out;
use super::start::program;
use super::warm::templates::Templates;
use super::work::{Milestone, Work};
use crate::error::{Code, Context};
use crate::os_text::OsText;
use crate::protocol::{Assignment, BatchContext, Remains, Report};
use crate::spec::RunSpec;
use crate::status::Tally;
use crate::store::address::{Address, Seat};
use crate::store::control::Bells;
use crate::store::durable;
use crate::store::home::BatchDirectory;
use crate::store::output::{self, OutputFile};
use crate::store::plan;
use crate::store::plan::secrets;
use crate::store::record::Event;
use crate::store::roster::Activity;
use crate::sys::file;
use crate::task_ring::{Claimant, TaskRing};
use crate::{Error, Result};

/// What a runner keeps open between the tasks of one batch.
pub struct Batch {
    context: BatchContext,
    /// The attachments of the batch's defaults.
    attachments: Attachments,
    environment: Vec<u8>,
    directory: BatchDirectory,
    plan: File,
    journal: File,
    outputs: [OutputFile; 2],
    keeper_bells: Bells,
    ring: Option<TaskRing>,
}

impl Batch {
    #[inline(never)]
    pub fn join(
        runner: &mut RunnerContext,
        mut context: BatchContext,
        environment: Vec<u8>,
        ring: Option<&OwnedFd>,
    ) -> Result<Self> {
        let directory = runner.home.batch(&context.batch_id);
        let any_task = Address { id: context.batch_id.clone(), task: Some(0), attempt: 1 };
        let outputs = [0, 1].map(|stream| {
            let path = output::stream_path(&runner.home, &any_task, &runner.seat, stream);
            // An earlier runner may have had this seat.
            let end = path.metadata().map_or(0, |metadata| metadata.len());
            OutputFile::new(path, end)
        });
        runner.templates = Templates::for_batch(&context.options);
        let journal = directory.journal();
        Ok(Self {
            plan: File::open(directory.plan()).at("open", &directory.plan())?,
            journal: file::private().append(true).open(&journal).at("open", &journal)?,
            keeper_bells: Bells::of(&runner.home, &Seat::of_keeper(&runner.seat.keeper))?,
            ring: ring.and_then(|memory| TaskRing::open(memory).ok()),
            attachments: Attachments::out_of(&mut context.options.defaults),
            context,
            directory,
            environment,
            outputs,
        })
    }

    /// Runs this task and any that it can claim next. Returns whether it can take another.
    /// `env_file` is empty, or the JSON of the variables in this task's own file.
    #[inline(never)]
    pub fn run_tasks(
        &mut self,
        runner: &mut RunnerContext,
        mut assignment: Assignment,
        mut env_file: &[u8],
    ) -> bool {
        loop {
            match self.run_task(runner, assignment, std::mem::take(&mut env_file)) {
                Continue(next) => assignment = Assignment { slot: assignment.slot, ..next },
                Break(reusable) => return reusable,
            }
        }
    }

    fn own_fields(&self, task: u32, line: (u64, u64), env_file: &[u8]) -> Result<RunSpec> {
        let mut spec = plan::read_task(&self.plan, task, line)?;
        secrets::reveal(&self.directory, task, &mut spec)?;
        if !env_file.is_empty() {
            let entries = serde_json::from_slice(env_file).map_err(std::io::Error::from);
            spec.env_from_file = Some(entries.doing("take the variables of an env_file")?);
        }
        Ok(spec)
    }

    /// In place of a keeper that has died.
    pub fn sync_results(&self, runner: &RunnerContext) -> Result<()> {
        let any_task = Address { id: self.context.batch_id.clone(), task: Some(0), attempt: 1 };
        let [stdout, stderr] =
            [0, 1].map(|stream| output::stream_path(&runner.home, &any_task, &runner.seat, stream));
        durable::sync_with_names(&[self.directory.journal(), stdout, stderr])
    }

    /// A task's own fields, with the batch's defaults, its slot and its values from the pool.
    fn complete(&self, own: RunSpec, slot: u32) -> RunSpec {
        let options = &self.context.options;
        let mut spec = own.over(&options.defaults);
        spec.timeout_s = options.overriding_timeout_s.or(spec.timeout_s);
        if !options.hides_slot {
            spec.env.push(OsText(format!("{}={slot}", plan::SLOT_VARIABLE).into_bytes()));
        }
        for (name, values) in &options.pool {
            let value = &values[slot as usize - 1].0;
            spec.env.push(OsText([name.as_bytes(), b"=", value].concat()));
        }
        spec
    }

    fn run_task(
        &mut self,
        runner: &mut RunnerContext,
        assignment: Assignment,
        env_file: &[u8],
    ) -> ControlFlow<bool, Assignment> {
        let Assignment { task, attempt, line, may_retry, limited, slot } = assignment;
        let address = Address { id: self.context.batch_id.clone(), task: Some(task), attempt };
        let activity = if limited { Activity::Queued } else { Activity::Running };
        let mut task_spec = self.own_fields(task, line, env_file);
        let with_input = task_spec.as_mut().ok().filter(|spec| spec.input.is_some());
        let own_attachments = with_input.map(Attachments::out_of);
        let prepared = task_spec.and_then(|spec| {
            Ok((
                self.complete(spec, slot),
                runner.occupy(address, &self.context.workspace, activity)?,
            ))
        });
        let (spec, row) = match prepared {
            // If the keeper died before our row was written, readers have called this task lost.
            Ok(_) if !runner.keeper_is_alive() => return Break(false),
            Ok(prepared) => prepared,
            Err(error) => {
                runner.vacate();
                runner.report(&Report::Refused(error));
                return Break(false);
            }
        };
        let mut work = Work {
            row,
            workspace: &self.context.workspace,
            spec: &spec,
            environment: &self.environment,
            log: &mut self.journal,
            stored: Vec::new(),
            attempt,
            deadline_us: None,
            outputs: &mut self.outputs,
            foreground: None,
            attachments: own_attachments.as_ref().unwrap_or(&self.attachments),
            spool: self.context.spool,
        };

        // Only a caller who names both `leftovers` and `retries` wants attempts side by side.
        let ends_earlier_leftovers = spec.leftovers.is_none() || self.context.options.retries == 0;
        let mut warnings = Vec::new();
        let unstarted = ends_earlier_leftovers
            .then(|| earlier::end_leftovers(runner, &work, &mut warnings))
            .flatten();

        let conclusion = match unstarted {
            Some(ended) => ended.into(),
            None => carry_out(runner, &mut work, &mut |runner, milestone| {
                if limited && milestone == Milestone::Started {
                    runner.report(&Report::Admitted);
                    runner.bells.state_changed();
                }
                self.keeper_bells.progressed();
            }),
        };
        let Conclusion { mut ended, stop_seen, has_unkillable, handover, .. } = conclusion;
        ended.warnings.append(&mut warnings);
        if ended.errno.is_some_and(|errno| program::SHORTAGES.contains(&errno)) {
            // The task goes back into the queue, and our exit frees a process for it.
            runner.vacate();
            let cause = ended.error.unwrap_or_default();
            runner.report(&Report::Refused(Error::new(Code::LimitExceeded, cause, "")));
            return Break(false);
        }

        if let Some(error) = runner.templates.as_mut().and_then(|it| it.failure.take()) {
            // The keeper decides whether that ends the task or the whole batch.
            let is_vacated = runner.vacate();
            runner.report(&Report::ImportFailed(error));
            return Break(is_vacated);
        }

        // The ring is held before a failure is stored, so that no task starts after max_failures.
        let hold_ring = |tally: Tally| {
            if tally != Tally::Succeeded && self.context.options.max_failures.is_some() {
                self.ring.iter().for_each(|ring| ring.hold(runner.seat.number));
            }
        };
        hold_ring(ended.tally());

        let failed = ended.tally() == Tally::Failed;
        ended.again = may_retry && failed && !stop_seen && runner.keeper_is_alive();
        let cold = ended.cold.clone();
        let result = (ended.tally(), ended.again, ended.warnings.first().cloned());
        let (tally, again, warning) =
            work.record(Event::Ended(ended)).map_or((Tally::Lost, false, None), |()| result);
        hold_ring(tally);
        if let Some(handover) = handover {
            // They are stopped at once, since they may hold a pool's value that the retry needs.
            let is_ending = again
                && ends_earlier_leftovers
                && earlier::ask_to_stop(runner, &runner.seat, &handover.successor.run_id);
            let remains =
                Some(if is_ending { Remains::EndingLeftovers } else { Remains::Leftovers });
            runner.report(&Report::Done { tally, again, retiring: true, warning, remains, cold });
            kept::see_through(runner, *handover, work);
            return Break(false);
        }

        // Deleted files are no reason to retire: unlike a client, a keeper has no better runner.
        let is_spent = has_unkillable || runner.inbox.told_to_quit();
        let has_succeeded = tally == Tally::Succeeded && warning.is_none() && cold.is_none();
        // The claim comes before the report, so that the keeper never takes a busy runner for idle.
        let claimant = Claimant { seat: runner.seat.number, has_succeeded };
        let next = self.ring.filter(|_| !is_spent && !again).and_then(|ring| ring.claim(claimant));

        // The next task's row takes the place of this one's.
        let is_seat_usable = next.is_some() || runner.vacate();
        let retiring = is_spent || !is_seat_usable;
        runner.bells.state_changed();
        if next.is_none() || !has_succeeded {
            let remains = has_unkillable.then_some(Remains::Unkillable);
            runner.report(&Report::Done { tally, again, retiring, warning, remains, cold });
        }
        next.map_or(Break(!retiring), Continue)
    }
}
