//! Runs the real master and agents under one seeded clock, network and disk, with faults, and checks their promises.
//! Only processes, the dialer and the clients are models. A direct client or a pool has the real dispatcher.

mod agent;
mod call_graph;
mod direct_client;
mod disk;
mod executor;
mod job_client;
mod launcher;
mod master;
mod net;
mod script;
mod service_client;
mod shard;
mod truth;
mod world;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use bpaf::Bpaf;

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
}

/// Simulates clusters with faults. It stops at the first broken promise, and names its seed.
#[derive(Bpaf)]
#[bpaf(options)]
struct SimSettings {
    /// The first seed
    #[bpaf(long, argument("N"), fallback(0), display_fallback)]
    from: u64,
    /// How many seeds to run
    #[bpaf(long, argument("N"), fallback(100_000), display_fallback)]
    seeds: u64,
    /// Print every message and fault
    #[bpaf(long)]
    trace: bool,
}

fn main() {
    let SimSettings { from, seeds, trace } = sim_settings().run();
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        eprintln!("{}", replay(SEED.get()));
        std::process::exit(1);
    }));
    let (next, events) = (AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for _ in 0..if trace { 1 } else { std::thread::available_parallelism().map_or(1, usize::from) } {
            scope.spawn(|| {
                while let Some(done) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&done| done < seeds)
                {
                    SEED.set(from + done);
                    events.fetch_add(world::simulate(from + done, trace).events, Ordering::Relaxed);
                }
            });
        }
    });
    println!("{seeds} seeds from {from}, {} events: no violation", events.into_inner());
}

fn replay(seed: u64) -> String {
    format!("replay it with: cargo run --package kaon-sim -- --from {seed} --seeds 1 --trace")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_promises_hold_under_faults() {
        for seed in 0..400 {
            assert!(std::panic::catch_unwind(|| world::simulate(seed, false)).is_ok(), "{}", replay(seed));
        }
    }

    #[test]
    fn every_kind_of_work_runs() {
        let seeds = Vec::from_iter((0..40).map(|seed| world::simulate(seed, false).starts));
        assert!((0..6).all(|kind| seeds.iter().any(|starts| starts[kind] > 0)), "{seeds:?}");
    }

    #[test]
    fn a_seed_replays_exactly() {
        let run = |seed| world::simulate(seed, false);
        assert!((0..20).all(|seed| run(seed) == run(seed) && run(seed) != run(seed + 1)));
    }
}
