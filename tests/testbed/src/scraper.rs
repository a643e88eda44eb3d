//! Reads a daemon's HTTP pages over one connection, as a monitor does.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

/// A connection to an HTTP port.
pub struct Scraper {
    stream: BufReader<TcpStream>,
    token: String,
    body: Vec<u8>,
}

impl Scraper {
    /// Connects, to show this token with each request.
    pub fn new(address: &str, token: &str) -> Self {
        let stream = TcpStream::connect(address).expect("the daemon listens");
        Self { stream: BufReader::new(stream), token: token.into(), body: Vec::new() }
    }

    /// The status and the body.
    pub fn get(&mut self, path: &str) -> (u16, &[u8]) {
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: kaon\r\nAuthorization: Bearer {}\r\n\r\n", self.token);
        self.stream.get_mut().write_all(request.as_bytes()).expect("the connection is open");
        let head = Vec::from_iter(
            self.stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
        );
        let length =
            head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        self.body.resize(length.expect("an answer has a length"), 0);
        self.stream.read_exact(&mut self.body).expect("the body is whole");
        (head[0][9..12].parse().expect("an answer has a status"), &self.body)
    }

    /// Waits for more than was asked for, and says whether the connection's end came instead.
    pub fn is_closed(&mut self) -> bool {
        self.stream.get_ref().set_read_timeout(Some(crate::WAIT_LIMIT)).expect("it is not zero");
        matches!(self.stream.read(&mut [0]), Ok(0))
    }
}
