use proptest::prelude::*;

use super::verdicts::{self, Action, Move, Verdict};
use super::*;

const ACTIONS: [Action; 6] = [
    Action::Write,
    Action::MakeDirectory,
    Action::MakeSpecial,
    Action::RemoveFile,
    Action::RemoveDirectory,
    Action::ChangeMetadata,
];
const NAMES: &[&str] = &[
    "a",
    "b",
    "tools",
    "hooks",
    "config",
    "commondir",
    "HEAD",
    "objects",
    "worktrees",
    "info",
    "x.lock",
    ".git",
    ".GIT",
    ".claude",
    ".Envrc",
    ".husky",
    "_",
    "node_modules",
];

/// A project in `/tmp`, whose hooks are in `tools/hooks` and `.husky/_`.
fn zones() -> Zones {
    let mut zones = Zones { patterns: vec![".husky/_".into()], ..Zones::default() };
    zones.set(Path::new("/tmp"), Zone::Shared);
    zones.set(Path::new("/state/tmp"), Zone::Granted);
    zones.add_directory(Path::new("/tmp/w/p"));
    zones.add_git_directory(Path::new("/tmp/w/p/.git"));
    zones.set(Path::new("/tmp/w/p/tools/hooks"), Zone::Protected);
    zones
}

fn names(most: usize) -> impl Strategy<Value = PathBuf> {
    let names = prop::collection::vec(prop::sample::select(NAMES), 1..=most);
    names.prop_map(|names| names.into_iter().collect())
}

fn paths() -> impl Strategy<Value = PathBuf> {
    let tops =
        ["/tmp/w/p", "/tmp/w/p", "/tmp/w/p/.git/logs", "/tmp/w/p/node_modules", "/state/tmp"];
    (prop::sample::select(tops.to_vec()), names(2)).prop_map(|(top, it)| Path::new(top).join(it))
}

fn allows(zones: &Zones, action: Action, path: &Path) -> bool {
    verdicts::of_action(action, zones.of(path)) == Verdict::Allow
}

#[test]
fn each_kind_of_path_has_its_zone() {
    let zones = zones();
    for (path, zone) in [
        ("/tmp/w/p", Zone::Top),
        ("/tmp/w/p/src/hooks/config", Zone::Project),
        ("/tmp/w/p/a/.MCP.json", Zone::Protected),
        ("/tmp/w/p/a/HEAD", Zone::Protected),
        ("/tmp/w/p/.claude/worktrees/a/src", Zone::Project),
        ("/tmp/w/p/.claude/worktrees/a/.claude", Zone::Protected),
        ("/tmp/w/p/node_modules/a/.vscode/b", Zone::Packages),
        ("/tmp/w/p/vendor/a/.git/config", Zone::GitConfig),
        ("/tmp/w/p/Tools", Zone::Way),
        ("/tmp/w/p/a/.husky", Zone::Way),
        ("/tmp/w/p/a/.husky/_/h", Zone::Protected),
        ("/tmp/w/p/.husky/pre-commit", Zone::Project),
        ("/tmp/w/p/.git/commondir", Zone::Protected),
        ("/tmp/w/p/.git/Config.lock", Zone::GitLock),
        ("/tmp/w/p/.git/index.lock", Zone::GitLock),
        ("/tmp/w/p/.git/index.lock.lock", Zone::GitData),
        ("/tmp/w/p/.git/worktrees/a/index", Zone::GitIndex),
        ("/tmp/w/p/.git/sharedindex.0a", Zone::GitIndex),
        ("/tmp/w/p/.git/objects/Info", Zone::GitFolder),
        ("/tmp/w/p/.git/objects/info/packs", Zone::GitHistory),
        ("/tmp/w/p/.git/HOOKS", Zone::Protected),
        ("/tmp/w/p/.git/modules/a/objects", Zone::Protected),
        ("/tmp/w/p/.git/refs/heads/config", Zone::GitHistory),
        ("/tmp/w/p/.git/refs/heads/a.lock", Zone::GitData),
        ("/tmp/w/p/.git/worktrees/a/config", Zone::Protected),
        ("/tmp/w/p/.git/worktrees/a/commondir", Zone::GitCommon),
        ("/tmp/w/p2", Zone::Shared),
        ("/tmp/w", Zone::Outside),
        ("/tmp", Zone::Outside),
        ("/tmp/.git/config", Zone::Outside),
        ("/state/tmp/.git/config", Zone::Granted),
        ("/state/tmp2", Zone::Outside),
    ] {
        assert_eq!(zones.of(Path::new(path)), zone, "{path}");
    }
}

#[test]
fn only_writable_lifts_a_protection() {
    let (mut zones, path) = (Zones::default(), Path::new("/p/.claude"));
    zones.add_directory(path);
    assert_eq!(zones.of(&path.join("a")), Zone::Protected);
    zones.lift(path);
    assert_eq!(zones.of(&path.join("a")), Zone::Project);

    let mut zones = self::zones();
    zones.lift(Path::new("/tmp/w/p/a/.husky"));
    assert_eq!(zones.of(Path::new("/tmp/w/p/a/.husky/_")), Zone::Protected);
    assert!(!is_protected(Path::new("/home/vendor/.codex/worktrees/a/b")));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, ..crate::seeded_cases() })]

    #[test]
    fn nothing_that_git_or_a_tool_obeys_can_be_changed(
        directory in prop::collection::vec(prop::sample::select(&["a", "hooks", "config"][..]), 0..3),
        obeyed in prop::sample::select(&[
            ".git", ".git/config", ".git/commondir", ".git/hooks/a", ".git/info/attributes",
            ".git/worktrees/a/commondir", ".git/modules/a/config", ".claude/settings.json",
            ".envrc", ".mcp.json", ".husky/_/a", "HEAD", ".git/objects/info/alternates",
        ][..]),
        other in paths(),
    ) {
        let zones = zones();
        let path = Path::new("/tmp/w/p").join(directory.iter().collect::<PathBuf>()).join(obeyed);
        prop_assert!(!ACTIONS.into_iter().any(|action| allows(&zones, action, &path)));

        let (zone, other) = (zones.of(&path), zones.of(&other));
        prop_assert!(!verdicts::may_be_linked(zone));
        for is_directory in [false, true] {
            prop_assert_eq!(verdicts::of_move(zone, other, is_directory), Move::Refuse);
            let onto = verdicts::of_move(other, zone, is_directory);
            prop_assert!(matches!(onto, Move::Refuse | Move::Vet));
        }
    }

    #[test]
    fn moving_a_directory_gains_nothing(from in paths(), to in paths(), inner in names(3)) {
        let zones = zones();
        let verdict = verdicts::of_move(zones.of(&from), zones.of(&to), true);
        if matches!(verdict, Move::Allow | Move::Inspect) {
            for action in [Action::Write, Action::MakeDirectory, Action::MakeSpecial] {
                let could_be_made = allows(&zones, action, &from.join(&inner));
                prop_assert!(!could_be_made || allows(&zones, action, &to.join(&inner)));
            }
        }
    }

    #[test]
    fn nothing_beside_the_writable_paths_is_allowed(
        top in prop::sample::select(&["/", "/state", "/tmp/w", "/tmp/w/pa", "/tmp/w/P"][..]),
        rest in names(4),
    ) {
        let path = Path::new(top).join(rest);
        prop_assert!(!ACTIONS.into_iter().any(|action| allows(&zones(), action, &path)));
    }
}
