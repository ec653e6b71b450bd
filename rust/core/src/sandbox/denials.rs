//! What the broker has refused a run, on its way from the broker to the run's status.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::status::{Denial, DenialKind};
use crate::store::record::clip;
use crate::sys::fifo;

/// What a denial says of a look-up, and how it begins for any other datagram.
pub const DNS: &str = "DNS";
pub const UDP: &str = "UDP to ";

const MAX_DENIALS: usize = 20;
/// How many of one kind a warning spells out.
const MAX_NAMED: usize = 3;

/// Turns readable when it has news.
pub struct Denials {
    list: Mutex<List>,
    bell: (OwnedFd, OwnedFd),
}

#[derive(Default)]
struct List {
    all: Vec<Denial>,
    /// How many of them [`Denials::take_news`] has returned.
    told: usize,
}

impl Denials {
    pub fn new() -> io::Result<Self> {
        let bell = fifo::pipe()?;
        fifo::set_nonblocking(&bell.0)?;
        fifo::set_nonblocking(&bell.1)?;
        Ok(Self { list: Mutex::default(), bell })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.bell.0.as_fd(), self.bell.1.as_fd()]
    }

    fn list(&self) -> MutexGuard<'_, List> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, kind: DenialKind, what: &str) {
        let denial = Denial { kind, what: clip(what) };
        let mut list = self.list();
        if list.all.contains(&denial) {
            return;
        }

        if list.all.len() == MAX_DENIALS {
            // A flood of one kind must not hide that another kind was refused too.
            let count = |kind| list.all.iter().filter(|it| it.kind == kind).count();
            let spare = list.all.iter().rposition(|it| count(it.kind) > 1);
            let Some(position) = spare.filter(|_| count(kind) == 0) else { return };
            list.all.remove(position);
            list.told -= usize::from(position < list.told);
        }
        list.all.push(denial);
        let _ = rustix::io::write(&self.bell.1, &[0]);
    }

    /// The whole list, if it has changed since the last time.
    pub fn take_news(&self) -> Option<Vec<Denial>> {
        let _ = rustix::io::read(&self.bell.0, &mut [0; 256]);
        let mut list = self.list();
        let has_changed = list.told < list.all.len();
        list.told = list.all.len();
        has_changed.then(|| list.all.clone())
    }

    /// Starts afresh, for the next task or for kept leftovers.
    pub fn take_all(&self) -> Vec<Denial> {
        std::mem::take(&mut *self.list()).all
    }
}

impl AsFd for Denials {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

/// One for each remedy, naming the field that would allow it.
pub fn warnings(denied: &[Denial]) -> Vec<String> {
    let mut groups: Vec<(_, Vec<&str>)> = Vec::new();
    for denial in denied {
        let wording = wording(denial);
        match groups.iter_mut().find(|(known, _)| *known == wording) {
            Some((_, all)) => all.push(&denial.what),
            None => groups.push((wording, vec![&denial.what])),
        }
    }

    let warning = |((action, advice), all): (_, Vec<&str>)| {
        let named = clip(&all[..all.len().min(MAX_NAMED)].join(", "));
        let more = if all.len() > MAX_NAMED { " and more (see denied)" } else { "" };
        format!("The sandbox refused {action} {named}{more}. {advice}")
    };
    groups.into_iter().map(warning).collect()
}

/// What was refused, and the advice.
fn wording(Denial { kind, what }: &Denial) -> (&'static str, &'static str) {
    match kind {
        DenialKind::Write if what.ends_with("/.git") => (
            "to write",
            "To make a repository, name its .git in writable, or work in $TMPDIR. `uv init` can \
             do without one, given --vcs none.",
        ),
        DenialKind::Write => ("to write", "To allow a path, name it in writable."),
        DenialKind::Connect if what == DNS => (
            "to look up a name in",
            "To reach a host, add it to allow_hosts. A program that ignores https_proxy needs \"*\" \
             there.",
        ),
        DenialKind::Connect if what.starts_with(UDP) => {
            ("to send", "UDP needs the open network, which is \"*\" in allow_hosts.")
        }
        DenialKind::Connect => (
            "to connect to",
            "To allow a local port, add it to allow_ports; for a socket, name it in writable.",
        ),
        DenialKind::Host => ("to reach", "To allow a host, add it to allow_hosts."),
        DenialKind::Signal => ("to signal", "To end another run, stop it through runward."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_list_makes_room_for_another_kind_alone() {
        let denials = Denials::new().unwrap();
        (0..60).for_each(|number| denials.note(DenialKind::Write, &format!("/{}", number / 2)));
        assert_eq!(denials.take_news().unwrap()[MAX_DENIALS - 1].what, "/19");
        assert_eq!(denials.take_news(), None);

        denials.note(DenialKind::Host, "one");
        denials.note(DenialKind::Host, "two");
        let all = denials.take_news().unwrap();
        assert_eq!((all.len(), &*all[MAX_DENIALS - 1].what), (MAX_DENIALS, "one"));
    }
}
