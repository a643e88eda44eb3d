//! `kaon java-driver`: writes the jar that lets a Java framework for Mesos run without libmesos.

use std::path::PathBuf;

use bpaf::Bpaf;

use crate::failure::{Failure, status};

pub const EXAMPLES: &str =
    "Put the jar before Mesos's own on the class path, as with spark-submit --driver-class-path FILE";

#[derive(Bpaf)]
pub struct JavaDriverArgs {
    /// The file to write, such as kaon-driver.jar
    #[bpaf(positional("FILE"))]
    file: PathBuf,
}

pub fn write(JavaDriverArgs { file }: JavaDriverArgs) -> Result<u8, Failure> {
    std::fs::write(&file, kaon_java_driver::JAR).map_err(|error| {
        Failure::usage(format!("can't write {}: {error}", file.display()))
            .hint("name a file in a directory that you can write in")
    })?;
    Ok(status::SUCCESS)
}
