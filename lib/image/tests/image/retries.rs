//! Registries that fail for a while, and what a cache spares them.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kaon_image::{Digest, Fetched};
use kaon_testbed::images::Image;

use crate::harness::{ImageFixture, fails_with, sample, text};
use crate::web::{header, reply, serve};

/// A registry with tokens, whose every tag is one image.
struct Mock {
    host: String,
    image: Arc<Mutex<Image>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `spoil` gets each request and its right answer, and gives what is sent.
    fn start(mut spoil: impl FnMut(&str, Vec<u8>) -> Vec<u8> + Send + 'static) -> Mock {
        let (image, requests) = (Arc::new(Mutex::new(sample("a"))), Arc::<Mutex<Vec<_>>>::default());
        let (its_image, its_requests) = (image.clone(), requests.clone());
        let host = serve(move |request| {
            its_requests.lock().unwrap().push(request.to_owned());
            spoil(request, answer(request, &its_image.lock().unwrap()))
        });
        Mock { host, image, requests }
    }

    fn fetch(&self, fixture: &ImageFixture, rest: &str) -> Result<Fetched, kaon_image::ImageError> {
        fixture
            .anonymous()
            .with_retry_time(Duration::from_secs(60))
            .fetch(&fixture.cache, &format!("{}/app{rest}", self.host))
    }

    /// The methods of the requests for manifests that had a token, since the last call.
    fn lookups(&self) -> Vec<String> {
        let requests = std::mem::take(&mut *self.requests.lock().unwrap());
        let lookups =
            requests.iter().filter(|it| it.contains("/manifests/") && header(it, "authorization").is_some());
        lookups.map(|it| it.split(' ').next().unwrap().into()).collect()
    }
}

