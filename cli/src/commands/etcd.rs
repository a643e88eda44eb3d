//! `kaon etcd`: imports a master's state into etcd, and backs it up from there.

use std::path::{Path, PathBuf};

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_master::{CopiedBytes, EtcdConfig, ServeError};

use crate::daemon::etcd::{EtcdFlags, etcd_flags};
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

#[derive(Bpaf)]
pub enum EtcdCommand {
    /// Copy a stopped master's state directory, or a backup, into etcd
    #[bpaf(command)]
    Import(#[bpaf(external(copy_args))] CopyArgs),
    /// Copy a cluster's state from etcd into a new directory; the cluster may be running
    #[bpaf(command)]
    Backup(#[bpaf(external(copy_args))] CopyArgs),
}

#[derive(Bpaf)]
pub struct CopyArgs {
    #[bpaf(external(etcd_flags))]
    etcd: EtcdFlags,
    /// Print what was copied as JSON
    #[bpaf(long)]
    json: bool,
    /// The state directory to import, or the new directory to back up into
    #[bpaf(positional("DIR"))]
    dir: PathBuf,
}

pub fn run(command: EtcdCommand, sink: &mut Sink) -> Result<u8, Failure> {
    type CopyFn = fn(&Path, &EtcdConfig) -> Result<CopiedBytes, ServeError>;
    let (CopyArgs { etcd, json, dir }, copy, next): (_, CopyFn, _) = match command {
        EtcdCommand::Import(it) => {
            (it, kaon_master::import, "start the masters with the same flags for etcd")
        }
        EtcdCommand::Backup(it) => {
            (it, kaon_master::back_up, "it holds the cluster's secrets, and no images or sent files")
        }
    };
    let etcd = etcd.config(None)?.ok_or_else(|| {
        Failure::usage("no etcd is named")
            .hint("name its members, as in --etcd http://etcd-1:2379,http://etcd-2:2379")
    })?;
    let CopiedBytes { row_bytes, output_bytes, output_bytes_left } =
        copy(&dir, &etcd).map_err(crate::commands::master::failure)?;
    let [rows, output, left] = [row_bytes, output_bytes, output_bytes_left].map(ByteSize);
    sink.say(&format!("copied {rows} of jobs, services and tokens, and {output} of output; {next}"))?;
    if output_bytes_left > 0 {
        sink.say(&format!(
            "the oldest {left} of output stays behind, since output gets a quarter of etcd's quota"
        ))?;
    }
    if json {
        let line = serde_json::json!({"row_bytes": row_bytes, "output_bytes": output_bytes, "output_bytes_left": output_bytes_left});
        sink.write(kaon_client::Stream::Stdout, format!("{line}\n").as_bytes())?;
    }
    Ok(status::SUCCESS)
}
