//! Which paths a run's `watch` and `watch_ignore` name.

use std::cell::Cell;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::Error;
use crate::spec::RunSpec;
use crate::store::record::clip;

const MAX_GLOBS: usize = 200;

/// One glob, split at its first wildcard.
#[derive(Clone)]
struct Glob {
    /// The absolute path that the parts before the wildcard name.
    base: PathBuf,
    /// Each of these takes a path from `base`. The first has what the glob names, and all beneath.
    named: GlobSet,
    /// The directories on the way there.
    leading: GlobSet,
    /// Its place in the field's list.
    position: usize,
}

pub struct Globs {
    cwd: PathBuf,
    watched: Vec<Glob>,
    ignored: Vec<Glob>,
    /// Nothing in these is watched, whatever the globs say.
    closed: Vec<PathBuf>,
    /// Each of `watch`, and whether it has matched a file.
    texts: Vec<(String, Cell<bool>)>,
}

/// Refuses a field's value that could not be watched.
pub fn check(field: &str, texts: &[String]) -> crate::Result<()> {
    if texts.len() > MAX_GLOBS {
        let message = format!("{field} takes at most {MAX_GLOBS} globs");
        return Err(Error::invalid(message, "Name the directory that holds the files."));
    }
    let hint = "Write a path from cwd, such as src or app/**/*.py. What to leave out goes in \
                watch_ignore.";
    let parsed = parse_all(field, texts, Path::new("/"));
    parsed.map(drop).map_err(|message| Error::invalid(message, hint))
}

fn parse_all(field: &str, texts: &[String], cwd: &Path) -> Result<Vec<Glob>, String> {
    let parse = |(position, text): (usize, &String)| {
        Glob::parse(text, position, cwd)
            .map_err(|problem| format!("{field}: {:?} is not a glob: {problem}", clip(text)))
    };
    let mut globs = texts.iter().enumerate().map(parse).collect::<Result<Vec<_>, _>>()?;

    // A link that a glob spells out is followed. No other link is.
    let followed = globs.iter().filter_map(|glob| {
        let base = real_path(&glob.base);
        (base != glob.base).then(|| Glob { base, ..glob.clone() })
    });
    globs.extend(followed.collect::<Vec<_>>());
    Ok(globs)
}

/// Follows the links in as much of the path as exists.
fn real_path(path: &Path) -> PathBuf {
    let real = path.ancestors().find_map(|existing| {
        let rest = path.strip_prefix(existing).ok()?;
        Some(existing.canonicalize().ok()?.components().chain(rest.components()).collect())
    });
    real.unwrap_or_else(|| path.to_owned())
}

impl Glob {
    fn parse(text: &str, position: usize, cwd: &Path) -> Result<Self, String> {
        if text.starts_with(['!', '~']) || text.contains('\0') {
            return Err("it begins with ! or ~, or has a NUL".to_owned());
        }

        let mut base = cwd.to_owned();
        let mut rest = Vec::new();
        for part in Path::new(text).components() {
            let name = part.as_os_str().to_string_lossy();
            match part {
                Component::CurDir => {}
                Component::ParentDir if rest.is_empty() => _ = base.pop(),
                Component::ParentDir => return Err("it has .. after a wildcard".to_owned()),
                _ if rest.is_empty() && !name.contains(['*', '?', '[', '{', '\\']) => {
                    base.push(part);
                }
                _ => rest.push(name),
            }
        }

        let named = match rest.join("/") {
            whole if whole.is_empty() => vec!["**".to_owned()],
            whole => vec![format!("{whole}/**"), whole],
        };
        let leading = (1..rest.len()).map(|count| rest[..count].join("/"));
        // A slash inside braces, as in {a/b,c}, leaves no telling how deep the glob goes.
        let leading = compile(leading).or_else(|_| compile(["**".to_owned()]))?;
        Ok(Self { base, named: compile(named)?, leading, position })
    }

    fn names(&self, path: &Path) -> bool {
        path.strip_prefix(&self.base).is_ok_and(|rest| self.named.is_match(rest))
    }

    fn leads_through(&self, directory: &Path) -> bool {
        self.base.starts_with(directory)
            || directory.strip_prefix(&self.base).is_ok_and(|rest| self.leading.is_match(rest))
    }
}

fn compile(texts: impl IntoIterator<Item = String>) -> Result<GlobSet, String> {
    let mut set = GlobSetBuilder::new();
    for text in texts {
        let glob = GlobBuilder::new(&text).literal_separator(true).empty_alternates(true).build();
        set.add(glob.map_err(|cause| cause.kind().to_string())?);
    }
    set.build().map_err(|cause| cause.kind().to_string())
}

impl Globs {
    pub fn of(spec: &RunSpec, cwd: &Path, state_directory: &Path) -> Result<Self, String> {
        let texts = spec.watch.as_deref().unwrap_or_default();
        let watched = parse_all("watch", texts, cwd)?;
        let ignored = spec.watch_ignore.as_deref().unwrap_or_default();

        // A restart names a file, which must not tell a confined caller of files elsewhere.
        let project = spec.project.as_ref().map(|project| project.as_path());
        let bound = project.filter(|project| cwd.starts_with(project)).unwrap_or(cwd);
        if spec.stays_in_its_directory()
            && let Some(glob) = watched.iter().find(|glob| !glob.base.starts_with(bound))
        {
            return Err(format!(
                "watch: {:?} leads out of {}, to which a sandbox or a policy holds this run",
                clip(&texts[glob.position]),
                clip(&bound.to_string_lossy()),
            ));
        }

        let hidden = spec.hidden.iter().flatten().map(|path| cwd.join(path.as_path()));
        Ok(Self {
            cwd: cwd.to_owned(),
            watched,
            ignored: parse_all("watch_ignore", ignored, cwd)?,
            closed: hidden.chain([state_directory.to_owned()]).map(|it| real_path(&it)).collect(),
            texts: texts.iter().map(|text| (text.clone(), Cell::new(false))).collect(),
        })
    }

