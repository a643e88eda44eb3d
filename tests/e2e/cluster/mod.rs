//! Masters, agents, users, and how they share the work.

pub mod accounting;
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
mod policy;
mod scheduling;
mod security;
mod sharing;
mod users;
pub mod values;
mod work;
