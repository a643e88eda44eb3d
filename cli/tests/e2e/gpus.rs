//! Countable and indexed resources.
