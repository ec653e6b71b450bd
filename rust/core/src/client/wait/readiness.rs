//! Whether a run is ready now. Its record says only that it was ready at its last check.

use std::time::{Duration, Instant};

use crate::Result;
use crate::client::Client;
use crate::client::step::has_passed;
use crate::client::watch::LOOK_AGAIN;
use crate::ids::Scope;
use crate::spec::RunSpec;
use crate::status::{RunStatus, State, now_us};
use crate::store::control;
use crate::store::run::Attempt;
use crate::sys::net::Listeners;
use crate::sys::process_details;
use crate::sys::processes::Process;

/// With no check to pass, a program must have run this long, or a mistyped one would be ready.
const SHORTEST_START: Duration = Duration::from_millis(250);
/// It must also have come to rest, as after its imports, unless it has run this long.
const LONGEST_START: Duration = Duration::from_secs(2);
/// Even a caller who does not wait gives the runner this long to repeat the checks.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

enum Question {
    Open,
    Answered,
    /// It has no check that can be repeated, or its runner is of an older version.
    NotTaken,
}

/// One caller's `until_ready`.
pub struct Readiness {
    began_us: u64,
    is_sandboxed: bool,
    /// None while no answer is awaited.
    answer_by: Option<Instant>,
    /// The attempt that was asked to repeat its checks, and how many answers there were before.
    asked: Option<(u32, u64)>,
    /// The CPU time of a tree that was at rest at the last look.
    resting_cpu_s: Option<f64>,
    /// When to look again for a change that no bell announces.
    pub look_at: Option<Instant>,
}

impl Readiness {
    pub fn new(is_sandboxed: bool) -> Self {
        Self {
            began_us: now_us(),
            is_sandboxed,
            answer_by: Some(Instant::now() + TIME_TO_ANSWER),
            asked: None,
            resting_cpu_s: None,
            look_at: None,
        }
    }

    /// A wait's deadline, put off a little while the runner's answer is awaited.
    pub fn extend(&self, deadline: Option<Instant>) -> Option<Instant> {
        deadline.map(|deadline| self.answer_by.map_or(deadline, |by| by.max(deadline)))
    }

    /// Also makes `status` agree with the result. The caller has subscribed to the run's bell.
    pub fn holds(
        &mut self,
        client: &Client,
        scope: &Scope,
        status: &mut RunStatus,
    ) -> Result<bool> {
        self.look_at = None;
        let answer_by = self.answer_by.take();
        if status.state != State::Running {
            return Ok(false);
        }

        let mut run = client.observe_run(scope, &status.run_id)?;
        let mut holds = run.number() == status.attempt && self.has_started_up(client, scope, &run);
        let is_stale = run.history.ready_us.is_some_and(|at_us| at_us < self.began_us);
        match (holds && (is_stale || status.error.is_some())).then(|| self.ask(client, &run)) {
            Some(Question::Answered) => {
                // The runner records a change before it answers.
                run = client.observe_run(scope, &status.run_id)?;
                holds = run.is_ready() && run.number() == status.attempt;
                status.error = run.lapse();
            }
            Some(Question::Open) => {
                holds = false;
                self.answer_by = answer_by.filter(|by| !has_passed(Some(*by)));
            }
            Some(Question::NotTaken) | None => holds &= status.ready != Some(false),
        }
        status.ready = status.ready.map(|_| holds);
        Ok(holds)
    }

    /// Each attempt is asked once. If its checks fail, its runner goes on with them by itself.
    fn ask(&mut self, client: &Client, run: &Attempt) -> Question {
        let answers = control::answers(&client.home, &run.seat);
        match self.asked.filter(|(attempt, _)| *attempt == run.number()) {
            Some((_, before)) if answers > before => Question::Answered,
            Some(_) => Question::Open,
            None if control::ask(&client.home, &run.seat, self.is_sandboxed) => {
                self.asked = Some((run.number(), answers));
                Question::Open
            }
            None => Question::NotTaken,
        }
    }

    fn has_started_up(&mut self, client: &Client, scope: &Scope, run: &Attempt) -> bool {
        let (Some(started), Some(fields)) = (&run.started, &run.request.fields) else {
            return true;
        };
        let age = now_us().checked_sub(started.at_us).map_or(LONGEST_START, Duration::from_micros);
        if has_ready_check(fields) || age >= LONGEST_START {
            return true;
        }

        // The first look comes early, so that the second can fall at the end of the shortest time.
        let to_go = SHORTEST_START.saturating_sub(age);
        if to_go > LOOK_AGAIN {
            self.resting_cpu_s = None;
            self.look_at = Some(Instant::now() + (to_go - LOOK_AGAIN));
            return false;
        }
        let cpu_at_rest = |members: Vec<Process>| {
            let is_busy = |member: &Process| process_details::is_busy(member.pid);
            let cpu_s = members.iter().map(|member| member.cpu_s).sum::<f64>();
            (members.iter().any(|member| member.alive) && !members.iter().any(is_busy))
                .then_some(cpu_s)
        };
        // A tree that cannot be seen from here is judged by its age alone.
        let now = client.inspect(scope, &run.public_id(), cpu_at_rest).unwrap_or(Some(0.0));
        let before = std::mem::replace(&mut self.resting_cpu_s, now);
        let is_steady = to_go.is_zero() && now.is_some() && now == before;
        self.look_at = (!is_steady).then(|| Instant::now() + LOOK_AGAIN);
        is_steady
    }
}

fn has_ready_check(fields: &RunSpec) -> bool {
    let awaits_port = fields.port.is_some() && fields.awaits_port != Some(false);
    awaits_port || fields.ready_output.is_some() || fields.ready_command.is_some()
}

impl Client {
    /// Corrects the status of a service that was ready, and on whose port nothing listens.
    pub(in crate::client) fn note_closed_port(&self, run: &Attempt, status: &mut RunStatus) {
        let is_awaited =
            run.request.fields.as_ref().is_some_and(|it| it.awaits_port != Some(false));
        if status.ready == Some(true)
            && is_awaited
            && let (Some(port), Some(runner)) = (status.port, status.runner_pid)
            && !Listeners::seen_by(runner).may_have_port(port)
            && self.check_pids_are_ours(run).is_ok()
        {
            status.ready = Some(false);
            status.error = Some(format!("it was ready, but nothing listens on port {port}"));
        }
    }
}
