//! Just enough HTTP for one request on each connection.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result};
use serde_json::Value;
use url::Url;

pub struct Request {
    pub method: String,
    pub url: Url,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn read(stream: &TcpStream) -> Result<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next().context("the request is empty")?;
        let mut words = first.split(' ');
        let method = words.next().context("the request has no method")?.to_owned();
        let url = Url::parse("http://localhost")?.join(words.next().context("the request has no path")?)?;
        let mut headers = BTreeMap::new();
        for line in lines {
            let (name, value) = line.split_once(':').context("a header has no value")?;
            headers.insert(name.to_lowercase(), value.trim().to_owned());
        }
        let mut body = vec![0; headers.get("content-length").map_or(Ok(0), |length| length.parse())?];
        reader.read_exact(&mut body)?;
        Ok(Self { method, url, headers, body })
    }

    /// Each value that the query gives this name.
    pub fn parameter(&self, name: &str) -> impl Iterator<Item = String> {
        self.url.query_pairs().filter(move |(key, _)| key == name).map(|(_, value)| value.into_owned())
    }
}

pub fn respond(mut stream: TcpStream, code: u16, body: &Value) -> Result<()> {
    let body = body.to_string();
    let response = format!("HTTP/1.1 {code} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    Ok(stream.write_all(response.as_bytes())?)
}

/// Answers a watch, in which nothing ever changes, until the client leaves.
pub fn hold_open(mut stream: TcpStream) -> Result<()> {
    stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
    io::copy(&mut stream, &mut io::sink())?;
    Ok(())
}

/// Has another server answer a GET.
pub fn pass_on(mut stream: TcpStream, request: &Request, mut server: TcpStream) -> Result<()> {
    let path = &request.url[url::Position::BeforePath..];
    write!(server, "GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
    io::copy(&mut server, &mut stream)?;
    Ok(())
}
