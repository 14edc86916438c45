//! Servers on loopback.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use tiny_http::{Header, Request, Response};

/// Finds free ports, for programs that cannot choose their own.
pub fn free_ports<const COUNT: usize>() -> [u16; COUNT] {
    let free = [(); COUNT].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    free.map(|listener| listener.local_addr().unwrap().port())
}

/// An HTTP server that answers each request on a thread of its own, and stops when dropped.
pub struct Server {
    pub url: String,
    listener: Arc<tiny_http::Server>,
}

impl Server {
    pub fn start(serve: impl Fn(Request) + Send + Sync + 'static) -> Self {
        let listener = Arc::new(tiny_http::Server::http("127.0.0.1:0").unwrap());
        let serve = Arc::new(serve);
        let server = Self { url: format!("http://{}", listener.server_addr()), listener: listener.clone() };
        std::thread::spawn(move || {
            for request in listener.incoming_requests() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(request));
            }
        });
        server
    }

    /// Returns the `--add-host` option that lets steps reach the server under this name.
    pub fn named(&self, name: &str) -> String {
        format!("--add-host {name}={}", self.url.trim_start_matches("http://"))
    }

    /// Serves the files below `root`, and notes the path of each request.
    pub fn files(root: PathBuf, requests: Arc<Mutex<Vec<String>>>) -> Self {
        Self::start(move |request| {
            requests.lock().unwrap().push(request.url().into());
            let path = root.join(request.url().trim_start_matches('/'));
            let kind = if path.is_dir() { "text/html" } else { "application/octet-stream" };
            let file = if path.is_dir() { path.join("index.html") } else { path };
            let response = std::fs::read(file)
                .map_or(Response::from_data([]).with_status_code(404), Response::from_data);
            request.respond(response.with_header(Header::from_bytes("Content-Type", kind).unwrap())).ok();
        })
    }

    /// Serves a Debian mirror at `/debian` and `/debian-security`. `alter` gets each path and a function that fetches
    /// paths from the real mirror, and returns a status and a body.
    pub fn mirror(
        alter: impl Fn(&str, &dyn Fn(&str) -> (u16, Vec<u8>)) -> (u16, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        let (main, security) = super::mirror();
        let client = reqwest::blocking::Client::new();
        Self::start(move |request| {
            let real = |path: &str| {
                let url = path.replacen("/debian-security/", &security, 1);
                let url = path.strip_prefix("/debian/").map_or(url, |rest| format!("{main}{rest}"));
                let response = client.get(url).send().unwrap();
                (response.status().as_u16(), response.bytes().unwrap().into())
            };
            let (status, body) = alter(request.url(), &real);
            request.respond(Response::from_data(body).with_status_code(status)).ok();
        })
    }

    /// Serves Debian's snapshots. Each day's is the real mirror as it is now.
    pub fn snapshots() -> Self {
        Self::mirror(|path, real| match path.splitn(4, '/').collect::<Vec<_>>()[..] {
            ["", archive, day, file] if day.ends_with("T000000Z") => real(&format!("/{archive}/{file}")),
            _ => (404, Vec::new()),
        })
    }

    /// Serves the git repositories below `root`. If `authorization` is given, each request must have that header.
    pub fn git(root: PathBuf, authorization: Option<&'static str>) -> Self {
        Self::start(move |mut request| {
            let header = |name| request.headers().iter().find(|header| header.field.equiv(name));
            let header = |name| header(name).map(|header| header.value.to_string()).unwrap_or_default();
            if authorization.is_some_and(|expected| header("Authorization") != expected) {
                return request.respond(Response::empty(401)).unwrap();
            }
            let (path, query) = request.url().split_once('?').unwrap_or((request.url(), ""));
            let mut backend = Command::new("git");
            backend.arg("http-backend").env("GIT_PROJECT_ROOT", &root).env("GIT_HTTP_EXPORT_ALL", "1");
            backend
                .env("PATH_INFO", path)
                .env("QUERY_STRING", query)
                .env("REQUEST_METHOD", request.method().as_str());
            backend.env("CONTENT_TYPE", header("Content-Type")).env("GIT_PROTOCOL", header("Git-Protocol"));
            let mut backend =
                backend.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let mut body = Vec::new();
            request.as_reader().read_to_end(&mut body).unwrap();
            backend.stdin.take().unwrap().write_all(&body).unwrap();
            let output = backend.wait_with_output().unwrap().stdout;
            let (head, body) =
                output.split_at(output.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
            let head = String::from_utf8_lossy(head);
            let response = Response::from_data(body).with_status_code(if head.contains("Status: 404") {
                404
            } else {
                200
            });
            let headers = head.lines().filter_map(|line| line.parse::<Header>().ok());
            request.respond(headers.fold(response, Response::with_header)).ok();
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.listener.unblock();
    }
}

/// Creates a repository of actions, which `project` finds as `team/tools` until the server is dropped.
pub fn publisher(project: &mut super::Project) -> (super::Project, Server) {
    let tools = super::Project::empty();
    std::fs::create_dir(tools.folder.path().join("team")).unwrap();
    std::os::unix::fs::symlink(&tools.root, tools.folder.path().join("team/tools.git")).unwrap();
    let server = Server::git(tools.folder.path().into(), None);
    project.actions_server.clone_from(&server.url);
    (tools, server)
}
