//! Imported images and sent files.

pub(crate) mod bundles;
pub(crate) mod service;
