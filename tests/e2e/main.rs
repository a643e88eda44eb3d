//! The `kaon` binary, tested as its users meet it: real processes, real sockets.

#![allow(clippy::unwrap_used)]

mod cluster;
mod commands;
mod etcd;
mod harness;
mod isolation;
mod jobs;
mod mesos;
mod reload;
mod services;
mod tools;