fn answer(request: &str, image: &Image) -> Vec<u8> {
    let packed = image.pack();
    let offset =
        header(request, "range").map(|it| it["bytes=".len()..it.len() - 1].parse::<usize>().unwrap());
    match (packed.blobs.iter().find(|(id, _)| request.contains(&id.hex())), offset) {
        _ if request.starts_with("GET /token") => reply("200 OK", "", r#"{"token": "t"}"#),
        _ if header(request, "authorization").is_none() => {
            reply("401 Unauthorized", "www-authenticate: Bearer realm=\"/token\"\r\n", "")
        }
        (Some((_, content)), None) => reply("200 OK", "", content),
        (Some((_, content)), Some(at)) => {
            let range = format!("content-range: bytes {at}-{}/{}\r\n", content.len() - 1, content.len());
            reply("206 Partial Content", &range, &content[at..])
        }
        (None, _) => {
            let digest = format!("docker-content-digest: {}\r\n", Digest::of(packed.document.as_bytes()));
            reply("200 OK", &digest, if request.starts_with("HEAD") { "" } else { &packed.document })
        }
    }
}

/// Makes every tag old enough to be looked up again.
fn age_tags(fixture: &ImageFixture) {
    for path in fs::read_dir(fixture.path("cache/tags")).unwrap().map(|entry| entry.unwrap().path()) {
        let mut tag: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        tag["seen_us"] = 0.into();
        fs::write(path, tag.to_string()).unwrap();
    }
}

#[test]
fn every_kind_of_request_outlasts_every_kind_of_failure() {
    let failures: [fn(Vec<u8>) -> Vec<u8>; 6] = [
        |_| reply("503 Service Unavailable", "", ""),
        |_| reply("429 Too Many Requests", "retry-after: soon\r\n", ""),
        |_| reply("500 Internal Server Error", "", ""),
        |_| reply("504 Gateway Timeout", "", ""),
        |_| Vec::new(),
        |whole| whole[..whole.len() - 9].into(),
    ];
    let fetch_despite = |failure: fn(Vec<u8>) -> Vec<u8>| {
        let mut seen = Vec::new();
        let mock = Mock::start(move |request, whole| {
            let line = request.lines().next().unwrap().to_owned();
            let is_first = !seen.contains(&line);
            seen.push(line);
            if is_first { failure(whole) } else { whole }
        });
        assert_eq!(text(&mock.fetch(&ImageFixture::new(), ":1").unwrap().root, "own"), "a");
    };
    std::thread::scope(|scope| failures.map(|failure| scope.spawn(move || fetch_despite(failure))).map(drop));
}

#[test]
fn a_blob_that_breaks_off_goes_on_from_there_whether_or_not_ranges_are_honoured() {
    for honours_ranges in [true, false] {
        let mock = Mock::start(move |request, whole| match header(request, "range") {
            None if request.contains("/blobs/") => whole[..whole.len() - 9].into(),
            Some(_) if !honours_ranges => answer(&request.replace("range: ", "other: "), &sample("a")),
            _ => whole,
        });
        assert_eq!(text(&mock.fetch(&ImageFixture::new(), ":1").unwrap().root, "own"), "a");
        assert_eq!(mock.requests.lock().unwrap().iter().filter(|it| it.contains("range: ")).count(), 3);
    }
}

#[test]
fn a_retry_comes_no_sooner_than_the_registry_asks() {
    let dated = "date: Sun, 06 Nov 1994 08:49:37 GMT\r\nretry-after: Sun, 06 Nov 1994 08:49:38 GMT\r\n";
    for headers in ["retry-after: 1\r\n", dated] {
        let mut refused_at: Option<Instant> = None;
        let mock = Mock::start(move |_, whole| match refused_at {
            None => {
                refused_at = Some(Instant::now());
                reply("429 Too Many Requests", headers, "")
            }
            Some(time) if time.elapsed() < Duration::from_secs(1) => reply("404 Too Soon", "", ""),
            Some(_) => whole,
        });
        mock.fetch(&ImageFixture::new(), ":1").unwrap();
        assert_eq!(mock.lookups(), ["HEAD", "GET"]);
    }
}

#[test]
fn a_refusal_or_a_wait_of_hours_is_not_tried_again() {
    for (status, headers, words, requests) in [
        ("429 Too Many Requests", "retry-after: 21600\r\n", "try again in 21600 s", 1),
        ("404 Not Found", "", "has no manifest", 2),
        ("403 Forbidden", "", "denies access", 2),
    ] {
        let mock = Mock::start(move |_, _| reply(status, headers, ""));
        fails_with(mock.fetch(&ImageFixture::new(), ":1"), &[words]);
        assert_eq!(mock.requests.lock().unwrap().len(), requests);
    }
}

#[test]
fn a_cached_digest_is_not_looked_up_and_a_tag_only_by_head_until_it_moves() {
    let (fixture, mock) = (ImageFixture::new(), Mock::start(|_, whole| whole));
    let own = |rest: &str| text(&mock.fetch(&fixture, rest).unwrap().root, "own");
    assert_eq!((own(":1"), mock.lookups()), ("a".into(), vec!["HEAD".into(), "GET".into()]));
    age_tags(&fixture);
    let digest = Digest::of(sample("a").pack().document.as_bytes());
    assert_eq!([own(&format!("@{digest}")), own(&format!(":7@{digest}"))], ["a", "a"]);
    assert!(mock.requests.lock().unwrap().is_empty());
    assert_eq!([own(":1"), own(":1"), own(":same")], ["a", "a", "a"]);
    assert_eq!(mock.lookups(), ["HEAD", "HEAD"]);
    *mock.image.lock().unwrap() = sample("b");
    age_tags(&fixture);
    assert_eq!((own(":1"), mock.lookups()), ("b".into(), vec!["HEAD".into(), "GET".into()]));
}

#[test]
fn a_registry_without_head_is_asked_by_get_and_one_that_stays_away_leaves_the_copy() {
    let is_away = Arc::new(Mutex::new(false));
    let its_is_away = is_away.clone();
    let mock = Mock::start(move |request, whole| match *its_is_away.lock().unwrap() {
        true => reply("503 Service Unavailable", "retry-after: 3600\r\n", ""),
        false if request.starts_with("HEAD") => reply("405 Method Not Allowed", "", ""),
        false => whole,
    });
    let fixture = ImageFixture::new();
    assert!(mock.fetch(&fixture, ":1").unwrap().stale_because.is_none());
    age_tags(&fixture);
    *is_away.lock().unwrap() = true;
    assert!(mock.fetch(&fixture, ":1").unwrap().stale_because.unwrap().to_string().contains("503"));
}
