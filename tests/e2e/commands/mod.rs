//! Running commands: their inputs, output and surroundings.

mod batches;
pub mod bundles;
mod command_line;
mod embedded;
mod exports;
mod forms;
mod inheritance;
mod input;
mod output;
pub mod processes;
mod stdin;
mod tables;
mod task_files;
mod usage;
mod waiting;
mod warm;
