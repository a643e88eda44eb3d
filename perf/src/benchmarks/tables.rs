//! How long a large table takes to become a stored job.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use kaon_testbed::Cluster;
use tempfile::NamedTempFile;

use crate::Settings;
use crate::measure::{Subject, interleave, time};
use crate::report::{BenchmarkReport, Bound, Unit};

fn table(rows: u64) -> Result<NamedTempFile> {
    let mut file = BufWriter::new(NamedTempFile::new()?);
    writeln!(file, "sample,path,rate")?;
    for row in 0..rows {
        writeln!(file, "s{row},\"data/run {}, lane {}.fq\",0.{}", row / 8, row % 8, row % 1000)?;
    }
    Ok(file.into_inner().map_err(|error| error.into_error())?)
}

pub fn submit(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (small, large) = (table(100_000)?, table(1_000_000)?);
    // Each has a new master with no agent, so that no earlier job is stored or runs meanwhile.
    let acknowledge = |table: &NamedTempFile| {
        let cluster = Cluster::start(&settings.kaon, &[]);
        let mut command = cluster.kaon(&["submit", "--csv"]);
        command.arg(table.path()).args(["--", "echo", "{sample}", "{path/.}", "{rate}"]);
        let took = time(|| {
            let ran = command.output()?;
            ensure!(ran.status.success(), "the submission failed:\n{}", String::from_utf8_lossy(&ran.stderr));
            Ok(())
        });
        Ok(vec![took?])
    };
    let subjects = vec![
        Subject::new("100,000 rows", || acknowledge(&small)),
        Subject::new("1,000,000 rows", || acknowledge(&large)),
    ];
    let found = interleave(settings.rounds.div_ceil(2), subjects, report)?;
    report.estimate_target("1,000,000 rows", Unit::Nanoseconds, found[1].1.median(), Bound::AtMost(2e9));
    report.ratio_target("1,000,000 / 100,000", found[1].1.ratio_to(&found[0].1), Bound::AtMost(12.0));
    Ok(())
}
