//! Running commands: their inputs, output and surroundings.

mod bundles;
mod command_line;
mod embedded;
mod exports;
mod inheritance;
mod input;
mod output;
pub mod processes;
mod stdin;
mod tables;
mod usage;
mod waiting;
