//! What a program is given that is not in its spec.

use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};

use super::confining::may_inherit;
use crate::protocol::Job;
use crate::spec::RunSpec;
use crate::sys::{memory, staging};

#[derive(Default)]
pub struct Attachments {
    /// Stands in for the spec's `input`.
    pub input: Option<File>,
    /// A foreground caller's further descriptors, each with the number that it has there.
    pub passed: Vec<(RawFd, OwnedFd)>,
    /// The numbers of those that its sandbox does not let it have.
    pub withheld: Vec<RawFd>,
}

impl Attachments {
    /// Takes them from the end of what came with the job.
    pub fn of_job(job: &Job, descriptors: &mut Vec<OwnedFd>) -> Self {
        let input = if job.has_staged_input { descriptors.pop().map(File::from) } else { None };
        let passed = descriptors.split_off(descriptors.len().saturating_sub(job.passed.len()));
        let (passed, withheld): (Vec<_>, Vec<_>) =
            job.passed.iter().copied().zip(passed).partition(|it| may_inherit(&job.spec, it));
        Self { input, passed, withheld: withheld.into_iter().map(|(number, _)| number).collect() }
    }

    /// Moves a large input out of our own memory, from which a program's peak is counted.
    pub fn out_of(spec: &mut RunSpec) -> Self {
        let input = spec.input.as_ref().and_then(|input| staging::stage(&input.0));
        if input.is_some() {
            spec.input = Some(Default::default());
            memory::note_growth();
        }
        Self { input, ..Self::default() }
    }
}
