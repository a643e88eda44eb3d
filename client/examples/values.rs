//! Adds vectors in a tree without fetching them, and keeps a running total in an actor.
//!
//! With `kaon` on the `PATH`: `cargo run --package kaon-client --example values`

use std::error::Error;

use kaon_client::executor::{Executor, ValuesAnswer};
use kaon_client::{Client, Job, Options};

const LENGTH: usize = 1 << 20;

fn serve() -> Result<(), Box<dyn Error>> {
    let (mut executor, mut total) = (Executor::connect()?, 0u64);
    while let Some(input) = executor.next_call()? {
        let value: Vec<u8> = match (&input[..], &executor.take_arguments()[..]) {
            ([b'=', number], []) => vec![*number; LENGTH],
            (b"add", [left, right]) => left.iter().zip(right.iter()).map(|(a, b)| a + b).collect(),
            (b"total", vectors) => {
                total += vectors.iter().flat_map(|it| it.iter()).map(|&it| u64::from(it)).sum::<u64>();
                total.to_string().into()
            }
            _ => return Err("an unknown call".into()),
        };
        executor.answer_values(ValuesAnswer { values: &[&[&value]], ..ValuesAnswer::default() })?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().any(|word| word == "--executor") {
        return serve();
    }
    let job = Job::new([std::env::current_exe()?, "--executor".into()]);
    let pool = Client::connect(&Options::default())?.into_pool(&job)?;

    let mut level = (0..8).map(|number| pool.submit([b'=', number], &[])).collect::<Result<Vec<_>, _>>()?;
    while level.len() > 1 {
        level = level
            .chunks(2)
            .map(|pair| pool.submit("add", &[&pair[0], &pair[1]]))
            .collect::<Result<_, _>>()?;
    }
    let actor = pool.actor("total", &[])?;
    let total = actor.call("total", &[&level[0]])?.get()?;
    println!("the total is {}", str::from_utf8(&total)?);
    Ok(())
}
