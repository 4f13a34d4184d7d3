//! A registry of the tests' own, for what docker-registry doesn't do: tokens, redirects and failures.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::*;

struct Request {
    stream: TcpStream,
    /// In lower case.
    head: String,
    /// What a sound registry would send.
    body: Vec<u8>,
}

impl Request {
    fn is_for_large_layer(&self) -> bool {
        self.body.len() > 1 << 20
    }

    /// The `status` may be followed by headers. Only `sent` bytes of the body follow.
    fn reply_partly(&mut self, status: &str, body: &[u8], sent: usize) {
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        let _ = self.stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }

    fn reply(mut self, status: &str, body: &[u8]) {
        self.reply_partly(status, body, body.len());
    }

    fn succeed(self) {
        let body = self.body.clone();
        self.reply("200 OK", &body);
    }
}

/// Serves the layout `app` over plain HTTP, and returns the address.
fn serve(home: &Home, handle: impl Fn(Request) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let index: Value =
        serde_json::from_slice(&fs::read(home.path("app/index.json")).unwrap()).unwrap();
    let manifest = index["manifests"][0]["digest"].as_str().unwrap().to_owned();
    let blobs = home.path("app/blobs/sha256");
    let serve_one = Arc::new(move |mut stream: TcpStream| {
        let mut reader = BufReader::new(&stream);
        if !reader.fill_buf().unwrap().starts_with(b"GET ") {
            return drop(stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
        }
        let lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head = Vec::from_iter(lines).join("\n").to_lowercase();
        let path = head.split(' ').nth(1).unwrap().replace("latest", &manifest);
        let body = fs::read(blobs.join(path.rsplit(':').next().unwrap().replace('/', "_")));
        handle(Request { stream, head, body: body.unwrap_or_default() });
    });
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            let serve_one = serve_one.clone();
            thread::spawn(move || serve_one(stream));
        }
    });
    address
}

fn home_with_app() -> Home {
    let home = Home::new();
    home.make_image("app");
    home
}

