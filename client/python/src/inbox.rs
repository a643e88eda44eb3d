//! Takes a pool's events on whichever thread has the turn, and keeps them for a thread that has the interpreter's lock.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use kaon_client::calls::{self, Listener, PoolEvent};
use kaon_client::limits;
use rustc_hash::FxHashMap;

use crate::locked;
use crate::map::MapProgress;

#[derive(Default)]
pub struct EventInbox {
    /// What has come, and whether the pool's thread should look.
    pub events: Mutex<(Vec<PoolEvent>, bool)>,
    pub woken: Condvar,
    /// Output that the pool's thread has not taken.
    pub output_bytes: AtomicUsize,
    /// The maps that may yet get answers, by their sequences' numbers.
    pub maps: Mutex<FxHashMap<u64, Arc<Mutex<MapProgress>>>>,
    pub is_shut: AtomicBool,
}

impl EventInbox {
    /// Returns whether the pool's thread should hear of it.
    fn on_items(&self, answers: calls::ItemAnswers) -> bool {
        let (mut maps, sequence) = (locked(&self.maps), answers.sequence);
        let Some(mut progress) = maps.get(&sequence).map(|progress| locked(progress)) else { return false };
        progress.on_answers(answers);
        let (is_finished, is_over) = (progress.unfinished == 0, progress.is_over());
        drop(progress);
        if is_over {
            maps.remove(&sequence);
        }
        is_over || (is_finished && self.is_shut.load(Ordering::SeqCst))
    }

    pub fn wake(&self) {
        if !std::mem::replace(&mut locked(&self.events).1, true) {
            self.woken.notify_one();
        }
    }
}

impl Listener for EventInbox {
    fn on_events(&self, events: &mut Vec<PoolEvent>, is_awaited: bool) {
        let (mut must_wake, mut kept) = (false, locked(&self.events));
        for event in events.drain(..) {
            match &event {
                PoolEvent::Output(chunk) => {
                    _ = self.output_bytes.fetch_add(chunk.window_bytes() as usize, Ordering::Relaxed)
                }
                PoolEvent::Closed(why) => {
                    for (_, progress) in locked(&self.maps).drain() {
                        locked(&progress).on_closed(why.clone());
                    }
                }
                _ => {}
            }
            if let PoolEvent::Items(answers) = event {
                must_wake |= self.on_items(answers);
            } else {
                must_wake |= !is_awaited;
                kept.0.push(event);
            }
        }
        drop(kept);
        if must_wake {
            self.wake();
        }
    }

    fn is_behind(&self) -> bool {
        self.output_bytes.load(Ordering::Relaxed) > limits::JOB_WINDOW_BYTES as usize
    }
}
