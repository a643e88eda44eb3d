//! `kaon usage`: the cpu time that was leased.

use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::work::{UsageKey, UsageRow, Work};
use kaon_client::{Stream, json};

use crate::cluster::connect::{ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::Sink;
use crate::output::table;

#[derive(Bpaf)]
pub struct UsageArgs {
    /// Begin with the day, in UTC, that was this long ago, such as 7d [default: the oldest that is kept]
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    since: Option<Duration>,
    /// Sum by user, agent or day [default: user]
    #[bpaf(long, argument("KEY"), fallback(UsageKey::User))]
    by: UsageKey,
    /// Count only this user's work
    #[bpaf(long, argument::<String>("NAME"), parse(values::agent_name), optional)]
    user: Option<String>,
    #[bpaf(external(cluster_flags))]
    common: ClusterFlags,
}

pub fn run(UsageArgs { since, by, user, common }: UsageArgs, sink: &mut Sink) -> Result<u8, Failure> {
    if by == UsageKey::Agent && user.is_some() {
        return Err(Failure::usage("an agent's usage is kept for all users together")
            .hint("drop --user, or give --by day"));
    }
    let rows = Work::from(common.connect("usage")?).usage(by, since, user.as_deref())?;
    let row = |UsageRow { key, cpu_us }: &UsageRow| {
        let seconds = *cpu_us as f64 / 1e6;
        vec![key.clone(), format!("{seconds:.1}"), format!("{:.2}", seconds / 3600.0)]
    };
    let text = match common.json {
        true => rows.iter().map(|row| format!("{}\n", json::usage(by, row))).collect(),
        false => table::text(&[&by.word().to_uppercase(), "CPU SECONDS", "CPU HOURS"], rows.iter().map(row)),
    };
    sink.write(Stream::Stdout, text.as_bytes()).map(|()| status::SUCCESS)
}
