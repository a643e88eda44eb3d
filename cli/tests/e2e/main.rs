//! The `kaon` binary, tested as its users meet it: real processes, real sockets.

#![allow(clippy::unwrap_used)]

mod calls;
mod direct;
mod embedded;
mod harness;
mod hosts;
mod input;
mod membership;
mod output;
mod processes;
mod scheduling;
mod security;
mod usage;
