//! The set of watched directories, which follows the tree as directories come and go.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::ops::Bound;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use super::git::{self, Git, Rules};
use super::globs::Globs;
use super::kernel::{self, Happened, Report, WatchId};

/// Is told what happened to each file that counts.
pub type Listener<'a> = &'a mut dyn FnMut(&Path, Happened);

struct Directory {
    id: WatchId,
    rules: Rules,
    /// It has held a file that counts, so moving it away is a change.
    has_files: bool,
}

pub struct Directories {
    pub globs: Globs,
    pub git: Git,
    /// Why a directory could not be watched, until someone has been told.
    pub trouble: Option<String>,
    queue: OwnedFd,
    by_path: BTreeMap<Rc<Path>, Directory>,
    by_id: HashMap<WatchId, Rc<Path>>,
    is_current: bool,
}

impl Directories {
    pub fn watch(globs: Globs, git: Git) -> Result<Self, String> {
        let queue = kernel::open().map_err(|cause| match cause.raw_os_error() {
            Some(libc::EMFILE) => limit_reached("watchers", "max_user_instances", "Raise it"),
            _ => format!("watch: files cannot be watched here: {cause}."),
        })?;
        let (by_path, by_id) = Default::default();
        let mut all = Self { globs, git, trouble: None, queue, by_path, by_id, is_current: true };
        for root in all.globs.roots() {
            all.walk(&root, &mut |_, _| {});
        }
        all.trouble.take().map_or(Ok(all), Err)
    }

    /// False if a directory is missing from the set, or a link that was followed may have moved.
    pub fn is_current(&self) -> bool {
        self.is_current && self.globs.roots().iter().all(|root| self.by_path.contains_key(&**root))
    }

    /// Whether an entry counts, or a directory is watched, by the rules as they are now.
    pub fn covers(&self, path: &Path) -> bool {
        let within = path.parent().and_then(|parent| self.by_path.get(parent));
        self.by_path.contains_key(path)
            || within.is_some_and(|within| self.counts(path, false, &within.rules))
    }

    fn counts(&self, path: &Path, is_directory: bool, rules: &Rules) -> bool {
        let is_ignored = rules.ignore(path, is_directory);
        let ignored = if is_ignored { Some(path) } else { rules.ignored_directory.as_deref() };
        self.globs.cover(path, is_directory, ignored)
    }

    pub fn read(&mut self, listener: Listener) {
        for report in kernel::read(&self.queue) {
            match report {
                Report::Entry { within, name, is_directory, happened } => {
                    let Some(within) = self.by_id.get(&within).cloned() else { continue };
                    match is_directory {
                        true => {
                            self.follow_directory(&within, &within.join(name), happened, listener)
                        }
                        false => self.follow_file(&within, &within.join(name), happened, listener),
                    }
                }
                Report::Dropped(id) => {
                    self.by_id.remove(&id).and_then(|path| self.by_path.remove(&path));
                }
                Report::Overflow => {
                    for root in self.globs.roots() {
                        self.walk(&root, &mut |_, _| {});
                        listener(&root, Happened::MovedIn);
                    }
                }
            }
        }
    }

    fn follow_file(&mut self, within: &Path, path: &Path, happened: Happened, listener: Listener) {
        let is_settled =
            matches!(happened, Happened::Closed | Happened::MovedIn | Happened::Removed);
        if is_settled && path.ends_with(git::IGNORE_FILE) {
            self.walk(within, &mut |_, _| {});
        }
        if !self.covers(path) {
            return;
        }

        self.is_current &= !(self.globs.spells_out(path) && path.is_symlink());
        if let Some(directory) = self.by_path.get_mut(within) {
            directory.has_files = true;
        }
        listener(path, happened);
    }

    fn follow_directory(
        &mut self,
        within: &Path,
        path: &Path,
        happened: Happened,
        listener: Listener,
    ) {
        if happened == Happened::Removed {
            // A deleted directory's files have had reports of their own. A moved one's have not.
            if self.beneath(path).any(|(_, directory)| directory.has_files) {
                listener(path, Happened::Removed);
            }
            return self.forget_beneath(path, &HashSet::new());
        }

        // A new mode may have made it readable.
        let is_new = happened != Happened::Touched || !self.by_path.contains_key(path);
        if is_new && self.by_path.get(within).is_some_and(|it| self.counts(path, true, &it.rules)) {
            self.walk(path, listener);
        }
    }

    /// Makes the set match the disk from `top` down, and tells `listener` of each file there.
    fn walk(&mut self, top: &Path, listener: Listener) {
        let inherited = match top.parent().and_then(|parent| self.by_path.get(parent)) {
            Some(parent) => parent.rules.passed_to(top),
            None => self.git.inherited_by(top),
        };
        let (mut to_enter, mut entered) = (vec![(Rc::from(top), inherited)], HashSet::new());
        while let Some((path, inherited)) = to_enter.pop() {
            // Watch first and list second, so that no new file falls in between.
            let id = match kernel::add(&self.queue, &path) {
                Ok(id) => id,
                Err(cause) => {
                    self.note_failure(&path, &cause);
                    continue;
                }
            };

            let rules = self.git.within(&path, inherited);
            let mut has_files = false;
            for entry in path.read_dir().into_iter().flatten().flatten() {
                let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
                let entry = entry.path();
                if !self.counts(&entry, is_directory, &rules) {
                    continue;
                }
                if is_directory {
                    to_enter.push((Rc::from(entry.as_path()), rules.passed_to(&entry)));
                } else {
                    has_files = true;
                    listener(&entry, Happened::Found);
                }
            }
            entered.insert(id);
            self.remember(path, Directory { id, rules, has_files });
        }
        self.forget_beneath(top, &entered);
    }

    /// Reports lag behind the disk, so the path or the number may still stand for another directory.
    fn remember(&mut self, path: Rc<Path>, directory: Directory) {
        let id = directory.id;
        if let Some(earlier_path) = self.by_id.insert(id, path.clone()) {
            self.by_path.remove(&earlier_path);
        }
        if let Some(replaced) = self.by_path.insert(path, directory) {
            self.by_id.remove(&replaced.id);
            kernel::remove(&self.queue, replaced.id);
        }
    }

    fn note_failure(&mut self, path: &Path, cause: &io::Error) {
        self.trouble = Some(match cause.raw_os_error() {
            // It has gone again, or it is another user's, such as a container's data.
            Some(libc::ENOENT | libc::ENOTDIR | libc::EACCES) => return,
            Some(libc::ENOSPC) => limit_reached(
                "watched directories",
                "max_user_watches",
                "Narrow watch, add to watch_ignore, or raise it",
            ),
            _ => format!("watch: cannot watch {}: {cause}.", self.globs.shown(path)),
        });
        self.is_current = false;
    }

    fn beneath(&self, top: &Path) -> impl Iterator<Item = (&Rc<Path>, &Directory)> {
        let from_top = self.by_path.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        from_top.take_while(move |(path, _)| path.starts_with(top))
    }

    fn forget_beneath(&mut self, top: &Path, except: &HashSet<WatchId>) {
        let ids = self.beneath(top).map(|(_, directory)| directory.id);
        for id in ids.filter(|id| !except.contains(id)).collect::<Vec<_>>() {
            self.by_id.remove(&id).and_then(|path| self.by_path.remove(&path));
            kernel::remove(&self.queue, id);
        }
    }
}

fn limit_reached(what: &str, setting: &str, remedy: &str) -> String {
    format!(
        "watch: this user has reached the system's limit on {what}. {remedy} with \
         `sysctl fs.inotify.{setting}=N`."
    )
}

impl AsFd for Directories {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}
