//! Which images this host can run.

use std::fmt;

use serde::Deserialize;

use crate::ImageFault;
use crate::error::listed;

/// This host's architecture, by Go's name for it, as images have it.
pub const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"x86" => "386",
    b"aarch64" => "arm64",
    b"powerpc64" => "ppc64le",
    b"loongarch64" => "loong64",
    _ => std::env::consts::ARCH,
};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

/// What a variant needs beyond its architecture's first processors, the least first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PlatformChoice {
    #[default]
    Baseline,
    /// As in `amd64/v3` or `arm64/v8.2`.
    Level((u32, u32)),
    Unknown,
}

impl Platform {
    /// The fault of an image that is only for the `offered` platforms.
    pub fn lacking<'a>(offered: impl IntoIterator<Item = &'a Platform>) -> ImageFault {
        let offered = listed(offered.into_iter().map(Platform::to_string));
        ImageFault::NoPlatform { wanted: format!("linux/{ARCHITECTURE}"), offered }
    }

    /// An image that doesn't say what it is for gets the benefit of the doubt.
    pub fn runs_here(&self) -> bool {
        ["", "linux"].contains(&&*self.os)
            && ["", ARCHITECTURE, std::env::consts::ARCH].contains(&&*self.architecture)
    }

    pub fn demand(&self) -> PlatformChoice {
        let level = match self.variant.as_deref() {
            None | Some("" | "v1" | "v8" | "v8.0") => return PlatformChoice::Baseline,
            Some(variant) => variant.trim_start_matches(char::is_alphabetic),
        };
        let (major, minor) = level.split_once('.').unwrap_or((level, "0"));
        major.parse().ok().zip(minor.parse().ok()).map_or(PlatformChoice::Unknown, PlatformChoice::Level)
    }

    /// BuildKit marks attestations so.
    pub fn is_unknown(&self) -> bool {
        self.os == "unknown"
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = self.variant.as_ref().map(|variant| format!("/{variant}")).unwrap_or_default();
        write!(out, "{}/{}{variant}", self.os, self.architecture)
    }
}
