//! What surrounds the scheduler: benchmarks, monitoring, the API, packages and the manual.

mod api;
mod bench;
mod doctor;
mod guides;
mod hints;
mod manuals;
mod monitoring;
mod packaging;
