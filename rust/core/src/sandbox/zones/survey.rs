//! Finding a run's zones: its writable paths, and what in them the owner's tools obey.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::{Zone, Zones, names};
use crate::sandbox::links::Resolved;
use crate::sandbox::repository::follow;
use crate::sandbox::{git_config, places};

/// As deep as git follows `include.path`.
const MAX_INCLUDES: usize = 10;
/// A submodule's name may have slashes, and it may have submodules of its own.
const MAX_MODULE_DEPTH: usize = 12;
/// A directory with more is no folder of repositories, and listing it would delay each start.
const MAX_ENTRIES: usize = 500;

/// What a run may write, as real paths.
pub struct Writable<'a> {
    /// The server's project, or else `cwd`.
    pub base: &'a Path,
    /// Those that `writable` names.
    pub named: &'a [PathBuf],
    /// Git's directory, where it lies outside the others.
    pub git: Option<&'a Path>,
}

/// All that a survey goes by, apart from the disk.
#[derive(Clone, Default)]
pub struct Scope {
    /// The base and the named paths.
    pub(super) roots: Vec<PathBuf>,
    pub(super) named: Vec<PathBuf>,
    git: Option<PathBuf>,
    home: PathBuf,
    /// The files of git's settings that hold for every repository.
    global: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Survey {
    pub zones: Zones,
    /// Those to which a linked worktree may be added.
    pub repositories: Vec<PathBuf>,
    pub scope: Scope,
    /// Paths that the owner's tools obey, whatever their names.
    obeyed: Vec<PathBuf>,
    git_directories: Vec<PathBuf>,
    /// A linked worktree would have hooks of its own, at a path that no pattern protects.
    has_movable_hooks: bool,
}

impl Scope {
    fn of(writable: &Writable, environment: &[u8]) -> Self {
        let variable = |name| places::variable(environment, name).map(as_path);
        let home = variable("HOME").unwrap_or(Path::new("/")).to_owned();
        let settings = variable("XDG_CONFIG_HOME").map_or(home.join(".config"), Path::to_owned);
        let mut global = vec![PathBuf::from("/etc/gitconfig"), home.join(".gitconfig")];
        global.push(settings.join("git/config"));
        global.extend(variable("GIT_CONFIG_GLOBAL").map(Path::to_owned));

        let mut roots = [writable.named, &[writable.base.to_owned()]].concat();
        roots.sort();
        roots.dedup();
        let (named, git) = (writable.named.to_vec(), writable.git.map(Path::to_owned));
        Self { roots, named, git, home, global }
    }

    /// Whether the run could write this path, and `writable` has not asked for that.
    fn is_in_reach(&self, path: &Path) -> bool {
        // Naming a protected path opens all that is beneath it.
        let lifts = |it: &PathBuf| path == it || path.starts_with(it) && super::is_protected(it);
        self.roots.iter().chain(&self.git).any(|root| path.starts_with(root))
            && !self.named.iter().any(lifts)
    }

    /// What the owner's tools obey at present, in these directories and their repositories.
    pub(super) fn protections_at(&self, directories: &[PathBuf]) -> Zones {
        let mut survey = Survey { scope: self.clone(), ..Survey::default() };
        directories.iter().for_each(|directory| survey.look_at(directory, &self.global));
        survey.protect_findings();
        survey.zones
    }
}

impl Survey {
    /// `environment` is the caller's.
    pub fn of(writable: &Writable, environment: &[u8]) -> Self {
        let scope = Scope::of(writable, environment);
        let mut survey = Self { scope: scope.clone(), ..Self::default() };
        for root in &scope.roots {
            survey.look_at(root, &scope.global);
            if !scope.roots.iter().any(|other| other != root && root.starts_with(other)) {
                survey.zones.add_directory(root);
            }
        }
        survey.note_runward();
        survey.protect_findings();
        scope.named.iter().for_each(|path| survey.zones.lift(path));

        let has_movable_hooks = survey.has_movable_hooks;
        survey.repositories.retain(|it| !has_movable_hooks && scope.is_in_reach(it));
        survey
    }

    fn protect_findings(&mut self) {
        let Self { zones, scope, .. } = self;
        for directory in self.git_directories.iter().filter(|it| scope.is_in_reach(it)) {
            zones.add_git_directory(directory);
        }
        for path in &self.obeyed {
            // The run may have been started beneath one of them.
            let beneath = scope.roots.iter().filter(|root| root.starts_with(path));
            for each in beneath.chain([path]).filter(|it| scope.is_in_reach(it)) {
                zones.set(each, Zone::Protected);
            }
        }
    }

    fn look_at(&mut self, root: &Path, global: &[PathBuf]) {
        let is_worktree = |top: &Path| top.join(".git").symlink_metadata().is_ok();
        let top = root.ancestors().find(|it| is_worktree(it));
        if top != Some(root) {
            self.note_tools(root);
        }
        if let Some(top) = top {
            return self.look_at_worktree(top, global);
        }

        // It may be a folder of repositories.
        let entries = root.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES);
        let inner = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        for top in inner.map(|it| it.path()).filter(|it| is_worktree(it)) {
            self.look_at_worktree(&top, global);
        }
    }

