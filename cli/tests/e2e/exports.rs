//! Results as tables and logs, and resuming from them.
