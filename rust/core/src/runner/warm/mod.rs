//! Warm starts: a Python task is forked from a *template*, which has done the imports already.
//!
//! The fork becomes a child of the runner before it runs anything of the task. From then on it is
//! supervised like any program. `docs/design/warm-starts.md` explains the choices.
//!
//! [`invocation`] and [`needs`] say which template a task can use, and [`templates`] keeps them.
//! [`importing`] starts one, and [`forking`] takes a task from there to its own process.

pub(super) mod forking;
mod importing;
mod invocation;
mod needs;
mod shadows;
mod template;
pub(super) mod templates;
