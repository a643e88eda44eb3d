//! Marathon's API.
