//! Tasks run as their user's Unix account.