#[test]
fn a_token_is_fetched_and_renewed_and_stays_with_the_registry() {
    let home = home_with_app();
    let storage = serve(&home, |request| match request.head.contains("authorization") {
        true => request.reply("400 Leaked", b""),
        false => request.succeed(),
    });
    let token = Arc::new(Mutex::new(0));
    let issued = token.clone();
    let token_server = serve(&home, move |request| {
        let wanted =
            ["scope=repository%3ateam%2fapp%3apull", "service=a%2cb", "authorization: basic dtpw"];
        if !wanted.iter().all(|part| request.head.contains(part)) {
            return request.reply("401 Unauthorized", b"");
        }
        request.reply(
            "200 OK",
            format!(r#"{{"access_token": "t{}"}}"#, issued.lock().unwrap()).as_bytes(),
        );
    });
    let address = serve(&home, move |request| {
        let mut token = token.lock().unwrap();
        if !request.head.contains(&format!("authorization: bearer t{token}")) {
            let challenge = format!(r#"Bearer realm="http://{token_server}/token",service="a,b""#);
            request.reply(&format!("401 Unauthorized\r\nWWW-Authenticate: {challenge}"), b"");
        } else if request.head.contains("/manifests/") {
            *token += 1;
            request.succeed();
        } else {
            let path = request.head.split(' ').nth(1).unwrap().to_owned();
            request
                .reply(&format!("307 Temporary Redirect\r\nLocation: http://{storage}{path}"), b"");
        }
    });
    fails(&mut home.image(&format!("pull {address}/team/app")), "log in with");
    // The login is `u:p`, for a part of the registry.
    home.sh(&format!(r#"mkdir containers; echo '{{"auths": {{"{address}/team": {{"auth": "dTpw"}}}}}}' > containers/auth.json"#));
    assert_eq!(home.in_root(&home.pull(&format!("{address}/team/app")), "cat name"), "app");
}

#[test]
fn a_busy_registry_is_asked_again_when_it_says() {
    let home = home_with_app();
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let address = serve(&home, move |request| {
        let mut times = seen.lock().unwrap();
        times.push(Instant::now());
        match times.len() {
            _ if request.head.contains("/limited/") => {
                request.reply("429 Slow\r\nRetry-After: 3600", b"")
            }
            _ if request.head.contains("/down/") => {
                let status = "503 Down\r\nRetry-After: Thu, 01 Jan 2015 00:00:00 GMT";
                request.reply(status, br#"{"errors": [{"message": "\u001b[2J"}]}"#)
            }
            1 => request.reply("429 Slow\r\nRetry-After: 2", b""),
            2 => drop(request),
            _ => request.succeed(),
        }
    });
    home.pull(&format!("{address}/app"));
    let times = times.lock().unwrap().clone();
    assert!(times[1] - times[0] >= Duration::from_secs(2));
    fails(&mut home.image(&format!("pull {address}/limited")), "try again in 60 minutes");
    fails(&mut home.image(&format!("pull {address}/down")), r#""\u{1b}[2J", in each of 5 tries"#);
}

#[test]
fn a_broken_download_goes_on_with_or_without_ranges() {
    let home = home_with_app();
    let count = Mutex::new(0);
    let address = serve(&home, move |mut request| {
        if !request.is_for_large_layer() {
            return request.succeed();
        }
        let mut count = count.lock().unwrap();
        *count += 1;
        let body = request.body.clone();
        match *count {
            1 => request.reply_partly("200 OK", &body, 1000),
            2 if request.head.contains("range: bytes=1000-") => {
                request.reply_partly("200 OK", &body, 3000)
            }
            3 if request.head.contains("range: bytes=3000-") => {
                request.reply("206 Partial", &body[3000..])
            }
            _ => request.reply("400 Unexpected", b""),
        }
    });
    assert_eq!(home.in_root(&home.pull(&format!("{address}/app")), "wc -l < base"), "200000");
}

#[test]
fn nothing_that_differs_from_its_digest_is_stored() {
    let home = home_with_app();
    let address = serve(&home, |mut request| {
        let is_victim = match request.head.split('/').nth(2).unwrap() {
            "layer" => request.is_for_large_layer(),
            "config" => request.body.starts_with(br#"{"os""#),
            _ => true,
        };
        if is_victim {
            request.body[3] ^= 1;
        }
        request.succeed();
    });
    let manifest = home.sh("grep -o 'sha256:[0-9a-f]*' app/index.json");
    for name in ["layer", "config", &format!("manifest@{manifest}")] {
        fails(&mut home.image(&format!("pull {address}/{name}")), "it is damaged: its digest is");
    }
    succeeds(&mut home.image("prune"));
    assert_eq!(home.file_counts(), [0, 0, 0]);
}

#[test]
fn killed_and_concurrent_pulls_damage_nothing() {
    let home = home_with_app();
    let (stalled, stalls) = mpsc::channel();
    let address = serve(&home, move |mut request| {
        if !request.is_for_large_layer() {
            return request.succeed();
        }
        let body = request.body.clone();
        request.reply_partly("200 OK", &body, 1000);
        stalled.send((request.stream, body)).unwrap();
    });
    let start = || {
        let mut pull = home.image(&format!("pull {address}/app"));
        (pull.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(), stalls.recv().unwrap())
    };
    let (mut killed, _stall) = start();
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert!(home.names().is_empty() && home.file_counts()[2] > 0);

    let pulls = [start(), start(), start()];
    let mut prune =
        home.image("prune").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let notice = BufReader::new(prune.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(notice.contains("waiting for another process"), "{notice}");
    let children = pulls.map(|(child, (mut stream, body))| {
        stream.write_all(&body[1000..]).unwrap();
        child
    });
    for output in children.map(|child| child.wait_with_output().unwrap()) {
        assert_eq!(home.in_root(text(&output.stdout).trim(), "cat name"), "app");
    }
    assert!(prune.wait().unwrap().success());
    assert_eq!(home.file_counts(), [1, 3, 0]);
}
