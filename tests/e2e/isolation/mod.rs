//! Accounts, limits, containers and their images.

mod accounts;
mod containers;
mod gpus;
mod images;
mod kernels;
mod limits;
mod revocable;
