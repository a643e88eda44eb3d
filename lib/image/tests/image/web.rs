//! A small HTTP server on loopback, for the parts that `docker-registry` doesn't play.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

/// Answers each request, which `answer` gets as text, until the process ends. Gives the host and port.
pub fn serve(answer: impl FnMut(&str) -> Vec<u8> + Send + 'static) -> String {
    listen(answer, drop)
}

/// Like [`serve`], but it falls silent after each answer and never hangs up.
pub fn serve_and_stall(answer: impl FnMut(&str) -> Vec<u8> + Send + 'static) -> String {
    listen(answer, std::mem::forget)
}

fn listen(mut answer: impl FnMut(&str) -> Vec<u8> + Send + 'static, end: fn(TcpStream)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let reply = read(&stream).map_or_else(|| reply("400 Bad Request", "", ""), |text| answer(&text));
            let _ = stream.write_all(&reply);
            end(stream);
        }
    });
    host
}

/// Each of `headers` ends in CR LF.
pub fn reply(status: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

pub fn header<'a>(request: &'a str, name: &str) -> Option<&'a str> {
    let mut headers = request.lines().filter_map(|line| line.split_once(": "));
    headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// `None` for the start of a TLS handshake.
fn read(stream: &TcpStream) -> Option<String> {
    let (mut reader, mut request) = (BufReader::new(stream), String::new());
    reader.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    while reader.read_line(&mut request).ok()? > 2 {}
    let length = header(&request, "content-length").map_or(0, |length| length.parse().unwrap());
    reader.take(length).read_to_string(&mut request).ok()?;
    Some(request)
}
