//! A batch's warnings, in a size that does not depend on how many of its tasks have one.

use serde::{Deserialize, Serialize};

use crate::status::Tally;
use crate::store::record::Ended;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Warnings {
    /// About the round itself.
    of_batch: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    more_of_batch: Vec<String>,
    /// Apart from the others, because a retry keeps only these.
    succeeded: Option<Sample>,
    others: Option<Sample>,
    /// The tasks that succeeded shortly before the machine went down. A retry keeps these too.
    #[serde(skip_serializing_if = "Option::is_none")]
    before_outage: Option<Sample>,
    /// The tasks of a warm batch that this round has started cold.
    #[serde(skip_serializing_if = "Option::is_none")]
    cold: Option<Sample>,
}

/// The earliest task in the plan stands for all, whatever order they were heard of in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Sample {
    tasks: u32,
    task: u32,
    /// Empty until [`Warnings::name_tasks`].
    name: String,
    text: String,
}

impl Sample {
    fn count(group: &mut Option<Self>, task: u32, text: &str) {
        let sample = group.get_or_insert(Self { task: u32::MAX, ..Self::default() });
        sample.tasks += 1;
        if task < sample.task {
            *sample = Self { task, name: String::new(), text: text.to_owned(), ..*sample };
        }
    }
}

impl Warnings {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns whether it is kept: of those that begin alike, only the first is.
    pub fn note_of_batch(&mut self, text: &str) -> bool {
        let is_alike = |other: &String| other.split(' ').take(3).eq(text.split(' ').take(3));
        if self.of_batch.iter().chain(&self.more_of_batch).any(is_alike) {
            return false;
        }

        match self.of_batch {
            None => self.of_batch = Some(text.to_owned()),
            Some(_) => self.more_of_batch.push(text.to_owned()),
        }
        true
    }

    pub fn note_end(&mut self, task: u32, ended: &Ended) {
        if let Some(text) = ended.warnings.first().filter(|_| !ended.again) {
            self.note(task, ended.tally(), text);
        }
        if let Some(reason) = ended.cold.as_ref().filter(|_| !ended.again) {
            self.note_cold(task, reason);
        }
    }

    /// For a task's last attempt.
    pub fn note_cold(&mut self, task: u32, reason: &str) {
        Sample::count(&mut self.cold, task, reason);
    }

    /// For the first warning of a task's last attempt.
    pub fn note(&mut self, task: u32, tally: Tally, text: &str) {
        let group = if tally == Tally::Succeeded { &mut self.succeeded } else { &mut self.others };
        Sample::count(group, task, text);
    }

    pub fn note_outage(&mut self, tasks: &[u32]) {
        tasks.iter().for_each(|&task| Sample::count(&mut self.before_outage, task, ""));
    }

    pub fn name_tasks(&mut self, name: impl Fn(u32) -> String) {
        let groups =
            [&mut self.succeeded, &mut self.others, &mut self.before_outage, &mut self.cold];
        for sample in groups.into_iter().flatten() {
            if sample.name.is_empty() {
                sample.name = name(sample.task);
            }
        }
    }

    pub fn for_next_round(&self) -> Self {
        let (succeeded, before_outage) = (self.succeeded.clone(), self.before_outage.clone());
        Self { succeeded, before_outage, ..Self::default() }
    }

    pub fn sentences(&self) -> Vec<String> {
        let samples = || self.succeeded.iter().chain(&self.others);
        let tasks: u32 = samples().map(|sample| sample.tasks).sum();
        let first = samples().min_by_key(|sample| sample.task);
        let of_tasks = first.map(|Sample { name, text, .. }| match tasks {
            1 => format!("task {name:?}: {text}"),
            _ => format!("{tasks} tasks have warnings, such as {name:?}: {text}"),
        });
        let of_outage = self.before_outage.as_ref().map(|Sample { tasks, name, .. }| {
            let which = match tasks {
                1 => format!("task {name:?}"),
                _ => format!("{tasks} tasks, such as {name:?},"),
            };
            format!(
                "the machine went down, and what {which} wrote in the last minute before that may \
                 not have reached the disk: a retry does not run a task that has succeeded, so \
                 check the files of each task that has this warning"
            )
        });
        let of_cold = self.cold.as_ref().map(|Sample { tasks, name, text, .. }| match tasks {
            1 => format!("1 task started cold, {name:?}: {text}"),
            _ => format!("{tasks} tasks started cold, such as {name:?}: {text}"),
        });
        let of_batch = self.of_batch.iter().chain(&self.more_of_batch).cloned();
        of_batch.chain(of_outage).chain(of_tasks).chain(of_cold).collect()
    }
}
