//! From a request to a running program: accepting it, queueing it, confining it and executing it.
//!
//! `docs/design/starting.md` explains the choices.

pub(super) mod accept;
mod advice;
pub(super) mod attachments;
pub(super) mod confining;
pub mod earlier;
mod gate;
pub(super) mod launch;
mod plain_command;
pub(super) mod program;
pub(super) mod scratch;
