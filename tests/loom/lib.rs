//! Runs the rings under loom, which tries every order of events that Rust's memory model allows. That model is weaker
//! than x86's, and covers arm64.

#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../../runtime/src/shm/rings/mod.rs"]
mod rings;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread::spawn;
use rings::{CalleeEnd, CallerEnd, HEADER_WORDS, RingMonitor, Words};

/// An answer of one word is then the largest.
const RING_WORDS: usize = 16;

#[derive(Clone)]
struct ModelMemory(Arc<Vec<AtomicU64>>);

impl Words for ModelMemory {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.0[at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.0[at].store(value, order);
    }

    fn swap(&self, at: usize, value: u64) -> u64 {
        self.0[at].swap(value, Ordering::AcqRel)
    }

    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> Result<u64, u64> {
        self.0[at].compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

type Check = fn(CallerEnd<ModelMemory, Vec<u8>>, CalleeEnd<ModelMemory>, RingMonitor<ModelMemory>);

fn model(check: Check) {
    loom::model(move || {
        let memory =
            ModelMemory(Arc::new((0..HEADER_WORDS + 2 * RING_WORDS).map(|_| AtomicU64::new(0)).collect()));
        check(CallerEnd::new(memory.clone()), CalleeEnd::new(memory.clone()), RingMonitor::new(memory));
    });
}

fn claim(callee: &mut CalleeEnd<ModelMemory>) -> Option<(u64, Vec<u8>)> {
    let mut input = Vec::new();
    callee.claim(&mut input).expect("the caller is honest").map(|index| (index, input))
}

#[test]
fn a_call_and_its_answer_arrive_whole() {
    model(|mut caller, mut callee, _| {
        let executor = spawn(move || {
            if let Some((index, input)) = claim(&mut callee) {
                assert_eq!((index, &input[..]), (7, &b"input"[..]));
                callee.answer(1, 9, b"value");
            }
        });
        caller.push(7, b"input".to_vec());
        caller.publish();
        let check = |_, answer: rings::AnswerFrame| {
            assert_eq!((answer.kind, answer.run_ns, &answer.bytes[..]), (1, 9, &b"value"[..]))
        };
        caller.take_answers(check).unwrap();
        executor.join().unwrap();
    });
}

#[test]
fn an_executor_that_parks_sees_a_call_or_is_woken() {
    model(|mut caller, mut callee, _| {
        let executor = spawn(move || callee.park());
        caller.push(0, Vec::new());
        let is_woken = caller.publish();
        assert!(!executor.join().unwrap() || is_woken);
    });
}

#[test]
fn a_caller_that_sleeps_sees_an_answer_or_is_woken() {
    model(|mut caller, mut callee, _| {
        caller.push(0, Vec::new());
        caller.publish();
        claim(&mut callee).unwrap();
        let executor = spawn(move || callee.answer(0, 0, &[]));
        let has_seen = caller.arm(1);
        assert!(executor.join().unwrap() || has_seen);
    });
}

#[test]
fn a_call_either_runs_or_comes_back_even_if_another_is_written_over_it() {
    model(|mut caller, mut callee, _| {
        // The call after this one lies where the first did.
        let filler = vec![0; 8 * (RING_WORDS - 5)];
        caller.push(1, vec![1; 8]);
        caller.publish();
        let executor = spawn(move || claim(&mut callee));
        let has_come_back = !caller.take_back().is_empty();
        if has_come_back {
            caller.push(2, filler);
            caller.take_back();
            caller.push(3, vec![3; 8]);
            caller.publish();
        }
        match executor.join().unwrap() {
            Some((1, input)) => assert!(!has_come_back && input == [1; 8]),
            Some((3, input)) => assert_eq!(input, [3; 8]),
            Some((2, input)) => assert!(input.iter().all(|&byte| byte == 0)),
            other => assert!(has_come_back && other.is_none()),
        }
    });
}

#[test]
fn a_timeout_never_closes_the_ring_on_a_later_call() {
    model(|mut caller, mut callee, monitor| {
        for index in 0..2 {
            caller.push(index, Vec::new());
        }
        caller.publish();
        claim(&mut callee).unwrap();
        callee.set_running(0, 1);
        let executor = spawn(move || {
            callee.answer(0, 0, &[]);
            claim(&mut callee).inspect(|_| callee.set_running(0, 2)).is_some()
        });
        let is_killed =
            monitor.running().is_some_and(|call| call.since_ns == 1 && monitor.close_if_running(call));
        assert!(!(executor.join().unwrap() && is_killed));
    });
}
