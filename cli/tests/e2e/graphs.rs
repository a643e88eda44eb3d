//! Jobs that wait for others, and graphs of steps.
