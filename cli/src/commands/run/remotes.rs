//! Handles to the jobs that are running, with which other threads cancel or wake them.

use std::sync::{Arc, Mutex, PoisonError};

use kaon_client::Remote;

#[derive(Clone, Default)]
pub struct Remotes(Arc<Mutex<Vec<Remote>>>);

impl Remotes {
    pub fn set(&self, remotes: Vec<Remote>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = remotes;
    }

    pub fn each(&self, act: impl Fn(&Remote)) {
        for remote in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            act(remote);
        }
    }
}
