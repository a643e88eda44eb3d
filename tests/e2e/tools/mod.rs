//! What surrounds the scheduler: benchmarks, monitoring, the API, packages and the manual.

mod api;
mod bench;
mod doctor;
mod guides;
mod manuals;
mod monitoring;
mod packaging;
