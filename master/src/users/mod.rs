//! Serves the requests that list and change users.

// TEMPORARY
pub(crate) use crate::auth::*;
