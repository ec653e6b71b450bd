//! The parts of a home directory that ordinary work must read: toolchains, and git's settings.
//!
//! A directory on `PATH` may be the `bin` of another project. So the directory above it is readable
//! as a whole only if it is a known kind of toolchain.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::git_settings;
use super::places::Places;
use super::variables::{CERTIFICATES, TOOLCHAIN_ROOTS};

/// Beside the roots that have a variable.
const KNOWN: &[&str] = &[
    // Cargo stops if it cannot read these.
    "$CARGO_HOME/config",
    "$CARGO_HOME/config.toml",
    "~/.cache/puppeteer",
    "~/.python-version",
    "~/.terminfo",
    "~/.tool-versions",
];

/// A directory that has one of these is an installation of conda, Go, a JDK, Flutter or Homebrew.
const MARKS: &[&str] = &["conda-meta", "pkg/tool", "lib/jvm.cfg", "bin/cache/dart-sdk", "Cellar"];
/// What the programs in a `bin` need from beside it.
const BESIDE_PROGRAMS: &[&str] = &["include", "lib", "lib64", "libexec", "pyvenv.cfg", "share"];

struct Search<'a> {
    places: &'a Places<'a>,
    /// The real paths of the directories that are hidden as a whole.
    private: &'a [PathBuf],
    writable: &'a [PathBuf],
    found: BTreeSet<PathBuf>,
    searched: BTreeSet<PathBuf>,
    /// Those that hold whole toolchains, so that nothing in them has to be searched.
    roots: BTreeSet<PathBuf>,
}

/// The real paths to grant, each inside one of the `private` directories. Some may not exist.
pub fn readable(places: &Places, private: &[PathBuf], writable: &[PathBuf]) -> BTreeSet<PathBuf> {
    let (found, searched, roots) = Default::default();
    let mut search = Search { places, private, writable, found, searched, roots };

    let by_variables = TOOLCHAIN_ROOTS.iter().chain(CERTIFICATES).map(|name| format!("${name}"));
    for pattern in by_variables.chain(KNOWN.iter().map(|&pattern| pattern.to_owned())) {
        places.expand(&pattern).iter().for_each(|path| search.add(path));
    }
    search.roots = search.found.clone();
    for directory in places.search_path() {
        search.add_directory_of_programs(directory);
    }
    // Settings that a run could have edited could name any file.
    let is_trusted = |file: &Path| search.resolve(file).is_some_and(|it| !search.is_writable(&it));
    for path in git_settings::files(places, is_trusted) {
        search.add(&path);
    }
    search.found
}

impl Search<'_> {
    /// The real path, unless a run could have chosen where it leads.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let resolved = self.places.resolve(path);
        let is_planted = self.writable.iter().any(|place| resolved.has_link_in(place));
        (!is_planted).then_some(resolved.real)
    }

    fn is_writable(&self, real: &Path) -> bool {
        self.writable.iter().any(|place| real.starts_with(place))
    }

    /// Whether it needs a grant, and is not itself a home directory.
    fn is_inside_a_home(&self, real: &Path) -> bool {
        self.private.iter().any(|private| real.starts_with(private))
            && !self.private.iter().any(|private| private.starts_with(real))
            && real.parent() != Some(Path::new("/home"))
    }

    fn add(&mut self, path: &Path) {
        if !self.places.resolve(path).is_absent
            && let Some(real) = self.resolve(path).filter(|real| self.is_inside_a_home(real))
            && real.exists()
        {
            self.found.insert(real);
        }
    }

    fn add_directory_of_programs(&mut self, directory: &Path) {
        let Some(real) = self.resolve(directory) else { return };
        // A run in another project may have made a link of that project's `bin`.
        let keeps_its_name = real.file_name() == directory.file_name() || real.ends_with("bin");
        if self.is_writable(&real) || !keeps_its_name || !self.is_inside_a_home(&real) {
            return;
        }
        let is_in_a_root = self.roots.iter().any(|root| real.starts_with(root));
        let is_absent = self.places.resolve(directory).is_absent;
        if is_in_a_root || is_absent || !self.searched.insert(real.clone()) {
            return;
        }

        self.add_installation(&real);
        let entries = fs::read_dir(&real).into_iter().flatten().flatten();
        for link in entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_symlink())) {
            self.add_linked_program(&link.path());
        }
    }

    /// `programs` is a real path.
    fn add_installation(&mut self, programs: &Path) {
        if !self.found.insert(programs.to_owned()) {
            return;
        }
        let Some(prefix) = programs.parent().filter(|it| self.is_inside_a_home(it)) else { return };
        if MARKS.iter().any(|mark| prefix.join(mark).exists()) {
            self.found.insert(prefix.to_owned());
        } else if programs.ends_with("bin") {
            // `~/.local/share` is where applications keep the user's data.
            let has_data = prefix.ends_with(".local") || self.places.is_data(&prefix.join("share"));
            for name in BESIDE_PROGRAMS.iter().filter(|&&name| name != "share" || !has_data) {
                self.add_unless_linked(&prefix.join(name));
            }
        }
    }

    fn add_unless_linked(&mut self, path: &Path) {
        if path.symlink_metadata().is_ok_and(|found| !found.is_symlink()) {
            self.found.insert(path.to_owned());
        }
    }

    /// pipx, uv and others put a link on `PATH`, and keep the program elsewhere.
    fn add_linked_program(&mut self, link: &Path) {
        let is_program =
            |found: fs::Metadata| found.is_file() && found.permissions().mode() & 0o100 != 0;
        let leads_elsewhere = link.read_link().is_ok_and(|target| target.iter().nth(1).is_some());
        if !leads_elsewhere || !link.metadata().is_ok_and(is_program) {
            return;
        }

        let Some(real) = self.resolve(link).filter(|it| self.is_inside_a_home(it)) else { return };
        match real.parent().filter(|it| it.ends_with("bin") && self.is_inside_a_home(it)) {
            Some(programs) => self.add_installation(programs),
            None => drop(self.found.insert(real)),
        }
    }
}
