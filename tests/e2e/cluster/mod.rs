//! Masters, agents, users, and how they share the work.

mod addresses;
mod backends;
pub mod calls;
mod chaos;
mod config;
mod cores;
mod direct;
mod draining;
pub mod hosts;
mod membership;
mod nested;
mod placement;
mod scheduling;
mod security;
mod sharing;
mod users;
pub mod values;
