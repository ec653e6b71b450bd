//! Which paths a sandboxed run may write, and which it may read. Nothing is changed here.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::caches::{self, Cache, Routes};
use super::links::Resolved;
use super::places::Places;
use super::repository::{self, GitDirectory};
use super::toolchains;
use super::zones::survey::{Survey, Writable};
use super::zones::{Zone, is_protected};
use crate::spec::RunSpec;
use crate::store::record::clip;
use crate::sys::landlock;
use crate::{Error, Result};

const CACHES: &[u8] = b"@caches";

/// The rest of `/dev` cannot even be read: to root, a disk's device gives every file on it.
const DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx"];

#[derive(Clone, Copy, PartialEq)]
enum Secret {
    State,
    Credentials,
    Named,
}

pub struct Hidden {
    pub path: Resolved,
    kind: Secret,
}

pub struct Layout {
    /// The server's project, or else the top of the worktree, or else `cwd`.
    pub(super) project: PathBuf,
    /// The server's project or else `cwd`, and then `writable`. Each must exist, with no link in it.
    /// With `scratch` there is only `writable`.
    pub(super) named: Vec<PathBuf>,
    /// The git directory, if the whole worktree is writable and it lies elsewhere.
    pub(super) git_directory: Option<PathBuf>,
    /// They may be absent.
    pub(super) devices: Vec<PathBuf>,
    /// The owner's caches, for `@caches`. Each with whether to make it if it is absent.
    pub(super) caches: Vec<(Cache, bool)>,
    /// The directories, such as homes, in which only `readable` and what is writable can be read.
    pub(super) private: Vec<PathBuf>,
    /// Real paths. A hidden path inside one of them stays hidden.
    pub(super) readable: Vec<PathBuf>,
    pub(super) hidden: Vec<Hidden>,
    pub(super) routes: Routes,
    pub(super) warnings: Vec<String>,
}

pub fn show(path: &Path) -> String {
    clip(&path.to_string_lossy())
}

impl Layout {
    /// Fails where [`Layout::of`] would, at a part of its cost.
    pub fn check(spec: &RunSpec, environment: &[u8], state: &Path) -> Result<()> {
        Self::as_requested(spec, &Places::new(environment), state).map(drop)
    }

    pub fn of(spec: &RunSpec, environment: &[u8], state: &Path) -> Result<Self> {
        let places = Places::new(environment);
        let mut layout = Self::as_requested(spec, &places, state)?;
        let base = layout.project.clone();
        let homes: Vec<_> = places.homes.iter().map(|home| places.resolve(home).real).collect();
        let worktree = repository::top(&base, &homes);
        if let Some(worktree) = worktree.filter(|_| spec.project_of_cwd().is_none()) {
            worktree.clone_into(&mut layout.project);
        }

        layout.imply_readable(base.clone());
        layout.add_devices(&places);
        if spec.writable.iter().flatten().any(|path| path.0 == CACHES) {
            layout.add_caches(&places);
        }
        let shared = layout.caches.iter().map(|(cache, _)| cache);
        layout.routes = Routes::new(&places, &layout.project, shared, &layout.readable);

        if let Some(worktree) = worktree {
            layout.add_repository(worktree, &homes);
        }
        // A run in another part of the project may have planted a link there.
        let changeable = [layout.named.as_slice(), &[layout.project.clone()]].concat();
        for path in toolchains::readable(&places, &layout.private, &changeable) {
            layout.imply_readable(path);
        }
        Ok(layout)
    }

    /// With only the paths that the request names, and with its project or else `cwd` as the project.
    fn as_requested(spec: &RunSpec, places: &Places, state: &Path) -> Result<Self> {
        if places.homes.is_empty() {
            let message = "a sandbox cannot tell where this user's credentials are";
            return Err(Error::invalid(message, "Set HOME for the process that calls runward."));
        }
        let cwd = spec.cwd.as_ref().map_or(Path::new("/"), |cwd| cwd.as_path());
        let base = spec.project_of_cwd().map_or(cwd, |project| project.as_path());

        let paths = spec.writable.iter().flatten().filter(|path| path.0 != CACHES);
        let writable_base = (!spec.scratch()).then_some(base);
        let named = writable_base.into_iter().chain(paths.map(|path| path.as_path()));
        let mut layout = Self {
            project: base.to_owned(),
            named: named.map(Path::to_owned).collect(),
            git_directory: None,
            devices: Vec::new(),
            caches: Vec::new(),
            private: places.private(),
            readable: spec.readable.iter().flatten().map(|it| it.as_path().to_owned()).collect(),
            hidden: hidden_paths(spec, places, state),
            routes: Routes::default(),
            warnings: Vec::new(),
        };

        layout.check_named(writable_base.is_some())?;
        layout.check_readable()?;
        Ok(layout)
    }

