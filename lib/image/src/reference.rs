//! Image names, in the grammar of Docker and the OCI distribution specification.

use std::net::Ipv6Addr;

use crate::error::quoted;
use crate::{Digest, ImageError};

const MOST_NAME_BYTES: usize = 255;
const MOST_TAG_BYTES: usize = 128;
pub(crate) const DOCKER_HUB: &str = "docker.io";

/// Checks an image's name, and adds `:latest` if it has neither tag nor digest.
pub fn canonical_name(name: &str) -> Result<String, ImageError> {
    let reference = Reference::parse(name)?;
    let tag = reference.tag.map(|tag| format!(":{tag}")).unwrap_or_default();
    let digest = reference.digest.map(|digest| format!("@{digest}")).unwrap_or_default();
    Ok(format!("{}{tag}{digest}", name.split_at(reference.name_bytes).0))
}

/// A name with Docker's defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Reference {
    pub host: String,
    pub repository: String,
    /// Absent only beside a digest.
    pub tag: Option<String>,
    pub digest: Option<Digest>,
    name_bytes: usize,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Reference, ImageError> {
        let bad = |why| ImageError::BadName { name: quoted(text), why };
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (
                rest,
                Some(digest.parse().map_err(|_| bad("a digest is sha256: and 64 hexadecimal digits"))?),
            ),
            None => (text, None),
        };
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (rest, digest.is_none().then_some("latest")),
        };
        let (host, path) = match name.split_once('/') {
            Some((host, path)) if host == "localhost" || host.contains(['.', ':']) => (host, path),
            _ => (DOCKER_HUB, name),
        };
        if name.len() > MOST_NAME_BYTES {
            return Err(bad("it is over 255 characters"));
        } else if name.contains("://") {
            return Err(bad("it has no http:// or https:// before it"));
        } else if !is_host(host) {
            return Err(bad("its host or port is not valid"));
        } else if !path.split('/').all(is_path_part) {
            return Err(bad("a path has lower-case letters and digits, with . _ - or / between them"));
        } else if !tag.is_none_or(is_tag) {
            return Err(bad(
                "a tag has up to 128 letters, digits and _ . -, and starts with neither . nor -",
            ));
        }
        let host = normal_host(host);
        let official = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{official}{path}");
        Ok(Reference { host, repository, tag: tag.map(str::to_owned), digest, name_bytes: name.len() })
    }

    pub fn names_the_same_as(&self, other: &Reference) -> bool {
        (&self.host, &self.repository, &self.tag) == (&other.host, &other.repository, &other.tag)
    }
}

pub(crate) fn normal_host(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if host == "index.docker.io" || host == "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host,
    }
}

fn is_host(text: &str) -> bool {
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok();
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let host = text.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(text, |(host, _)| host);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

fn is_path_part(part: &str) -> bool {
    let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(is_separator)
}

fn is_tag(tag: &str) -> bool {
    (1..=MOST_TAG_BYTES).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_gets_a_tag_and_no_registry() {
        let pinned = format!("a/b@{}", Digest::of(b""));
        for (name, canonical) in [
            ("app", "app:latest"),
            ("app:1.0", "app:1.0"),
            ("localhost:5000/a__b/c--d", "localhost:5000/a__b/c--d:latest"),
            ("[::1]:5000/app:V_1", "[::1]:5000/app:V_1"),
            (&pinned, &pinned),
        ] {
            assert_eq!(canonical_name(name).unwrap(), canonical);
        }
    }

    #[test]
    fn what_is_no_name_is_refused() {
        for name in ["", "App", "a:", "../a", "/a", "a//b", "a b", "a@sha256:0", "h:99999/a", "a:-x", "a..b"]
        {
            assert!(canonical_name(name).unwrap_err().is_bad_input(), "{name}");
        }
    }

    #[test]
    fn a_name_without_a_host_means_docker_hub() {
        for (name, host, repository) in [
            ("debian", "docker.io", "library/debian"),
            ("index.docker.io/debian", "docker.io", "library/debian"),
            ("user/app", "docker.io", "user/app"),
            ("Example.test/app", "example.test", "app"),
        ] {
            let reference = Reference::parse(name).unwrap();
            assert_eq!((&*reference.host, &*reference.repository), (host, repository));
        }
    }

    proptest! {
        #[test]
        fn a_canonical_name_stays_as_it_is(name in "[a-c1A./:_@\\[\\]é-]{0,10}") {
            if let Ok(canonical) = canonical_name(&name) {
                prop_assert_eq!(canonical_name(&canonical).unwrap(), canonical);
            }
        }
    }
}
