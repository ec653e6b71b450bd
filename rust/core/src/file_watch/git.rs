//! What git ignores, read from its files. git itself is never run: it may be absent, and a
//! repository's settings can make it execute programs.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::inherited;
use crate::os_text::OsText;
use crate::sandbox::git_config;

pub const IGNORE_FILE: &str = ".gitignore";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A lock older than this is left from a crash, or held while someone writes a commit's message.
const MAX_LOCK_AGE_S: u64 = 10;

/// The rules for the entries of one directory.
#[derive(Clone, Default)]
pub struct Rules {
    nearest: Option<Rc<Layer>>,
    /// The nearest directory at or above this one that is ignored as a whole.
    pub ignored_directory: Option<Rc<Path>>,
}

struct Layer {
    patterns: Gitignore,
    outer: Option<Rc<Layer>>,
}

impl Rules {
    pub fn ignore(&self, path: &Path, is_directory: bool) -> bool {
        let layers = std::iter::successors(self.nearest.as_deref(), |it| it.outer.as_deref());
        let mut verdicts = layers.map(|layer| layer.patterns.matched(path, is_directory));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    /// What a directory among these entries inherits. Rules such as `*` stop at one that they
    /// ignore, or a glob that spells it out would find nothing there.
    pub fn passed_to(&self, directory: &Path) -> Self {
        match self.ignore(directory, true) {
            true => Self { nearest: None, ignored_directory: Some(directory.into()) },
            false => self.clone(),
        }
    }

    fn with(self, file: &Path, directory: &Path) -> Self {
        let Some(text) = read(file) else { return self };
        let mut builder = GitignoreBuilder::new(directory);
        for line in text.trim_start_matches('\u{feff}').lines() {
            // As for git, a line that is no pattern matches nothing.
            let _ = builder.add_line(None, line);
        }
        let Ok(patterns) = builder.build() else { return self };
        Self { nearest: Some(Rc::new(Layer { patterns, outer: self.nearest })), ..self }
    }
}

pub struct Git {
    home: PathBuf,
    /// The user's own folder of git's settings.
    settings: PathBuf,
    index_lock: Option<PathBuf>,
}

impl Git {
    pub fn new(environment: &[u8], cwd: &Path) -> Self {
        let variables = inherited::values(environment);
        let path = |name: &str| {
            let value = variables.get(name.as_bytes()).filter(|value| !value.is_empty())?;
            Some(OsText(value.to_vec()).as_path().to_owned())
        };
        let home = path("HOME").unwrap_or_else(|| "/".into());
        let settings = path("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git");
        let index_lock = cwd.ancestors().find_map(own_folder).map(|it| it.join("index.lock"));
        Self { home, settings, index_lock }
    }

    /// Whether git is in the middle of a command such as `checkout`, however slow the disk is.
    pub fn is_at_work(&self) -> bool {
        let taken = self.index_lock.as_ref().and_then(|lock| lock.metadata().ok()?.modified().ok());
        taken.is_some_and(|at| at.elapsed().unwrap_or_default().as_secs() < MAX_LOCK_AGE_S)
    }

    /// What a directory inherits from those above it in its repository.
    pub fn inherited_by(&self, directory: &Path) -> Rules {
        let mut way: Vec<_> = directory.ancestors().collect();
        let top = way.iter().position(|path| own_folder(path).is_some());
        way.truncate(top.unwrap_or(0) + 1);
        way.reverse();
        let descend = |rules, pair: &[&Path]| self.within(pair[0], rules).passed_to(pair[1]);
        way.windows(2).fold(Rules::default(), descend)
    }

    /// Adds a directory's own rules to those that it has inherited.
    pub fn within(&self, directory: &Path, mut rules: Rules) -> Rules {
        if let Some(own) = own_folder(directory) {
            // A worktree shares its settings with the main checkout.
            let shared = own.join(read(&own.join("commondir")).unwrap_or_default().trim());
            rules = Rules { nearest: None, ..rules }
                .with(&self.excludes_file(&shared, directory), directory)
                .with(&shared.join("info/exclude"), directory);
        }
        rules.with(&directory.join(IGNORE_FILE), directory)
    }

    fn excludes_file(&self, repository: &Path, checkout: &Path) -> PathBuf {
        let files =
            [repository.join("config"), self.home.join(".gitconfig"), self.settings.join("config")];
        let settings = files.iter().flat_map(|file| git_config::read(file).into_iter().rev());
        let mut paths = settings.filter(|entry| entry.name == b"core.excludesfile");
        paths.next().map_or(self.settings.join("ignore"), |it| checkout.join(it.path(&self.home)))
    }
}

/// git's folder for the checkout that begins at `directory`, if one does.
fn own_folder(directory: &Path) -> Option<PathBuf> {
    let entry = directory.join(".git");
    if entry.metadata().ok()?.is_dir() {
        return Some(entry);
    }
    Some(directory.join(read(&entry)?.strip_prefix("gitdir:")?.trim()))
}

/// The program can put anything under these names, and a FIFO must not hold up its runner.
fn read(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