    fn check_named(&mut self, begins_with_cwd: bool) -> Result<()> {
        let hidden = self.hidden.iter().map(|it| &it.path.real);
        let mut all = self.named.iter().chain(&self.readable).chain(hidden);
        if let Some(relative) = all.find(|path| !path.is_absolute()) {
            let message = format!("{} is not an absolute path", show(relative));
            return Err(Error::invalid(message, "Give the whole path."));
        }

        // An earlier run may have changed its mode, to hide a link in it from us.
        if let Some(shut) = self.hidden.iter().find_map(|hidden| hidden.path.shut.as_ref()) {
            let message = format!("a sandbox cannot tell what to hide in {}", show(shut));
            return Err(Error::invalid(message, "Let its owner search it, with `chmod u+x`."));
        }

        // A store that does not exist has nothing to give away.
        self.hidden.retain(|hidden| {
            hidden.kind != Secret::Credentials
                || !self.named.iter().any(|path| hidden.path.real.starts_with(path))
                || hidden.path.real.symlink_metadata().is_ok()
        });
        for (position, path) in self.named.iter().enumerate() {
            if let Some(hidden) = self.conflict(path) {
                let is_cwd = begins_with_cwd && position == 0;
                return Err(hidden.refusal(if is_cwd { "cwd" } else { "writable" }, path));
            }
        }
        Ok(())
    }

    /// A request may name a credential store, but not runward's state. `hidden` outranks it.
    fn check_readable(&mut self) -> Result<()> {
        let holder = |path: &Path, kind| {
            let mut of_kind = self.hidden.iter().filter(|hidden| hidden.kind == kind);
            of_kind.find(|hidden| path.starts_with(&hidden.path.real))
        };
        let mut granted = Vec::new();
        for path in &self.readable {
            if let Some(state) = holder(path, Secret::State) {
                return Err(state.refusal("readable", path));
            } else if holder(path, Secret::Named).is_some() {
                self.warnings.push(format!("{} is not readable: it is hidden.", show(path)));
            } else if !path.exists() {
                self.warnings.push(format!("{} is in readable, and does not exist.", show(path)));
            } else {
                granted.push(path.clone());
            }
        }
        self.readable = granted;
        Ok(())
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(&hidden.path.real))
    }

    /// For a real path that the request did not name.
    fn imply_readable(&mut self, path: PathBuf) {
        let is_private = self.private.iter().any(|private| path.starts_with(private));
        let holds_a_home = self.private.iter().any(|private| private.starts_with(&path));
        let is_covered = self.named.iter().chain(&self.readable).any(|it| path.starts_with(it));
        if is_private && !holds_a_home && !is_covered && !self.is_hidden(&path) {
            self.readable.push(path);
        }
    }

    /// Landlock cannot deny anything beneath what it allows. The reverse it can do, but no part of
    /// the state or of a credential store is to be opened up.
    fn conflict(&self, writable: &Path) -> Option<&Hidden> {
        self.hidden.iter().find(|hidden| {
            hidden.path.passes_through(writable)
                || hidden.kind != Secret::Named && writable.starts_with(&hidden.path.real)
        })
    }

    /// Whether a path that the request did not name can be granted, with a warning if not.
    fn admits(&mut self, path: &Path) -> bool {
        let is_covered = self.named.iter().any(|named| path.starts_with(named));
        if self.is_hidden(path) || is_covered {
            return false;
        }
        let is_free = self.conflict(path).is_none();
        if !is_free {
            self.warnings.push(format!("{} is not writable: it holds a hidden path.", show(path)));
        }
        is_free
    }

    /// Git's data is writable only with the whole worktree. Otherwise a checkout would move the
    /// branch and change just some of the files.
    fn add_repository(&mut self, worktree: &Path, homes: &[PathBuf]) {
        let is_writable = self.named.iter().any(|named| worktree.starts_with(named));
        self.imply_readable(worktree.to_owned());
        match repository::find(worktree, homes) {
            GitDirectory::At(path) if is_writable && self.admits(&path) => {
                self.git_directory = Some(path);
            }
            GitDirectory::At(path) => self.imply_readable(path),
            GitDirectory::Unconfirmed(marker) if self.named.len() == 1 => {
                self.warnings.push(format!(
                    "{} points to a place that does not point back, so that is not writable.",
                    show(&marker)
                ));
            }
            _ => {}
        }
    }

    fn add_devices(&mut self, places: &Places) {
        for device in DEVICES {
            let path = places.resolve(Path::new(device)).real;
            if self.admits(&path) {
                self.devices.push(path);
            }
        }
    }

    fn add_caches(&mut self, places: &Places) {
        let found: Vec<_> =
            caches::shared(places).map(|it| (Resolved::new(&it.path), it)).collect();
        let mut writable: Vec<_> = found.iter().map(|(path, _)| path.real.clone()).collect();
        writable.extend(self.named.iter().chain(&self.devices).cloned());

        let executable = std::env::current_exe().ok();
        for (path, mut cache) in found {
            // An earlier run could have made such a link.
            let is_redirected = writable.iter().any(|it| path.has_link_in(it));
            // As under `uvx`. The run could change the code that is to confine the next one.
            if executable.as_ref().is_some_and(|it| it.starts_with(&path.real)) {
                let cache = show(&path.real);
                self.warnings.push(format!("{cache} is not writable: runward is installed in it."));
            } else if !is_redirected && self.admits(&path.real) {
                let is_wanted = !path.real.exists() && places.has_program(cache.program);
                cache.path = path.real;
                self.caches.push((cache, is_wanted));
            }
        }
    }

    fn can_read(&self, real: &Path) -> bool {
        let mut writable = self.named.iter().chain(&self.git_directory).chain(&self.devices);
        if writable.any(|path| real.starts_with(path)) {
            return true;
        }
        // What `/proc` shows us of ourselves and of others, it does not show the run.
        if real.starts_with("/dev") || real.starts_with("/proc") {
            return false;
        }

        let holders = || self.hidden.iter().filter(|hidden| real.starts_with(&hidden.path.real));
        let opens_it = |root: &PathBuf| {
            real.starts_with(root) && holders().all(|hidden| root.starts_with(&hidden.path.real))
        };
        let is_private = self.private.iter().any(|private| real.starts_with(private));
        self.readable.iter().any(opens_it) || !is_private && !self.is_hidden(real)
    }

    /// Where the run may write, and what is protected there.
    pub(super) fn survey(&self, spec: &RunSpec, environment: &[u8]) -> Survey {
        // The owner chose a server's project, so it counts as named. A call chooses its `cwd`.
        let mut survey = self.named.first().map_or_else(Survey::default, |base| {
            let is_named = spec.scratch() || spec.project_of_cwd().is_some() && is_protected(base);
            let named = &self.named[usize::from(!is_named)..];
            Survey::of(&Writable { base, named, git: self.git_directory.as_deref() }, environment)
        });
        let zones = &mut survey.zones;
        self.devices.iter().for_each(|device| zones.set(device, Zone::Device));
        self.caches.iter().for_each(|(cache, _)| zones.set(&cache.path, Zone::Granted));

        // One of these may lie in a directory of `/tmp` that an earlier run made.
        let hidden = self.hidden.iter().filter(|hidden| hidden.kind != Secret::Credentials);
        for path in hidden.map(|hidden| &hidden.path.real) {
            zones.set(path, Zone::Outside);
        }
        survey
    }

    /// Whether the run can read an entry that appears in this directory after its start.
    pub(super) fn shows_all_of(&self, directory: &Path) -> bool {
        let mut holes = self.hidden.iter().map(|hidden| &hidden.path.real).chain(&self.private);
        !holes.any(|hole| hole.starts_with(directory) || directory.starts_with(hole))
    }

    /// Opens a file on the run's behalf, unless the run could not.
    pub fn open_readable(&self, path: &Path) -> io::Result<OwnedFd> {
        let real = Resolved::new(path).real;
        if !self.can_read(&real) {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        landlock::open_exactly(&real, OFlags::NONBLOCK | OFlags::NOCTTY)
    }
}

