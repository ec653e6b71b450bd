//! Keeping a run's zones up to date with what the owner's tools obey.
//!
//! The owner may give git new hooks while a run lasts. A project may also hold repositories at any
//! depth, and searching for them would delay each start. So the survey is repeated as the run goes
//! on writing, and each directory that it writes in is checked for a repository.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::survey::Scope;
use super::{Zone, Zones};

const INTERVAL: Duration = Duration::from_millis(250);
/// Where a survey is slow, the pause after it is this many times as long as the survey.
const PAUSE_FACTOR: u32 = 50;

pub struct Lookout {
    /// None if the run may change git's settings. It would race us while it sets up its own hooks.
    scope: Option<Scope>,
    state: Mutex<State>,
}

struct State {
    zones: Zones,
    /// The directories that have been checked since the last survey.
    checked: HashSet<OsString>,
    due: Instant,
}

impl Lookout {
    pub fn new(zones: Zones, scope: Scope) -> Self {
        let opens_git = scope.named.iter().flatten().any(|name| name == ".git");
        let state = State { zones, checked: HashSet::new(), due: Instant::now() + INTERVAL };
        Self { scope: (!opens_git).then_some(scope), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Like [`Zones::of`].
    pub fn of(&self, path: &Path) -> Zone {
        let mut state = self.state();
        let zone = state.zones.of(path);
        let is_open = matches!(zone, Zone::Project | Zone::Packages | Zone::Way);
        let Some(scope) = self.scope.as_ref().filter(|_| is_open) else { return zone };

        let has_surveyed = state.survey_if_due(scope);
        let repositories = state.new_repositories_above(path, scope);
        if !repositories.is_empty() {
            state.zones.tighten(scope.protections_at(&repositories));
        }
        if has_surveyed || !repositories.is_empty() { state.zones.of(path) } else { zone }
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.state().zones.is_hidden(path)
    }
}

impl State {
    fn survey_if_due(&mut self, scope: &Scope) -> bool {
        let start = Instant::now();
        if start < self.due {
            return false;
        }
        self.zones.tighten(scope.protections_at(&scope.roots));
        self.checked.clear();
        self.due = start + INTERVAL.max(start.elapsed() * PAUSE_FACTOR);
        true
    }

    fn new_repositories_above(&mut self, path: &Path, scope: &Scope) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for directory in path.ancestors().skip(1) {
            let is_inside = |root: &PathBuf| directory != root && directory.starts_with(root);
            if self.checked.contains(directory.as_os_str()) || !scope.roots.iter().any(is_inside) {
                break;
            }
            self.checked.insert(directory.into());
            if directory.join(".git").symlink_metadata().is_ok() {
                found.push(directory.to_owned());
            }
        }
        found
    }
}
