//! Small files that kaon or a person writes.

pub mod state;
pub mod text;
