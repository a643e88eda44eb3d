//! What the commands that ask the master's store share: their flags, and their line to it.

use std::path::PathBuf;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::{Error, Line, Options, Pause};

use crate::failure::Failure;
use crate::output::sink;

/// How long a command that waits or follows waits for a master that has gone.
pub const LONG_PATIENCE: Duration = Duration::from_secs(3600);
/// An absence of the master that is worth a word.
const NOTABLE_ABSENCE: Duration = Duration::from_secs(1);

#[derive(Bpaf)]
pub struct Common {
    /// The cluster's access file [default: $KAON_ACCESS, else the one in the default state directory]
    #[bpaf(long, argument("FILE"))]
    pub access: Option<PathBuf>,
    /// Print JSON, an object to a line
    #[bpaf(long)]
    pub json: bool,
}

impl Common {
    pub fn options(&self) -> Result<Options, Failure> {
        options(self.access.clone(), false)
    }

    pub fn connect(&self, what: &str) -> Result<Line, Failure> {
        connect(&self.options()?, what)
    }
}

/// `what` is the thing that can't do with an embedded cluster.
pub fn connect(options: &Options, what: &str) -> Result<Line, Failure> {
    let line = Line::connect(options).map_err(|error| match error {
        Error::NoCluster => Failure::cluster(format!(
            "no cluster is configured, and {what} needs a master to keep it"
        ))
        .hint("start `kaon master` and `kaon agent`, or name an access file with --access or KAON_ACCESS"),
        Error::Unreachable { ref cause, .. } if cause.is_refusal() => {
            Failure::cluster(error).hint(Error::CURE_FOR_REFUSAL)
        }
        Error::Unreachable { .. } => {
            Failure::cluster(error).hint("start its master, or use `kaon run --local`")
        }
        other => other.into(),
    })?;
    Ok(telling_of_absence(line))
}

/// What `--access` and `--local` say.
pub fn options(access: Option<PathBuf>, local: bool) -> Result<Options, Failure> {
    if local && access.is_some() {
        return Err(Failure::usage("--local and --access name two clusters").hint("give one"));
    }
    let mut options = Options::default();
    (options.access, options.local, options.program) = (access, local, Some("/proc/self/exe".into()));
    Ok(options)
}

pub fn telling_of_absence(mut line: Line) -> Line {
    let mut was_away = Duration::MAX;
    line.on_pause(move |pause| {
        if let Pause::Redialing(away) = pause
            && (std::mem::replace(&mut was_away, away)..away).contains(&NOTABLE_ABSENCE)
        {
            sink::warn("lost the master, and waits for it to come back");
        }
        true
    });
    line
}
