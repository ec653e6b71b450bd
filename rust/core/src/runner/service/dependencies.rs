//! A service of a stack waits, in its own runner, for the services that it depends on.

use std::fs::File;
use std::time::{Duration, Instant};

use crate::Result;
use crate::runner::context::{OrderSource, RunnerContext};
use crate::runner::work::Work;
use crate::status::{Outcome, Tally};
use crate::store::control::{self, Action, Fifo};
use crate::store::home::Home;
use crate::store::record::{Ended, clip};
use crate::store::run;
use crate::sys::poll::Poll;

/// How soon to look again where there is no bell to sleep on.
const RETRY: Duration = Duration::from_millis(50);
/// How long the rest of a stack may take to be handed over, before its caller counts as dead.
const MAX_HANDOVER_TIME: Duration = Duration::from_secs(15);

enum Standing {
    Met,
    Failed(String),
    /// What to sleep on, and until when.
    Awaited(Vec<File>, Option<Instant>),
}

/// Returns None when the work may start, or else how it ended without starting.
#[inline(never)]
pub fn wait(runner: &mut RunnerContext, work: &Work) -> Option<Ended> {
    let began = Instant::now();
    loop {
        let standing = look(&runner.home, work, began);
        let (bells, until) = match standing.unwrap_or_else(|error| Standing::Failed(error.message))
        {
            Standing::Failed(reason) => {
                return Some(Ended::unstarted(Outcome::Skipped, Some(clip(&reason))));
            }
            // A stop that came meanwhile goes first.
            Standing::Met => (None, Some(Instant::now())),
            Standing::Awaited(bells, until) => (Some(bells), until),
        };

        let mut poll = Poll::new();
        runner.watch(&mut poll, Some, work.spec.ends_with_owner());
        bells.iter().flatten().for_each(|bell| poll.readable(None::<OrderSource>, bell));
        for source in poll.wait(until).flatten() {
            let orders = runner.orders(source, &work.row.address);
            if orders.iter().any(|order| matches!(order, Action::Stop(_))) {
                return Some(Ended::unstarted(Outcome::Stopped, None));
            }
        }
        bells?;
    }
}

fn look(home: &Home, work: &Work, began: Instant) -> Result<Standing> {
    let spec = work.spec;
    if spec.after_stored.as_ref().is_some_and(|last| !run::is_stored(home, last)) {
        if began.elapsed() > MAX_HANDOVER_TIME {
            return Ok(Standing::Failed("the rest of its stack was never started".to_owned()));
        }
        let pause = (began.elapsed() / 4).clamp(Duration::from_millis(2), RETRY);
        return Ok(Standing::Awaited(Vec::new(), Some(Instant::now() + pause)));
    }

    let to_be_ready = spec.after_ready.iter().flatten().map(|id| (id, false));
    let to_succeed = spec.after_success.iter().flatten().map(|id| (id, true));
    let (mut bells, mut is_met) = (Vec::new(), true);
    for (id, must_succeed) in to_be_ready.chain(to_succeed) {
        // Listen first and look second, so that no change falls in between.
        if let Some(other) = run::read_record(home, id)?.filter(|other| other.ended.is_none()) {
            bells.extend(control::subscribe(home, &other.seat, &[Fifo::StateBell]));
        }
        let Some(other) = run::read(home, id)? else {
            return Ok(Standing::Failed(format!("its dependency {id} is unknown")));
        };
        match &other.ended {
            None if must_succeed => {
                let last = other.awaits_change_after();
                is_met &= last.is_some_and(|ended| ended.tally() == Tally::Succeeded);
            }
            None => is_met &= other.is_ready(),
            Some(ended) if must_succeed && ended.tally() == Tally::Succeeded => {}
            Some(_) => {
                let name = other.request.name.as_ref().unwrap_or(id);
                let problem = if must_succeed { "did not succeed" } else { "has ended" };
                return Ok(Standing::Failed(format!("its dependency {name:?} {problem}")));
            }
        }
    }

    if is_met {
        return Ok(Standing::Met);
    }
    let until = bells.iter().any(Option::is_none).then(|| Instant::now() + RETRY);
    Ok(Standing::Awaited(bells.into_iter().flatten().collect(), until))
}
