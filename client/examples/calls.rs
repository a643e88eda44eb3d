//! Counts primes on a cluster. The program is its own executor, so it must be at the same path on every agent.
//!
//! With `kaon` on the `PATH`: `cargo run --package kaon-client --example calls`

use std::error::Error;

use kaon_client::{Client, Job, Options, executor};

const BLOCK: u32 = 1000;

fn count_primes(input: Vec<u8>) -> Result<[u8; 4], Box<dyn Error>> {
    let first = u32::from_le_bytes(input[..].try_into()?);
    let is_prime = |&number: &u32| number > 1 && (2..=number.isqrt()).all(|factor| number % factor != 0);
    Ok(((first..first + BLOCK).filter(is_prime).count() as u32).to_le_bytes())
}

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().any(|word| word == "--executor") {
        return Ok(executor::serve(count_primes)?);
    }
    let job = Job::new([std::env::current_exe()?, "--executor".into()]);
    let pool = Client::connect(&Options::default())?.into_pool(&job)?;

    // All calls start at once, and a plain thread waits for them.
    let calls: Vec<_> = (0..100).map(|block| pool.call((block * BLOCK).to_le_bytes())).collect();
    let mut primes = 0;
    for call in calls {
        primes += u32::from_le_bytes(call.wait()?[..].try_into()?);
    }
    println!("there are {primes} primes below 100,000");

    // A call is also a future, for any runtime.
    let value = futures_lite::future::block_on(async { pool.call(0u32.to_le_bytes()).await })?;
    println!("and {} below 1,000", u32::from_le_bytes(value[..].try_into()?));
    Ok(())
}
