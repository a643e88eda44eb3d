//! A user who holds one of a cluster's tokens.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use kaon_client::{Client, Options};
use kaon_runtime::Access;

/// A user of any role.
pub struct TestUser {
    /// Their access file.
    pub access: PathBuf,
    pub(crate) program: PathBuf,
}

impl TestUser {
    /// The content of their access file.
    pub fn load_access(&self) -> Access {
        Access::load(&self.access).expect("kaon wrote it")
    }

    /// `kaon` with these arguments, and their token.
    pub fn kaon(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).env("KAON_ACCESS", &self.access).stdin(Stdio::null());
        command
    }

    /// A client from the Rust library.
    pub fn client(&self) -> Client {
        let mut options = Options::default();
        options.access = Some(self.access.clone());
        Client::connect(&options).expect("the master answers")
    }
}