    fn note_tools(&mut self, directory: &Path) {
        for name in names::PROTECTED {
            self.note_links(&directory.join(name));
        }
    }

    fn look_at_worktree(&mut self, top: &Path, global: &[PathBuf]) {
        self.note_tools(top);
        let marker = Resolved::new(&top.join(".git")).real;
        let own = follow(&marker, b"gitdir: ").unwrap_or(marker);
        let common = follow(&own.join("commondir"), b"").unwrap_or_else(|| own.clone());

        for file in global.iter().chain([&own.join("config.worktree")]) {
            self.read_config(file, top, 0);
        }
        if !self.repositories.contains(&common) {
            self.repositories.push(common.clone());
        }
        self.note_repository(&common, top, 0);
    }

    fn note_repository(&mut self, directory: &Path, top: &Path, depth: usize) {
        self.git_directories.push(directory.to_owned());
        self.read_config(&directory.join("config"), top, 0);
        self.note_links(&directory.join("hooks"));
        self.note_modules(&directory.join("modules"), depth);
    }

    fn note_modules(&mut self, directory: &Path, depth: usize) {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            if depth == MAX_MODULE_DEPTH || !entry.file_type().is_ok_and(|it| it.is_dir()) {
                continue;
            }
            let entries = git_config::read(&path.join("config"));
            match entries.iter().find(|entry| entry.name == b"core.worktree") {
                Some(entry) => {
                    let top = Resolved::new(&path.join(as_path(entry.text()))).real;
                    self.note_repository(&path, &top, depth + 1);
                }
                None if entries.is_empty() => self.note_modules(&path, depth + 1),
                None => {}
            }
        }
    }

    /// `top` is the worktree, in which git runs hooks. Each condition is taken to hold.
    fn read_config(&mut self, file: &Path, top: &Path, depth: usize) {
        self.note_links(file);
        for entry in git_config::read(file) {
            let path = entry.path(&self.scope.home);
            match entry.parts() {
                _ if entry.text().is_empty() => {}
                (b"include" | b"includeif", _, b"path") if depth < MAX_INCLUDES => {
                    let included = file.with_file_name("").join(path);
                    self.note_obeyed(&included);
                    self.read_config(&included, top, depth + 1);
                }
                (b"core", None, b"hookspath") => self.note_hooks(&path, top),
                (b"core", None, b"fsmonitor") if entry.text().contains(&b'/') => {
                    self.note_hooks(&path, top);
                }
                _ => {}
            }
        }
    }

    fn note_hooks(&mut self, path: &Path, top: &Path) {
        self.note_obeyed(&top.join(path));
        self.note_links(&top.join(path));

        // A relative path has a meaning in each worktree. A pattern such as `hooks` would protect
        // ordinary source as well, so only one such as `.githooks` is used.
        let plain: PathBuf = path.components().filter(|it| *it != Component::CurDir).collect();
        let stays_inside = plain.components().all(|it| matches!(it, Component::Normal(_)));
        if stays_inside && super::bytes(&plain).starts_with(b".") {
            self.zones.patterns.push(plain);
        } else if path.is_relative() {
            self.has_movable_hooks = true;
        }
    }

    fn note_obeyed(&mut self, path: &Path) {
        let Resolved { real, links, .. } = Resolved::new(path);
        self.obeyed.extend(links);
        self.obeyed.push(real);
    }

    /// A protected path, or an entry in it, may be a link to an ordinary part of the project.
    fn note_links(&mut self, path: &Path) {
        let Ok(found) = path.symlink_metadata() else { return };
        if found.is_symlink() {
            self.note_obeyed(path);
        }
        for entry in path.read_dir().into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|it| it.is_symlink()) {
                self.note_obeyed(&entry.path());
            }
        }
    }

    /// A run that could change runward would choose the confinement of the next.
    fn note_runward(&mut self) {
        let Ok(executable) = std::env::current_exe() else { return };
        let Some(package) = executable.parent().filter(|it| it.ends_with("runward")) else {
            return self.obeyed.push(executable);
        };
        self.obeyed.push(package.to_owned());

        // From `PREFIX/lib/pythonX.Y/site-packages/runward`.
        if let Some(prefix) = package.ancestors().nth(4) {
            self.obeyed.extend(["bin/runward", "bin/runward-shell"].map(|it| prefix.join(it)));
        }
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Whether a real path is protected in any project that holds it, so that only naming it in
/// `writable` lets a run change it.
pub fn is_protected_anywhere(path: &Path, environment: &[u8]) -> bool {
    let mut holders = path.ancestors().skip(1).filter(|it| it.parent().is_some());
    holders.any(|base| {
        let survey = Survey::of(&Writable { base, named: &[], git: None }, environment);
        !matches!(survey.zones.of(path), Zone::Project | Zone::Packages | Zone::Way)
    })
}
