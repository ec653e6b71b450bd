//! Which variables a retry lacks that the first round inherited. Only their names are stored.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use crate::Result;
use crate::error::Context;
use crate::status::Tally;
use crate::store::ledger::Ledger;
use crate::store::plan;
use crate::store::record::clip;

/// Of an environment whose entries each end in NUL.
pub fn names(environment: &[u8]) -> BTreeSet<String> {
    let named = environment.split(|&byte| byte == 0).map(name_at_start);
    named.filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

fn name_at_start(text: &[u8]) -> &str {
    let is_of_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
    str::from_utf8(&text[..text.iter().take_while(is_of_name).count()]).unwrap_or_default()
}

/// Each `$NAME` and `${NAME`.
fn names_used(word: &[u8]) -> impl Iterator<Item = &str> {
    let after_dollars = word.split(|&byte| byte == b'$').skip(1);
    after_dollars.map(|rest| name_at_start(rest.strip_prefix(b"{").unwrap_or(rest)))
}

/// For a round that has just opened with the variables `present`.
pub fn warning(ledger: &Ledger, path: &Path, present: &BTreeSet<String>) -> Result<Option<String>> {
    // A shell sets these for itself.
    let is_missing = |name: &str| {
        ledger.inherited.contains(name)
            && !present.contains(name)
            && !["_", "PWD", "OLDPWD", "SHLVL", plan::SLOT_VARIABLE].contains(&name)
    };
    if !ledger.inherited.iter().any(|name| is_missing(name)) {
        return Ok(None);
    }

    let (opened, options) = (File::open(path).at("open", path)?, &ledger.plan.header.options);
    let mut lacking = BTreeSet::new();
    for (task, _) in (0..).zip(&ledger.entries).filter(|(_, entry)| entry.tally == Tally::Queued) {
        let spec = plan::read_task(&opened, task, ledger.plan.line(task))?.over(&options.defaults);
        let is_given = |name: &str| {
            options.pool.contains_key(name)
                || spec.env.iter().any(|entry| name_at_start(&entry.0) == name)
        };
        let words = spec.argv.iter().flatten().chain(&spec.command);
        let used = words.flat_map(|word| names_used(&word.0));
        if spec.clear_env != Some(true) {
            lacking
                .extend(used.filter(|name| is_missing(name) && !is_given(name)).map(String::from));
        }
    }

    let lacking = clip(&Vec::from_iter(lacking).join(", "));
    Ok((!lacking.is_empty()).then(|| {
        format!(
            "the first round inherited {lacking}, which the commands name and this retry lacks: \
             export what they need, and retry again"
        )
    }))
}
