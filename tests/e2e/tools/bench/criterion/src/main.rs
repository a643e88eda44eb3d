//! Two benchmarks that sleep. The variable `NAP` has the second one's milliseconds.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion};

fn main() {
    let moment = Duration::from_millis(1);
    let quick = Criterion::default().sample_size(10).nresamples(1001).warm_up_time(moment).measurement_time(moment);
    let mut criterion = quick.configure_from_args();
    criterion.bench_function("first", |bencher| bencher.iter(|| std::thread::sleep(moment)));
    let nap = moment * std::env::var("NAP").map_or(1, |nap| nap.parse().unwrap());
    let mut group = criterion.benchmark_group("naps");
    group.bench_function(BenchmarkId::new("a: b", 7), |bencher| bencher.iter(|| std::thread::sleep(nap)));
    group.finish();
}
