//! The parts of the command line that several commands share: task flags, value parsers, help and parse errors.

pub mod errors;
pub mod help;
pub mod spec;
pub mod task;
pub mod values;