    /// The directories from which all else that is watched can be reached. None is in another.
    pub fn roots(&self) -> Vec<PathBuf> {
        let root_of = |glob: &Glob| {
            if glob.base.starts_with(&self.cwd) {
                return Some(self.cwd.clone());
            }
            // From above the base, so that it is seen when it is made or replaced.
            let above = glob.base.parent().filter(|_| !self.cwd.starts_with(&glob.base));
            let mut above = above.unwrap_or(&glob.base).ancestors();
            above.find(|path| path.is_dir()).map(real_path)
        };
        let mut roots: Vec<_> = self.watched.iter().filter_map(root_of).collect();
        roots.sort();
        roots.dedup_by(|later, earlier| later.starts_with(earlier));
        roots
    }

    /// Whether a glob spells this path out, on its way to its first wildcard.
    pub fn spells_out(&self, path: &Path) -> bool {
        self.watched.iter().any(|glob| glob.base.starts_with(path))
    }

    /// Whether the file is watched, or the directory could hold one that is.
    ///
    /// `ignored_by_git` is the nearest path at or above it that git ignores. Only a glob that spells
    /// that path out reaches into it.
    pub fn cover(&self, path: &Path, is_directory: bool, ignored_by_git: Option<&Path>) -> bool {
        let reaches = |glob: &&Glob| ignored_by_git.is_none_or(|it| glob.base.starts_with(it));
        let covers = |glob: &&Glob| match is_directory {
            true => glob.leads_through(path) || glob.names(path),
            // It may be a link on the way to the base.
            false => glob.names(path) || glob.base.starts_with(path),
        };
        let mut covering = self.watched.iter().filter(reaches).filter(covers).peekable();
        let is_covered = covering.peek().is_some()
            && (!is_clutter(path) || self.spells_out(path))
            && !self.closed.iter().any(|closed| path.starts_with(closed))
            && !self.ignored.iter().any(|glob| glob.names(path));

        if is_covered && !is_directory {
            covering.for_each(|glob| self.texts[glob.position].1.set(true));
        }
        is_covered
    }

    pub fn first_unmatched(&self) -> Option<String> {
        self.texts.iter().find(|(_, has_matched)| !has_matched.get()).map(|(text, _)| clip(text))
    }

    /// For a message: from `cwd` if it lies there.
    pub fn shown(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.cwd).ok().filter(|rest| *rest != Path::new(""));
        clip(&within.unwrap_or(path).to_string_lossy())
    }
}

/// Version control's own files, Python's bytecode, and what editors keep beside a file.
fn is_clutter(path: &Path) -> bool {
    const NAMES: [&[u8]; 6] = [b".git", b".hg", b".jj", b".svn", b"__pycache__", b".DS_Store"];
    const ENDINGS: [&[u8]; 7] =
        [b"~", b".swp", b".swo", b".swx", b".kate-swp", b"___jb_tmp___", b"___jb_old___"];

    let name = path.file_name().unwrap_or_default().as_bytes();
    NAMES.contains(&name)
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
        || name.starts_with(b".#")
        || (name.starts_with(b"#") && name.ends_with(b"#"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn globs(watch: &[&str], ignore: &[&str]) -> Globs {
        let list = |texts: &[&str]| Some(texts.iter().map(|&text| text.to_owned()).collect());
        let spec = RunSpec { watch: list(watch), watch_ignore: list(ignore), ..RunSpec::default() };
        Globs::of(&spec, Path::new("/no/project"), Path::new("/no/project/state")).unwrap()
    }

    /// A path that ends in a slash is a directory.
    fn covers(globs: &Globs, path: &str) -> bool {
        globs.cover(&Path::new("/no/project").join(path), path.ends_with('/'), None)
    }

    #[test]
    fn a_glob_covers_its_files_and_only_the_directories_that_could_hold_them() {
        let cases: [(&str, &[&str], &[&str]); 7] = [
            ("app/**/*.py", &["app/", "app/a/b/", "app/x.py", "app/a/x.py"], &["x.py", "lib/"]),
            ("*.py", &["x.py", ".x.py"], &["app/", "app/x.py", ".#x.py"]),
            ("./src/", &["src/", "src/a/b.c"], &["srcs/", "src/.b.c.swp", "src/__pycache__/"]),
            (".", &["a", "a/b/"], &[".git/", "state/", "state/runs/"]),
            ("pkg/*/src", &["pkg/a/", "pkg/a/src/b/c"], &["pkg/a/test/", "pkg/a/b"]),
            ("{a/b,c}/*.rs", &["a/", "a/b/", "a/b/x.rs", "c/x.rs"], &["a/x.rs"]),
            (r"app/\[id\]/*", &["app/[id]/", "app/[id]/x"], &["app/i/"]),
        ];
        for (glob, covered, others) in cases {
            let globs = globs(&[glob], &[]);
            assert!(covered.iter().all(|path| covers(&globs, path)), "{glob}");
            assert!(!others.iter().any(|path| covers(&globs, path)), "{glob}");
        }
    }

    #[test]
    fn what_is_ignored_is_left_out_with_all_beneath_it() {
        let globs = globs(&["."], &["data", "**/*.log"]);
        assert!(!["data/", "data/x", "x.log", "a/x.log"].iter().any(|path| covers(&globs, path)));
        assert!(covers(&globs, "a/data/"));
    }
}
