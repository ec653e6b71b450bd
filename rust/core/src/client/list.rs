//! Pages of runs, of batches, and of a batch's tasks. Also forgetting the tasks of a page.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::Client;
use super::observe::Observed;
use crate::error::Context;
use crate::ids::Scope;
use crate::os_text::OsText;
use crate::status::{BatchStatus, RunStatus, State, Status, Tally};
use crate::store::forgetting::Forgetting;
use crate::store::forgotten::Marks;
use crate::store::ledger::Ledger;
use crate::store::run::Attempt;
use crate::store::{damage, index, roster};
use crate::sys::file::{self, Exclusive};
use crate::{Error, Result};

/// How many commands of `runward-shell` a list passes over in its search for older work.
const MAX_COMMANDS_PASSED: usize = 2000;
/// The most output that comes with a page of tasks: for one task, and for all of them.
const MAX_SHORT_OUTPUT_BYTES: u64 = 32 << 10;
const MAX_PAGE_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, Deserialize)]
pub struct ListQuery {
    pub batches: bool,
    /// Empty for all.
    pub states: Vec<State>,
    pub limit: usize,
    pub cursor: Option<String>,
    pub name: Option<String>,
    #[serde(default)]
    pub count_elsewhere: bool,
    /// How many finished commands of `runward-shell` a page has, apart from its `limit`. The rest
    /// are left out. With None, they count like any other run.
    pub finished_commands: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct Listing {
    pub items: Vec<Status>,
    pub cursor: Option<String>,
    /// The unfinished runs and batches of each other workspace, if they were asked for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub elsewhere: BTreeMap<String, u64>,
}

#[derive(Debug, Deserialize)]
pub struct TaskQuery {
    /// Empty for all.
    pub tallies: Vec<Tally>,
    /// Finished tasks in the order that they finished, and not all tasks in input order.
    pub as_finished: bool,
    /// Leave out tasks that a stop or the failure limit ended before a runner had them.
    #[serde(default)]
    pub attempted: bool,
    /// Leave out tasks that are known to have ended with no output.
    #[serde(default)]
    pub printed: bool,
    /// Leave out tasks that have been forgotten.
    #[serde(default)]
    pub remembered: bool,
    /// Include the tasks' short outputs, which spares the caller a read for each.
    #[serde(default)]
    pub with_output: bool,
    /// None begins with the first task, or for `as_finished` with the first of this round.
    pub start: Option<usize>,
    pub limit: usize,
}

#[derive(Debug, Serialize)]
pub struct TaskPage {
    /// As of the same moment as the tasks.
    pub status: BatchStatus,
    pub tasks: Vec<RunStatus>,
    /// By a task's id: all of its stdout and stderr, if it has finished and they are short.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<String, [OsText; 2]>,
    /// The `start` of the next page.
    pub next: usize,
    pub more: bool,
}

fn state_and_birth(status: &Status) -> (State, u64) {
    match status {
        Status::Run(run) => (run.state, run.created_us),
        Status::Batch(batch) => (batch.state, batch.created_us),
    }
}

fn name_of(status: &Status) -> Option<&String> {
    match status {
        Status::Run(run) => run.name.as_ref(),
        Status::Batch(batch) => batch.name.as_ref(),
    }
}

impl Client {
    /// Newest first.
    pub fn list(&self, scope: &Scope, query: &ListQuery) -> Result<Listing> {
        let elsewhere =
            if query.count_elsewhere { self.unfinished_elsewhere(scope)? } else { BTreeMap::new() };
        let (workspace, kind) = (&scope.place.workspace, if query.batches { 'b' } else { 'r' });
        // A request that was sent twice can be in the index twice.
        let mut seen = HashSet::new();
        let mut select = |id: &str| -> Result<Option<Status>> {
            if !seen.insert(id.to_owned()) {
                return Ok(None);
            }
            let is_named =
                |status: &Status| query.name.is_none() || name_of(status) == query.name.as_ref();
            let status = self.listed_status(scope, id)?.filter(is_named);
            Ok(status.filter(|status| {
                query.states.is_empty() || query.states.contains(&state_and_birth(status).0)
            }))
        };
        let mut items = Vec::new();
        if query.states.is_empty() || query.states.contains(&State::Finished) {
            let (mut commands, mut others) = (0, 0);
            let cursor =
                index::walk_back(&self.home, workspace, kind, query.cursor.as_deref(), |id| {
                    let Some(status) = select(id)? else { return Ok(true) };
                    let is_command = matches!(&status, Status::Run(run) if run.shell_host.is_some())
                        && status.state() == State::Finished;
                    if let Some(most) = query.finished_commands.filter(|_| is_command) {
                        commands += 1;
                        items.extend((commands <= most).then_some(status));
                        return Ok(commands < most + MAX_COMMANDS_PASSED);
                    }

                    let has_room = others < query.limit;
                    others += 1;
                    items.extend(has_room.then_some(status));
                    Ok(has_room)
                })?;
            return Ok(Listing { items, cursor, elsewhere });
        }
        // Unfinished work is found through the rosters, however much has finished since it began.
        let newest = query.cursor.as_deref().map_or(Ok((u64::MAX, 0)), index::parse_cursor)?.0;
        for (_, row) in roster::unfinished(&self.home, workspace)? {
            let ids = [row.address.id].into_iter().chain(row.leftovers_id);
            for id in ids.filter(|id| id.starts_with(kind)) {
                items.extend(select(&id)?.filter(|status| state_and_birth(status).1 <= newest));
            }
        }
        items.sort_by_key(|status| std::cmp::Reverse(state_and_birth(status).1));
        let cursor = items.get(query.limit).map(|next| format!("{}.0", state_and_birth(next).1));
        items.truncate(query.limit);
        Ok(Listing { items, cursor, elsewhere })
    }

