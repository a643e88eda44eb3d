//! The `kaon` command.
//!
//! Start at [`commands`], which has a module for each subcommand. The other modules are what subcommands share.

mod cluster;
mod commands;
mod daemon;
mod failure;
mod flags;
mod malloc;
mod output;
mod stdin;

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(commands::execute().unwrap_or_else(|failure| failure.or_root_cause().report()))
}
