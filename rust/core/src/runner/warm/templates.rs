//! The templates that one runner keeps for the tasks of its batch.

use std::collections::HashSet;
use std::os::fd::OwnedFd;

use super::needs::{EarlyVariables, Needs, Terms};
use super::shadows::Shadows;
use super::template::{Lines, Process};
use crate::spec::BatchOptions;
use crate::sys::aside;
use crate::sys::memory::Inheritance;

pub struct Template {
    pub process: Process,
    pub lines: Lines,
    pub shadows: Shadows,
    /// Known once the imports are done.
    pub inheritance: Option<Inheritance>,
    /// In a sandbox: the listener of the filter that its forks inherit.
    pub listener: Option<OwnedFd>,
    /// In a sandbox: the ruleset that keeps a fork away from the template.
    pub fence: Option<OwnedFd>,
}

pub struct Entry {
    pub terms: Terms,
    /// The error says why tasks with these terms start cold.
    pub template: Result<Template, String>,
}

pub struct Templates {
    pub preload: Vec<String>,
    /// The variables that the batch gives to every task.
    pub of_batch: HashSet<Vec<u8>>,
    pub early: EarlyVariables,
    /// The one that was used last comes first.
    pub entries: Vec<Entry>,
    /// The terms of the last task that found no room.
    turned_away: Option<Terms>,
    /// Whether the broker's present tree is that of the first entry, with no task's state in it.
    pub is_broker_ready: bool,
    /// Why the present task has not started, if an import has failed.
    pub failure: Option<String>,
    /// What the keeper has last been told of `has_template`.
    pub reported: Option<bool>,
    /// The number of the last task's confinement, and how many tasks in a row have had a new one.
    confinement: Option<u64>,
    renewals: u32,
}

impl Templates {
    /// None if the batch has not asked for warm starts.
    pub fn for_batch(options: &BatchOptions) -> Option<Box<Self>> {
        options.is_warm().then(|| {
            Box::new(Self {
                preload: options.preload.clone(),
                of_batch: options.defaults.variables().map(|entry| entry.0.clone()).collect(),
                early: EarlyVariables::default(),
                entries: Vec::new(),
                turned_away: None,
                is_broker_ready: false,
                failure: None,
                reported: None,
                confinement: None,
                renewals: 0,
            })
        })
    }

    /// Forgets the templates that have died, and those whose confinement is not the present one.
    pub fn drop_outdated(&mut self, confinement: Option<u64>) {
        let is_renewed = confinement.is_some() && confinement != self.confinement;
        self.renewals = if is_renewed { self.renewals + 1 } else { 0 };
        self.confinement = confinement;

        let before = self.entries.len();
        self.entries.retain(|Entry { terms, template }| {
            terms.interpreter.confinement.is_none_or(|number| Some(number) == confinement)
                && template.as_ref().ok().is_none_or(|template| template.process.is_alive())
        });
        self.is_broker_ready &= self.entries.len() == before;
    }

    /// A template lasts only as long as its confinement, so it would serve a single task.
    pub fn has_fleeting_confinements(&self) -> bool {
        self.renewals > 3
    }

    /// Moves the entry for this task to the front. Returns false if there is none.
    pub fn choose(&mut self, needs: &Needs) -> bool {
        let found = self.entries.iter().position(|it| needs.are_met_by(&it.terms, &self.early));
        if let Some(position @ 1..) = found {
            self.entries[..=position].rotate_right(1);
            self.is_broker_ready = false;
        }
        found.is_some()
    }

    /// A template that would serve one task costs more than a cold start. So one is replaced only
    /// when two tasks in a row, of those that found no room, have wanted the same.
    pub fn make_room(&mut self, terms: &Terms) -> bool {
        if self.entries.len() < aside::MAX_CHILDREN {
            return true;
        }
        let is_repeated = self.turned_away.replace(terms.clone()).as_ref() == Some(terms);
        if is_repeated {
            self.entries.pop();
        }
        is_repeated
    }
}