    fn unfinished_elsewhere(&self, scope: &Scope) -> Result<BTreeMap<String, u64>> {
        let here = roster::workspace_tag(&scope.place.workspace);
        let rows = roster::all_unfinished(&self.home)?.into_iter().map(|(_, row)| row);
        let ids: HashSet<_> = rows
            .filter(|row| row.workspace_tag != here)
            .flat_map(|row| [row.address.id].into_iter().chain(row.leftovers_id))
            .collect();

        let anywhere = Scope { strict: false, ..scope.clone() };
        let mut counts = BTreeMap::new();
        for id in ids {
            // Damage in another workspace is for that one's own listing to show.
            let Ok(Some(observed)) = self.find(&anywhere, &id) else { continue };
            let (workspace, state) = match self.describe(&observed) {
                Ok(Status::Run(run)) => (run.workspace, run.state),
                Ok(Status::Batch(batch)) => (batch.workspace, batch.state),
                Err(_) => continue,
            };
            if state != State::Finished {
                *counts.entry(workspace).or_default() += 1;
            }
        }
        Ok(counts)
    }

    /// Work that cannot be read is listed with the reason as its error, and spoils nothing else.
    fn listed_status(&self, scope: &Scope, id: &str) -> Result<Option<Status>> {
        let read = || self.find(scope, id)?.map(|observed| self.describe(&observed)).transpose();
        let error = match read() {
            Err(error) if error.is_damage() => error,
            status => return status,
        };
        // Whose it is cannot be read either, so only the owner of the state directory is told.
        if scope.place.account.is_some() {
            return Ok(None);
        }
        damage::status(&self.home, &scope.place.workspace, id, error)
    }

    fn batch_id(&self, scope: &Scope, reference: &str) -> Result<String> {
        match self.observe(scope, reference)? {
            Observed::Batch(batch) => Ok(batch.id),
            Observed::Run(_) => Err(Error::invalid(
                format!("{reference} is not a batch"),
                "A batch's id begins with b-.",
            )),
        }
    }

    /// Frees what these attempts have stored, each given as its task's index and its number.
    pub fn forget_tasks(
        &self,
        scope: &Scope,
        reference: &str,
        attempts: &[(u32, u32)],
    ) -> Result<()> {
        let batch_id = self.batch_id(scope, reference)?;
        let plan = self.home.batch(&batch_id).plan();
        let _lock = file::private().open(&plan).and_then(Exclusive::wait_for).at("lock", &plan)?;
        let prepare = |ledger: &Ledger| Forgetting::prepare(&self.home, ledger, attempts);
        self.with_ledger(&batch_id, prepare)?.carry_out()
    }

    pub fn tasks(&self, scope: &Scope, reference: &str, query: &TaskQuery) -> Result<TaskPage> {
        let batch_id = &self.batch_id(scope, reference)?;
        let directory = self.home.batch(batch_id);
        let mut marks = query.remembered.then(|| Marks::open(&directory)).transpose()?;
        self.with_ledger(batch_id, |ledger| {
            let (first, end) = match query.as_finished {
                true => (ledger.carried_over, ledger.finish_order.len()),
                false => (0, ledger.entries.len()),
            };
            let task_at =
                |at: usize| if query.as_finished { ledger.finish_order[at] } else { at as u32 };
            let is_wanted = |at: &usize| {
                let (task, entry) = (task_at(*at), &ledger.entries[task_at(*at) as usize]);
                // A mark that cannot be read is reported when the task's output is asked for.
                let mark = marks.as_mut().and_then(|marks| marks.of(task).ok());
                (query.tallies.is_empty() || query.tallies.contains(&entry.tally))
                    && (!query.attempted || entry.has_own_line())
                    && !(query.printed && entry.is_silent)
                    && mark.is_none_or(|mark| mark < entry.attempt)
            };
            let mut wanted = (query.start.unwrap_or(first)..end).filter(is_wanted);
            let attempts =
                ledger.attempts(&self.home, wanted.by_ref().take(query.limit).map(task_at))?;
            let next = wanted.next();
            Ok(TaskPage {
                status: ledger.summary.status(batch_id, &ledger.plan.header),
                tasks: attempts
                    .iter()
                    .map(|attempt| attempt.status(&self.home))
                    .collect::<Result<_>>()?,
                outputs: self.short_outputs(if query.with_output { &attempts } else { &[] }),
                next: next.unwrap_or(end),
                more: next.is_some(),
            })
        })
    }

    /// Leaves out any output that is not whole. The caller's own read of it then says why.
    fn short_outputs(&self, attempts: &[Attempt]) -> BTreeMap<String, [OsText; 2]> {
        let mut room = MAX_PAGE_OUTPUT_BYTES;
        let output_of = |attempt: &Attempt| {
            let produced = attempt.ended.as_ref()?.usage.as_ref()?.produced;
            let size = produced[0].saturating_add(produced[1]);
            (1..=MAX_SHORT_OUTPUT_BYTES).contains(&size).then_some(())?;
            room = room.checked_sub(size)?;

            let whole = |stream: usize| {
                let (mut bytes, len) = (Vec::new(), produced[stream] as usize);
                let start = attempt.stream(&self.home, stream).ok()?.read(0, len, &mut bytes);
                (start.ok()? == 0 && bytes.len() == len).then_some(OsText(bytes))
            };
            Some((attempt.public_id(), [whole(0)?, whole(1)?]))
        };
        attempts.iter().filter_map(output_of).collect()
    }
}
