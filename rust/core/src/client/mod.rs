//! What runs inside the host: start, watch, stop and read.
//!
//! Nothing here waits for a run. A call that would returns descriptors, and the host sleeps on
//! them in whatever way suits it. The host gets no handler, no thread and no child from us,
//! unless it is pid 1: see `executable::reap_in_background`.
//!
//! `docs/design/waiting.md` explains the choices.

mod amend;
mod details;
mod diagnosis;
pub(crate) mod draft;
mod events;
mod input;
mod kept;
mod lines;
mod list;
mod observe;
mod pool;
mod read;
mod restart;
mod stack;
mod start;
mod step;
mod stop;
mod wait;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;

pub use self::amend::Amend;
pub use self::events::Events;
pub use self::list::{ListQuery, TaskQuery};
pub use self::pool::after_fork;
pub use self::read::{OutputWait, ReadQuery};
pub use self::restart::Restart;
pub use self::start::Start;
pub use self::step::{Operation, Step, parse, to_json};
pub use self::stop::Stop;
pub use self::wait::Wait;
use crate::Result;
use crate::ids::Scope;
use crate::protocol::{KeeperArgs, VERSION};
use crate::store::home::{self, Home};
use crate::store::prune;
use crate::store::running_limit;
pub use crate::sys::executable::retain as retain_executable;
pub use crate::sys::host::environment;
use crate::sys::landlock::Abi;
pub use crate::sys::search_path;
use crate::sys::{ancestry, host, seccomp};

pub struct Client {
    home: Home,
    executable: PathBuf,
    keeper_args: KeeperArgs,
    has_pidfds: bool,
    pool: Mutex<pool::Pool>,
    ledgers: observe::Ledgers,
}

/// What this machine lets us promise.
#[derive(Debug, Serialize)]
pub struct Capabilities {
    /// A stop reaches every descendant and proves it. If false, it reaches the program's group.
    pub whole_tree: bool,
    pub pidfd: bool,
    pub max_memory_mb: bool,
    pub max_cpu_s: bool,
    pub max_processes: bool,
    pub no_network: bool,
    pub allow_ports: bool,
    pub sandbox: bool,
    pub sandbox_signals: bool,
    pub sandbox_unix_sockets: bool,
    pub until_port: bool,
    pub process_stop: bool,
    pub watch: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Client {
    /// Creates nothing: the state directory is made by the first call that needs it.
    pub fn new(home: &Path, executable: &Path, force_fallback: bool) -> Result<Self> {
        let whole_tree = !force_fallback && host::can_track_trees();
        let keeper_args = KeeperArgs { version: VERSION.to_owned(), home: home.into(), whole_tree };
        retain_executable(executable);
        let home = Home::new(home);
        home.is_prepared()?;
        Ok(Self {
            home,
            executable: executable.to_owned(),
            keeper_args,
            has_pidfds: whole_tree && host::has_pidfds(),
            pool: Mutex::default(),
            ledgers: Default::default(),
        })
    }

    pub fn capabilities(&self) -> Capabilities {
        let whole_tree = self.keeper_args.whole_tree;
        let landlock = crate::sandbox::usable_abi(&host::environment());
        let sandbox = landlock >= Abi::FILES && crate::sandbox::obstacle().is_none();
        Capabilities {
            whole_tree,
            pidfd: self.has_pidfds,
            // A limit "for the whole tree" means nothing where a process can leave our sight.
            max_memory_mb: whole_tree,
            max_cpu_s: whole_tree,
            max_processes: whole_tree,
            no_network: seccomp::is_available(),
            allow_ports: landlock >= Abi::TCP,
            sandbox,
            sandbox_signals: sandbox,
            sandbox_unix_sockets: sandbox,
            until_port: true,
            process_stop: self.has_pidfds,
            watch: crate::file_watch::IS_AVAILABLE,
        }
    }

    pub fn max_running(&self, scope: &Scope) -> Result<Option<u32>> {
        running_limit::read(&self.home, &scope.place.workspace)
    }

    pub fn set_max_running(&self, scope: &Scope, limit: Option<u32>) -> Result<()> {
        self.home.prepare()?;
        running_limit::write(&self.home, &scope.place.workspace, limit)
    }

    pub fn workspaces(&self) -> Result<Vec<String>> {
        let mut names = home::names_in(&self.home.workspaces())?;
        names.sort();
        Ok(names)
    }

    pub fn prune(&self, policy: &prune::Policy) -> Result<prune::Pruned> {
        prune::prune(&self.home, policy)
    }

    /// Lets the idle runners and the keeper go. Runs carry on, and the client can be used again.
    pub fn close(&self) {
        lock(&self.pool).release_all();
    }
}

/// Whether this process is part of some run's tree.
pub fn is_supervised() -> bool {
    ancestry::is_inside_run(&ancestry::ancestors())
}
