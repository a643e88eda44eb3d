//! Credentials from Docker's `config.json`. No error quotes the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use serde::Deserialize;

use crate::reference::{Reference, normal_host};
use crate::{ImageError, limits};

/// What the file has for one repository.
#[derive(Default)]
pub(super) struct RegistryCredentials {
    /// The value of an `Authorization` header.
    pub basic: Option<String>,
    /// An OAuth refresh token, which some registries give at `docker login`.
    pub identity_token: Option<String>,
    file: Option<PathBuf>,
    uses_helper: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AuthFile {
    auths: Option<BTreeMap<String, AuthEntry>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl RegistryCredentials {
    pub fn load(given: Option<&Path>, reference: &Reference) -> Result<RegistryCredentials, ImageError> {
        let Some(path) = given.map(PathBuf::from).or_else(default_file) else {
            return Ok(RegistryCredentials::default());
        };
        let mut text = Vec::new();
        let read = File::open(&path).and_then(|file| {
            let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
            decoder.strip_bom(true).build(file).take(limits::DOCUMENT_BYTES.max).read_to_end(&mut text)
        });
        let credentials = match read {
            Err(error) if error.kind() == ErrorKind::NotFound && given.is_none() => {
                Ok(RegistryCredentials::default())
            }
            Err(error) => Err(error.to_string()),
            Ok(_) => RegistryCredentials::parse(&text, reference),
        };
        match credentials {
            Ok(credentials) => Ok(RegistryCredentials { file: Some(path), ..credentials }),
            Err(why) => Err(ImageError::BadAuthFile { path, why }),
        }
    }

    fn parse(text: &[u8], reference: &Reference) -> Result<RegistryCredentials, String> {
        if text.trim_ascii().is_empty() {
            return Ok(RegistryCredentials::default());
        }
        let file: AuthFile = serde_json::from_slice(text).map_err(|error| {
            // Only an error about a value's type quotes the value.
            if !error.is_data() {
                return format!("it is not valid JSON: {error}");
            }
            let (line, column) = (error.line(), error.column());
            format!("line {line}, column {column}: it is not in the format of Docker's config.json")
        })?;
        let uses_helper = file.creds_store.is_some()
            || file.cred_helpers.iter().flatten().any(|(key, _)| match_length(key, reference).is_some());
        // Docker leaves an empty entry for a login that a helper keeps.
        let logins = file.auths.into_iter().flatten().filter(|(_, login)| *login != AuthEntry::default());
        let logins = logins.filter_map(|(key, login)| Some((match_length(&key, reference)?, login)));
        let login =
            logins.max_by_key(|(match_length, _)| *match_length).map(|(_, login)| login).unwrap_or_default();
        let pair = match (login.auth.trim().trim_end_matches('='), &*login.username) {
            ("", "") => None,
            ("", user) => Some(format!("{user}:{}", login.password).into_bytes()),
            (auth, _) => {
                let pair = BASE64_STANDARD_NO_PAD.decode(auth).ok().filter(|pair| pair.contains(&b':'));
                Some(pair.ok_or_else(|| {
                    format!("the auth for {} is not USER:PASSWORD in base64", reference.host)
                })?)
            }
        };
        Ok(RegistryCredentials {
            basic: pair.map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair))),
            identity_token: Some(login.identitytoken).filter(|token| !token.is_empty()),
            file: None,
            uses_helper,
        })
    }

    /// What to do about a refusal.
    pub fn hint(&self) -> String {
        let file = self.file.as_deref().unwrap_or(Path::new("an auth file")).display();
        if self.basic.is_some() || self.identity_token.is_some() {
            format!("check the name, and the credentials in {file}")
        } else if self.uses_helper {
            format!("kaon runs no credential helper; put the credentials under \"auths\" in {file}")
        } else {
            format!("check the name, or put credentials for this registry in {file}")
        }
    }
}

fn default_file() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let docker = || variable("DOCKER_CONFIG").or_else(|| Some(std::env::home_dir()?.join(".docker")));
    variable("REGISTRY_AUTH_FILE").or_else(|| Some(docker()?.join("config.json")))
}

/// How much of the repository's path a key names, if it applies. A key is a host, a URL whose path means
/// nothing, or a host and the start of a path.
fn match_length(key: &str, reference: &Reference) -> Option<usize> {
    let url = key.strip_prefix("https://").or(key.strip_prefix("http://"));
    let (host, path) = url.unwrap_or(key).split_once('/').unwrap_or((url.unwrap_or(key), ""));
    let path = if url.is_some() { "" } else { path.trim_end_matches('/') };
    let rest = reference.repository.strip_prefix(path)?;
    let applies = path.is_empty() || rest.is_empty() || rest.starts_with('/');
    (applies && normal_host(host) == reference.host).then_some(path.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_only_to_the_registry_that_they_are_for() {
        let text = br#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOng="},
            "https://a.test": {},
            "a.test": {"username": "all", "password": "x"},
            "a.test/team": {"username": "team", "password": "x"}
        }}"#;
        for (name, user) in [
            ("debian", Some("hub")),
            ("a.test/team/app", Some("team")),
            ("a.test/teamwork", Some("all")),
            ("a.test:5000/app", None),
            ("a.test.b.test/app", None),
        ] {
            let found = RegistryCredentials::parse(text, &Reference::parse(name).unwrap()).unwrap().basic;
            assert_eq!(
                found,
                user.map(|user| format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:x"))))
            );
        }
    }
}
