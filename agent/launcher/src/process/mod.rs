//! Makes a task's process. A job's `assignment` and a task become a `command`. `spawn` clones a `child`, which execs
//! that command, and `capture` reads its output.

pub(crate) mod assignment;
pub(crate) mod capture;
pub(crate) mod child;
pub(crate) mod command;
pub(crate) mod spawn;
pub(crate) mod variables;
