//! The jar that lets a Java framework run without libmesos.
//!
//! Mesos's own jar has two drivers whose methods are native. This jar has classes of the same names, which speak the v1
//! API instead, and so must come first on the class path. It is checked in, so that building kaon needs no Java.
//! `generate` writes it from `java/`.

/// The jar's content.
pub const JAR: &[u8] = include_bytes!("../driver.jar");

#[cfg(test)]
mod tests {
    /// The jar has its sources, uncompressed.
    #[test]
    fn the_jar_was_made_from_these_sources() {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/java/org/apache/mesos")).unwrap()
        {
            let path = file.unwrap().path();
            let source = std::fs::read(&path).unwrap();
            let is_in_jar = super::JAR.windows(source.len()).any(|it| it == source);
            assert!(is_in_jar, "{} has changed; run compat/java-driver/generate", path.display());
        }
    }
}
