//! Which paths a sandboxed run may write, and which it may not read. Nothing is changed here.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::links::Resolved;
use super::places::{Cache, Places};
use super::repository::{self, GitDirectory};
use crate::spec::RunSpec;
use crate::store::record::clip;
use crate::sys::landlock;
use crate::{Error, Result};

const CACHES: &[u8] = b"@caches";

/// The rest of `/dev` cannot even be read: to root, a disk's device gives every file on it.
const DEVICES: [&str; 9] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/shm",
];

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
    /// `cwd` and then `writable`, which must exist and have no link in them.
    pub(super) named: Vec<PathBuf>,
    /// The git directory and the devices, which may be absent.
    pub(super) implied: Vec<PathBuf>,
    /// Each with whether to make it if it is absent.
    pub(super) caches: Vec<(Cache, bool)>,
    pub(super) hidden: Vec<Hidden>,
    pub(super) warnings: Vec<String>,
}

pub fn show(path: &Path) -> String {
    clip(&path.to_string_lossy())
}

impl Layout {
    pub fn of(spec: &RunSpec, environment: &[u8], state: &Path) -> Result<Self> {
        let places = Places::new(environment);
        if places.homes.is_empty() {
            let message = "a sandbox cannot tell where this user's credentials are";
            return Err(Error::invalid(message, "Set HOME for the process that calls runward."));
        }
        let cwd = spec.cwd.as_ref().map_or(Path::new("/"), |cwd| cwd.as_path());
        let (caches, paths): (Vec<_>, Vec<_>) =
            spec.writable.iter().flatten().partition(|path| path.0 == CACHES);
        let named = [cwd].into_iter().chain(paths.iter().map(|path| path.as_path()));
        let mut layout = Self {
            named: named.map(Path::to_owned).collect(),
            implied: Vec::new(),
            caches: Vec::new(),
            hidden: hidden_paths(spec, &places, state),
            warnings: Vec::new(),
        };

        layout.check_named()?;
        layout.add_repository(cwd, &places);
        layout.add_devices();
        if !caches.is_empty() {
            layout.add_caches(&places);
        }
        Ok(layout)
    }

    fn check_named(&mut self) -> Result<()> {
        let mut all = self.named.iter().chain(self.hidden.iter().map(|it| &it.path.real));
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
                return Err(hidden.refusal(if position == 0 { "cwd" } else { "writable" }, path));
            }
        }
        Ok(())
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
        let is_hidden = self.hidden.iter().any(|hidden| path.starts_with(&hidden.path.real));
        let is_covered = self.named.iter().any(|named| path.starts_with(named));
        if is_hidden || is_covered {
            return false;
        }
        let is_free = self.conflict(path).is_none();
        if !is_free {
            self.warnings.push(format!("{} is not writable: it holds a hidden path.", show(path)));
        }
        is_free
    }

    fn add_repository(&mut self, cwd: &Path, places: &Places) {
        let homes: Vec<_> = places.homes.iter().map(|home| Resolved::new(home).real).collect();
        match repository::find(cwd, &homes) {
            GitDirectory::At(path) if self.admits(&path) => self.implied.push(path),
            GitDirectory::Unconfirmed(marker) if self.named.len() == 1 => {
                self.warnings.push(format!(
                    "{} points to a place that does not point back, so that is not writable.",
                    show(&marker)
                ));
            }
            _ => {}
        }
    }

    fn add_devices(&mut self) {
        for device in DEVICES {
            let path = Resolved::new(Path::new(device)).real;
            if self.admits(&path) {
                self.implied.push(path);
            }
        }
    }

    fn add_caches(&mut self, places: &Places) {
        let found: Vec<_> = places.caches().map(|it| (Resolved::new(&it.path), it)).collect();
        let mut writable: Vec<_> = found.iter().map(|(path, _)| path.real.clone()).collect();
        writable.extend(self.named.iter().chain(&self.implied).cloned());

        let executable = std::env::current_exe().ok();
        for (path, mut cache) in found {
            // An earlier run could have made such a link.
            let is_redirected = writable.iter().any(|it| path.has_link_in(it));
            // As under `uvx`. The run could change the code that is to confine the next one.
            if executable.as_ref().is_some_and(|it| it.starts_with(&path.real)) {
                let cache = show(&path.real);
                self.warnings.push(format!("{cache} is not writable: runward is installed in it."));
            } else if !is_redirected && self.admits(&path.real) {
                let is_wanted = !path.real.exists() && places.is_in_use(&cache);
                cache.path = path.real;
                self.caches.push((cache, is_wanted));
            }
        }
    }

    /// Opens a file on the run's behalf, unless the run could not.
    pub fn open_readable(&self, path: &Path) -> io::Result<OwnedFd> {
        let real = Resolved::new(path).real;
        let is_granted = self.named.iter().chain(&self.implied).any(|it| real.starts_with(it));
        // What `/proc` shows us of ourselves and of others, it does not show the run.
        let is_special = real.starts_with("/dev") || real.starts_with("/proc");
        let is_hidden = self.hidden.iter().any(|hidden| real.starts_with(&hidden.path.real));
        if !is_granted && (is_special || is_hidden) {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        landlock::open_exactly(&real, OFlags::NONBLOCK | OFlags::NOCTTY)
    }
}

fn hidden_paths(spec: &RunSpec, places: &Places, state: &Path) -> Vec<Hidden> {
    // Most of them share a directory, which is then walked once.
    let mut directories = HashMap::new();
    let mut resolve = |path: &Path, kind| {
        let path = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => {
                let known = directories.entry(parent.to_owned());
                known.or_insert_with(|| Resolved::new(parent)).clone().join(name.as_ref())
            }
            _ => Resolved::new(path),
        };
        Hidden { path, kind }
    };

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
