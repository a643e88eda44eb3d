//! The `kaon` binary, tested as its users meet it: real processes, real sockets.

#![allow(clippy::unwrap_used)]

mod accounts;
mod addresses;
mod api;
mod backends;
mod bench;
mod calls;
mod chaos;
mod config;
mod containers;
mod direct;
mod doctor;
mod draining;
mod embedded;
mod exports;
mod gpus;
mod graphs;
mod guides;
mod harness;
mod hosts;
mod images;
mod input;
mod jobs;
mod kernels;
mod limits;
mod manuals;
mod membership;
mod mesos;
mod monitoring;
mod output;
mod packaging;
mod parcels;
mod placement;
mod processes;
mod restarts;
mod revocable;
mod scheduling;
mod security;
mod services;
mod sharing;
mod store;
mod tables;
mod traces;
mod usage;
mod users;
