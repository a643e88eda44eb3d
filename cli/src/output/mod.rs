//! What the commands print: the buffered stdout and stderr, and the formats that several commands share.

pub mod dry_run;
pub mod logs;
pub mod sink;
pub mod table;
pub mod tag;
pub mod trace;
