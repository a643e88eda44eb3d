//! Detached jobs: storing them, their graphs, and restarts.

mod detached;
mod graphs;
mod restarts;
mod resumption;
mod store;
mod traces;
