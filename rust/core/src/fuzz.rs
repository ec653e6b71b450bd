//! Every parser of stored or received bytes, fed damaged copies of real input.
//!
//! `PROPTEST_CASES` sets how long this runs; `make fuzz` raises it.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::Index;

use crate::client::{Client, ListQuery, ReadQuery, TaskQuery};
use crate::ids::{Reference, Scope};
use crate::os_text::OsText;
use crate::store::address::Address;
use crate::store::control::{Action, Message};

/// Cuts, overwrites, inserts or repeats, favouring the bytes that mean something to JSON.
fn damage() -> impl Strategy<Value = Vec<(u8, Index, Vec<u8>)>> {
    let words: [&[u8]; 9] = [
        b"\n",
        b"\"",
        b"0",
        b"9",
        b"-1",
        b"4294967295",
        b"18446744073709551615",
        b"\\udc80",
        &[0xff; 8],
    ];
    let bytes = prop_oneof![
        prop::sample::select(words.to_vec()).prop_map(<[u8]>::to_vec),
        prop::collection::vec(any::<u8>(), 1..6)
    ];
    prop::collection::vec((0..4_u8, any::<Index>(), bytes), 1..4)
}

fn damaged(mut bytes: Vec<u8>, edits: &[(u8, Index, Vec<u8>)]) -> Vec<u8> {
    for (kind, at, patch) in edits {
        let at = at.index(bytes.len() + 1);
        match kind {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(at..bytes.len().min(at + patch.len()), patch.iter().copied())),
            2 => drop(bytes.splice(at..at, patch.iter().copied())),
            _ => bytes.extend_from_within(at..),
        }
    }
    bytes
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .collect()
}

/// Reads everything that a client can, and checks what must hold even of a damaged store.
fn read_everything(home: &Path, cursor: Option<String>) -> usize {
    let Ok(client) = Client::new(home, Path::new("unused"), false) else { return 0 };
    let scope = Scope::parse(r#"{"workspace": "default"}"#).unwrap();
    let mut ids = vec!["named".to_owned()];
    for batches in [false, true] {
        let query = ListQuery {
            batches,
            states: Vec::new(),
            limit: 50,
            cursor: cursor.clone(),
            name: None,
            count_elsewhere: true,
            finished_commands: Some(5),
        };
        for status in client.list(&scope, &query).map(|listing| listing.items).unwrap_or_default() {
            let status = serde_json::to_string(&status).unwrap();
            ids.push(status.split('"').nth(3).unwrap().to_owned());
        }
    }
    for id in ids.clone() {
        let query = TaskQuery {
            printed: false,
            with_output: true,
            remembered: false,
            tallies: Vec::new(),
            as_finished: false,
            attempted: false,
            start: None,
            limit: 50,
        };
        if let Ok(page) = client.tasks(&scope, &id, &query) {
            let counts = page.status.counts;
            let ended =
                counts.succeeded + counts.failed + counts.stopped + counts.skipped + counts.lost;
            assert_eq!(ended + counts.unfinished(), page.status.total);
            ids.extend(page.tasks.into_iter().map(|task| task.run_id));
        }
    }
    for id in &ids {
        let views = [("summary", None), ("tail", None), ("page", None), ("summary", Some("1"))];
        for (view, grep) in views {
            let view = serde_json::from_value(view.into()).unwrap();
            let grep = grep.map(str::to_owned);
            let query = ReadQuery { cursor: cursor.clone(), view, grep, max_bytes: 200 };
            if let Ok(text) = client.read_text(&scope, id, &query) {
                assert!(text.stdout.len() + text.stderr.len() <= 200);
            }
        }
        let _ = (client.read_bytes(&scope, id, 0, 0, 4096), client.screen(&scope, id));
    }
    ids.len()
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/compatibility/format-1")
}

#[test]
fn the_undamaged_fixture_reaches_runs_and_tasks() {
    assert!(read_everything(&fixture(), None) > 10);
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn a_damaged_file_never_panics_a_reader(victim: Index, edits in damage()) {
        let (home, files) = (tempfile::tempdir().unwrap(), files_under(&fixture()));
        for path in &files {
            let copy = home.path().join(path.strip_prefix(fixture()).unwrap());
            let bytes = fs::read(path).unwrap();
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, if path == victim.get(&files) { damaged(bytes, &edits) } else { bytes }).unwrap();
        }
        read_everything(home.path(), None);
    }

    #[test]
    fn a_damaged_cursor_never_panics_a_reader(cursor in "1\\.[0-9]{1,4}(\\.0)?", edits in damage(), intact: bool) {
        let bytes = if intact { cursor.into_bytes() } else { damaged(cursor.into_bytes(), &edits) };
        read_everything(&fixture(), Some(String::from_utf8_lossy(&bytes).into_owned()));
    }

    #[test]
    fn a_control_message_survives_encoding_and_a_damaged_one_is_harmless(
        input in prop::collection::vec(any::<u8>(), 0..=crate::store::control::INPUT_CHUNK_BYTES),
        edits in damage(),
    ) {
        let to = Address { id: "b-0123456789ab".into(), task: Some(u32::MAX), attempt: u32::MAX };
        let line = Message::encode(&to, Action::Input(OsText(input.clone())));
        prop_assert!(line.len() <= libc::PIPE_BUF);
        let message = Message::decode(&line).unwrap();
        prop_assert_eq!((message.to, message.action), (to, Action::Input(OsText(input))));
        if let Some(other) = Message::decode(&damaged(line, &edits)) {
            prop_assert!(Message::decode(&Message::encode(&other.to, other.action)).is_some());
        }
    }

    #[test]
    fn a_reference_that_parses_cannot_leave_its_directory(
        text in "(r-0123456789ab|b-0123456789ab/x|name)", edits in damage(),
    ) {
        let text = String::from_utf8_lossy(&damaged(text.into_bytes(), &edits)).into_owned();
        if Reference::parse(&text).is_ok() {
            // A task's name is looked up in its plan, and is never part of a path.
            let stored = text.split('/').next().unwrap_or_default();
            prop_assert!(!stored.is_empty() && !stored.starts_with('.') && stored.is_ascii());
            prop_assert!(!text.contains('\0'));
        }
    }
}
