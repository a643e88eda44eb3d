//! Puts a command's files in its sandbox. This runs there, as a process of the task's account, so it reaches nothing
//! that the task couldn't.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use kaon_mesos::Uri;
use kaon_schema::{Report, Template, Word};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

/// The argument that makes this program a fetcher.
pub const SUBCOMMAND: &str = "internal-fetch";
/// It holds the list, in JSON. An argument would show a URL's secrets to every account.
const VARIABLE: &str = "KAON_FETCH";
const TARS: [&str; 7] = [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz"];

/// What fetches for a command. Its errors come in its report.
pub(crate) fn template(uris: &[Uri], command: &Template) -> Template {
    Template {
        argv: ["/proc/self/exe", SUBCOMMAND].map(Word::literal).into(),
        env: vec![Word::literal(format!("{VARIABLE}={}", kaon_mesos::raw(&uris)))],
        sandbox: command.sandbox.clone(),
        stdout_path: command.stdout_path.clone(),
        revocable: command.revocable,
        ..Template::default()
    }
}

pub(crate) fn failure(report: &Report) -> String {
    let stderr = String::from_utf8_lossy(&report.stderr);
    format!(
        "{:.1000}",
        if stderr.is_empty() {
            report.sentence()
        } else {
            stderr.trim().trim_start_matches("error: ").into()
        }
    )
}

/// Fetches into the working directory. The error is for the framework.
pub fn run() -> Result<(), String> {
    let uris = std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str::<Vec<Uri>>(&text).ok());
    fetch_all(&uris.ok_or("only an agent can start it")?)
}

pub(crate) fn fetch_all(uris: &[Uri]) -> Result<(), String> {
    // Otherwise root's `tar` would make device nodes, which a container could then open. No other account has it.
    let _ = remove_capability_from_bounding_set(CapabilitySet::MKNOD);
    uris.iter().try_for_each(|uri| {
        let shown = without_secrets(&uri.value);
        fetch(uri, uri.file_name()?).map_err(|cause| format!("can't fetch {shown:.300}: {cause}"))
    })
}

/// Every user may see why a task has failed.
fn without_secrets(url: &str) -> String {
    let url = url.split('?').next().unwrap_or_default();
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

/// An archive may have put a link on the way, which must not give a container the host's files.
pub(crate) fn make_parents(path: &Path) -> io::Result<()> {
    let (sandbox, path) = (std::env::current_dir()?, Path::new(".").join(path));
    let nearest = path.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(Path::new("."));
    if !nearest.canonicalize()?.starts_with(sandbox) {
        return Err(io::Error::other("a link there leads out of the sandbox"));
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn fetch(uri: &Uri, name: &str) -> io::Result<()> {
    let path = Path::new(".").join(name);
    make_parents(&path)?;
    match uri.path() {
        Some(source) => fs::copy(source, &path)?,
        None => io::copy(&mut kaon_image::download(&uri.value)?, &mut File::create(&path)?)?,
    };
    let (program, flags): (_, &[_]) = match name {
        _ if uri.executable == Some(true) => return fs::set_permissions(path, Permissions::from_mode(0o755)),
        _ if uri.extract == Some(false) => return Ok(()),
        _ if TARS.iter().any(|end| name.ends_with(end)) => ("tar", &["--no-same-owner", "-xf"]),
        _ if name.ends_with(".zip") => ("unzip", &["-oq"]),
        _ if name.ends_with(".gz") => ("gzip", &["-dkf"]),
        _ => return Ok(()),
    };
    let output = Command::new(program).args(flags).arg(path).output();
    let output = output
        .map_err(|error| io::Error::other(format!("the agent needs {program} to unpack it: {error}")))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("{program} says: {:.500}", stderr.trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_without_its_password_and_its_query() {
        assert_eq!(without_secrets("https://ci:p@ss@host:8/a@1.tgz?key=2"), "https://host:8/a@1.tgz");
        assert_eq!(without_secrets("/srv/a@1.tgz"), "/srv/a@1.tgz");
    }
}