fn hidden_paths(spec: &RunSpec, places: &Places, state: &Path) -> Vec<Hidden> {
    let resolve = |path: &Path, kind| Hidden { path: places.resolve(path), kind };

    // The settings may be a link to a file that is kept elsewhere.
    let mut hidden =
        vec![resolve(state, Secret::State), resolve(&state.join("config.toml"), Secret::State)];
    hidden.extend(spec.hidden.iter().flatten().map(|path| resolve(path.as_path(), Secret::Named)));
    hidden.extend(places.credential_stores().map(|path| resolve(&path, Secret::Credentials)));
    hidden
}

impl Hidden {
    fn refusal(&self, field: &str, writable: &Path) -> Error {
        let relation = match () {
            () if self.path.real.starts_with(writable) => "holds",
            () if writable.starts_with(&self.path.real) => "is inside",
            () => "holds a link that leads to",
        };
        let (what, hint) = match self.kind {
            Secret::State => ("runward's state", "Choose another directory, or move RUNWARD_HOME."),
            Secret::Credentials => {
                ("a credential store", "Choose a directory that is apart from it.")
            }
            Secret::Named => (
                "a hidden path",
                "The kernel cannot hide part of what is writable: move it, or narrow what is.",
            ),
        };
        let (writable, hidden) = (show(writable), show(&self.path.real));
        Error::invalid(
            format!("the sandbox's {field} {writable} {relation} {what}, {hidden}"),
            hint,
        )
    }
}
