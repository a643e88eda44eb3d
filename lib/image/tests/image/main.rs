//! Images from end to end, with real files, processes and registries.
#![allow(clippy::unwrap_used)]

mod archives;
mod authentication;
mod cache;
mod confinement;
mod damage;
mod harness;
mod layers;
mod library;
mod pulls;
mod retries;
mod web;
