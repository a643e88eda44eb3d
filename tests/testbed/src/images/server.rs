//! Debian's `docker-registry`, on loopback.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use kaon_image::Digest;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Image;

/// A running registry, which is killed when this is dropped. Where a package is missing, the constructors
/// [skip](crate::skip) the test and give `None`.
pub struct Server {
    process: Child,
    host: String,
    dir: TempDir,
    authorization: Option<String>,
}

impl Server {
    /// Starts a registry that anyone may use.
    pub fn open() -> Option<Server> {
        Server::with_config(|_, _| ())
    }

    /// Starts a registry with basic authentication. [`Server::auth_file`] holds the password.
    pub fn with_password(user: &str, password: &str) -> Option<Server> {
        let Ok(hashed) = Command::new("htpasswd").args(["-nbBC", "4", user, password]).output() else {
            crate::skip("Debian's apache2-utils");
            return None;
        };
        let mut server = Server::with_config(|config, dir| {
            fs::write(dir.join("htpasswd"), hashed.stdout).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": dir.join("htpasswd")}});
        })?;
        server.log_in(user, password);
        server.push_with(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))));
        Some(server)
    }

    /// Starts a registry after `edit` has changed its configuration. `edit` also gets a directory for files.
    pub fn with_config(edit: impl FnOnce(&mut Value, &Path)) -> Option<Server> {
        let dir = tempfile::tempdir().unwrap();
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "info"},
            "storage": {"filesystem": {"rootdirectory": dir.path().join("data")}},
            "http": {"secret": "test"},
        });
        edit(&mut config, dir.path());
        fs::write(dir.path().join("auth.json"), "{}").unwrap();
        let mut log = String::new();
        // Another process may take the port between its choice and its use.
        for _ in 0..5 {
            let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
            config["http"]["addr"] = json!(host);
            fs::write(dir.path().join("config.yml"), config.to_string()).unwrap();
            let started = (Command::new("docker-registry").arg("serve").arg(dir.path().join("config.yml")))
                .stdin(Stdio::null())
                .stdout(File::create(dir.path().join("requests")).unwrap())
                .stderr(Stdio::piped())
                .spawn();
            let Ok(mut process) = started else {
                crate::skip("Debian's docker-registry");
                return None;
            };
            let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
            if lines.by_ref().inspect(|line| log.push_str(line)).any(|line| line.contains("listening on")) {
                std::thread::spawn(move || lines.for_each(drop));
                return Some(Server { process, host, dir, authorization: None });
            }
            process.wait().unwrap();
        }
        panic!("docker-registry doesn't start: {log}");
    }

    /// Its address, as an image's name starts with it.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// A Docker `config.json`, which holds no credentials until [`Server::log_in`].
    pub fn auth_file(&self) -> PathBuf {
        self.dir.path().join("auth.json")
    }

    /// Puts credentials for this registry in [`Server::auth_file`].
    pub fn log_in(&self, user: &str, password: &str) {
        let auths =
            json!({"auths": {&self.host: {"auth": BASE64_STANDARD.encode(format!("{user}:{password}"))}}});
        fs::write(self.auth_file(), auths.to_string()).unwrap();
    }

    /// Sets the `Authorization` header of pushes.
    pub fn push_with(&mut self, authorization: String) {
        self.authorization = Some(authorization);
    }

    /// The access log. A request appears just after its answer.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.dir.path().join("requests")).unwrap()
    }

    /// The file in which the registry keeps a blob or a manifest.
    pub fn blob_file(&self, digest: &Digest) -> PathBuf {
        let hex = digest.hex();
        self.dir.path().join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Pushes an image as `name`, such as `app:1`, and gives the name to pull it by.
    pub fn push(&self, name: &str, image: &Image) -> String {
        let packed = image.pack();
        let uploads = format!("http://{}/v2/{}/blobs/uploads/", self.host, split(name).0);
        for (digest, content) in &packed.blobs {
            let started = self.send("POST", &uploads, "application/octet-stream", b"");
            let url = format!("{}&digest={digest}", started.headers()["location"].to_str().unwrap());
            self.send("PUT", &url, "application/octet-stream", content);
        }
        self.push_document(name, &packed.document)
    }

    /// Pushes an index of images for several platforms, and gives the name to pull it by.
    pub fn push_index(&self, name: &str, images: &[Image]) -> String {
        let push = |image: &Image| {
            self.push(&format!("{}:{}", split(name).0, image.id().hex()), image);
            image.pack().descriptor
        };
        let manifests: Value = images.iter().map(push).collect();
        let media_type = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests});
        self.push_document(name, &index.to_string())
    }

    /// Pushes a manifest or an index whose parts are there already, and gives the name to pull it by.
    pub fn push_document(&self, name: &str, document: &str) -> String {
        let (repository, tag) = split(name);
        let parsed: Value = serde_json::from_str(document).unwrap();
        let url = format!("http://{}/v2/{repository}/manifests/{tag}", self.host);
        self.send("PUT", &url, parsed["mediaType"].as_str().unwrap(), document.as_bytes());
        format!("{}/{repository}:{tag}", self.host)
    }

    fn send(
        &self,
        method: &str,
        url: &str,
        media_type: &str,
        body: &[u8],
    ) -> ureq::http::Response<ureq::Body> {
        let mut request =
            ureq::http::Request::builder().method(method).uri(url).header("content-type", media_type);
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        agent.run(request.body(body).unwrap()).unwrap_or_else(|error| panic!("{method} {url}: {error}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn split(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, "latest"))
}
