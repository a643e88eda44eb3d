//! Imported images and sent files.

pub(crate) mod parcels;
pub(crate) mod service;
