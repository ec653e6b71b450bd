//! Following the links in a path, and remembering them: whoever can replace one can redirect it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;
/// It bounds the depth to which a [`Resolver`] calls itself.
const MAX_REMEMBERED_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// It need not exist.
    pub real: PathBuf,
    /// The real place of each link on the way.
    pub links: Vec<PathBuf>,
    /// A directory of our own on the way that cannot be searched, so what follows is unknown.
    pub shut: Option<PathBuf>,
    /// It is known that nothing has this path.
    pub is_absent: bool,
}

impl Resolved {
    pub fn new(path: &Path) -> Self {
        Self::default().join(path)
    }

    pub fn join(mut self, path: &Path) -> Self {
        for component in path.components() {
            if component == Component::ParentDir {
                self.real.pop();
                self.is_absent = false;
                continue;
            }
            if component == Component::CurDir && !self.real.as_os_str().is_empty() {
                continue;
            }
            self.real.push(component);
            self.is_absent &= component != Component::RootDir;
            let may_be_a_link = matches!(component, Component::Normal(_)) && !self.is_absent;
            if !may_be_a_link || self.links.len() >= MAX_LINKS {
                continue;
            }
            match self.real.read_link() {
                Ok(target) => {
                    self.links.push(self.real.clone());
                    self.real.pop();
                    self = self.join(&target);
                }
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                    let own = self.real.parent().filter(|parent| is_own(parent));
                    self.shut = self.shut.take().or(own.map(Path::to_owned));
                }
                Err(cause) => self.is_absent = cause.kind() == ErrorKind::NotFound,
            }
        }
        self
    }

    /// Whether one who can write beneath `directory` has a say in what the path means.
    pub fn passes_through(&self, directory: &Path) -> bool {
        self.real.starts_with(directory) || self.has_link_in(directory)
    }

    pub fn has_link_in(&self, directory: &Path) -> bool {
        self.links.iter().any(|link| link.starts_with(directory))
    }
}

/// Resolves many paths, and looks at each name that they share only once.
#[derive(Default)]
pub struct Resolver(RefCell<HashMap<OsString, Resolved>>);

impl Resolver {
    pub fn resolve(&self, path: &Path) -> Resolved {
        if let Some(known) = self.0.borrow().get(path.as_os_str()) {
            return known.clone();
        }
        let resolved = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if path.as_os_str().len() < MAX_REMEMBERED_BYTES => {
                self.resolve(parent).join(name.as_ref())
            }
            _ => Resolved::new(path),
        };
        self.0.borrow_mut().insert(path.into(), resolved.clone());
        resolved
    }
}

fn is_own(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_to_what_does_not_exist_yet_and_a_loop_ends() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("a/b")).unwrap();
        symlink("a/b", top.join("near")).unwrap();
        symlink(top.join("near/../absent"), top.join("far")).unwrap();
        symlink("loop", top.join("loop")).unwrap();

        let resolved = Resolved::new(&top.join("far/file"));
        assert_eq!(resolved.real, top.join("a/absent/file"));
        assert_eq!(resolved.links, [top.join("far"), top.join("near")]);
        assert_eq!(Resolved::new(&top.join("loop")).real, top.join("loop"));

        let resolver = Resolver::default();
        for (path, real) in [("far/file", "a/absent/file"), ("absent/../near/./c", "a/b/c")] {
            let found = resolver.resolve(&top.join(path));
            assert_eq!(
                (found.real.as_os_str(), found.is_absent),
                (top.join(real).as_os_str(), true)
            );
        }
        assert!(!resolver.resolve(&top.join("near")).is_absent);
    }
}
