//! The pages for monitoring.
