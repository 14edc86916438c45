//! The server at 1, 32 and 256 clients, beside nginx with the same tree as one `tar.zst`.
//!
//! The clients share the machine with the server, so they only read what arrives, and do not unpack it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use repro_cache::Store;
use repro_cache::remote::chunk::batches;
use repro_cache::remote::wire::project_key;
use serde_json::json;

use crate::measure::once;
use crate::{cache, repro};

const ENTRIES: usize = 100_000;
const CLIENTS: [usize; 3] = [1, 32, 256];
const ROUND: Duration = Duration::from_secs(8);
/// The lookups that each paced client makes in a second.
const PACE: u32 = 10;

/// A server's process, which is killed when this is dropped.
pub struct Daemon {
    child: Child,
    pub address: String,
    token: String,
}

impl Daemon {
    pub fn start(token: &str, command: impl FnOnce(&str) -> Command) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let child = command(&address).stderr(tempfile::tempfile().unwrap()).spawn().unwrap();
        while TcpStream::connect(&address).is_err() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Self { child, address, token: token.into() }
    }

    pub fn peak_megabytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
            * 1024
            / 1_000_000
    }

    /// Gives each of the clients a connection, and returns what they return.
    pub fn with_clients<T: Send>(&self, count: usize, work: impl Fn(&mut Client) -> Vec<T> + Sync) -> Vec<T> {
        let connect = || {
            let stream = TcpStream::connect(&self.address).unwrap();
            stream.set_nodelay(true).unwrap();
            stream
        };
        let clients =
            std::iter::repeat_with(|| Client(BufReader::with_capacity(64 << 10, connect()), &self.token));
        std::thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> =
                clients.take(count).map(|mut client| scope.spawn(move || work(&mut client))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// `repro serve` with an empty storage, and a token that may write to it.
pub struct Team {
    server: Daemon,
    _storage: tempfile::TempDir,
}

impl Team {
    pub fn start(project: &Path) -> Self {
        let storage = tempfile::tempdir().unwrap();
        let on_storage = |arguments: &str| {
            let mut command = repro(project, arguments);
            command.arg("--storage").arg(storage.path());
            command
        };
        let token = on_storage("token create --scope write --refs **").output().unwrap().stdout;
        let token = String::from_utf8(token).unwrap();
        let server = Daemon::start(token.trim(), |address| on_storage(&format!("serve --listen {address}")));
        Self { server, _storage: storage }
    }

    /// Returns a command that has this server as its remote.
    pub fn repro(&self, project: &Path, arguments: &str) -> Command {
        let mut command = repro(project, arguments);
        command
            .env("REPRO_REMOTE", format!("http://{}", self.server.address))
            .env("REPRO_TOKEN", &self.server.token);
        command
    }
}

/// A client with only as much HTTP as both servers need, which leaves the cores to them.
pub struct Client<'a>(BufReader<TcpStream>, &'a str);

impl Client<'_> {
    /// Sends a request, writes the response's body to `out`, and returns its size.
    pub fn ask(&mut self, line: &str, body: impl AsRef<[u8]>, out: &mut impl Write) -> u64 {
        let body = body.as_ref();
        let token = self.1;
        let head = format!(
            "{line} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
        let head: Vec<String> =
            std::iter::repeat_with(|| self.line()).take_while(|line| !line.is_empty()).collect();
        assert!(head[0].contains(" 200 "), "{head:?}");
        if let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: ")) {
            return self.copy(length.parse().unwrap(), out);
        }
        let chunk = || {
            let size = u64::from_str_radix(&self.line(), 16).unwrap();
            self.copy(size, out);
            // Each chunk is followed by a line end.
            self.line();
            size
        };
        std::iter::repeat_with(chunk).take_while(|size| *size > 0).sum()
    }

    fn line(&mut self) -> String {
        Read::by_ref(&mut self.0).lines().next().unwrap().unwrap().to_lowercase()
    }

    fn copy(&mut self, size: u64, out: &mut impl Write) -> u64 {
        assert_eq!(std::io::copy(&mut Read::by_ref(&mut self.0).take(size), out).unwrap(), size);
        size
    }
}

/// Returns the megabytes a second that the clients download while they cycle through `requests`.
fn throughput(server: &Daemon, clients: usize, requests: &[(String, String)]) -> f64 {
    let start = Instant::now();
    let sizes = server.with_clients(clients, |client| {
        let turns = requests
            .iter()
            .cycle()
            .skip(fastrand::usize(..requests.len()))
            .take_while(|_| start.elapsed() < ROUND);
        turns.map(|(line, body)| client.ask(line, body, &mut std::io::sink())).collect()
    });
    sizes.iter().sum::<u64>() as f64 / 1e6 / start.elapsed().as_secs_f64()
}

/// Times lookups for one round, and describes their 99th percentile and their rate.
fn lookups(server: &Daemon, clients: usize, pause: Duration, look_up: impl Fn(&mut Client) + Sync) -> String {
    let start = Instant::now();
    let mut times = server.with_clients(clients, |client| {
        let time = || {
            std::thread::sleep(pause.mul_f64(2.0 * fastrand::f64()));
            let begun = Instant::now();
            look_up(client);
            begun.elapsed()
        };
        std::iter::repeat_with(time).take_while(|_| start.elapsed() < ROUND).collect()
    });
    times.sort();
    format!(
        "{:.1} ms at {}/s",
        times[times.len() * 99 / 100].as_secs_f64() * 1000.0,
        times.len() as u64 / ROUND.as_secs()
    )
}

fn nginx(folder: &Path) -> Daemon {
    Daemon::start("", |address| {
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path .;"))
            .concat();
        let server = format!(
            "sendfile on; keepalive_requests 1000000; access_log access.log; server {{ listen {address}; root .; }}"
        );
        let settings =
            format!("daemon off; master_process off; pid pid; events {{}} http {{ {folders} {server} }}");
        fs::write(folder.join("nginx.conf"), settings).unwrap();
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
        command
    })
}

pub fn run() {
    let scratch = tempfile::tempdir().unwrap();
    let work = scratch.path();
    let ours = |arguments: &str| {
        let mut command = repro(work, arguments);
        command.env("REPRO_HOME", work.join("store"));
        command
    };
    let token = String::from_utf8(
        ours("token create --scope write --project bench --refs **").output().unwrap().stdout,
    )
    .unwrap();
    let serve = || Daemon::start(token.trim(), |address| ours(&format!("serve --listen {address}")));
    let server = serve();
    let route = format!("POST /api/v1/projects/{}", project_key("bench"));
    let on_server = |home: &str, arguments: &str, expected| {
        let mut command = ours(&format!("cache {arguments} --remote http://{}", server.address));
        once(command.env("REPRO_HOME", work.join(home)).env("REPRO_TOKEN", token.trim()), 0, expected)
            .milliseconds
            / 1000.0
    };
    cache::write(work, 0..cache::FILES / 10, 0);
    once(Command::new("tar").args(["--zstd", "-cf", "cache.tar.zst", "out"]).current_dir(work), 0, "");
    fs::write(work.join("small"), "data").unwrap();
    let saved = on_server("store", "save --key tree out", "The server has it");
    on_server("store", "save --key small small", "The server has it");
    fs::rename(work.join("out"), work.join("old")).unwrap();
    let restored = on_server("other", "restore --key tree out", "Cache hit");
    let store = Store::open(&work.join("store")).unwrap();
    let [small, tree] = store.entries(None).unwrap().try_into().unwrap();
    println!(
        "One client saves {} in {saved:.2} s, and another restores them in {restored:.2} s\n",
        tree.totals
    );

    let next = AtomicUsize::new(0);
    let start = Instant::now();
    server.with_clients(8, |client| {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|number| *number < ENTRIES);
        let entry = |number| json!({"project": "bench", "ref": "refs/heads/main", "key": format!("deps-{number:06}"), "paths": ["a"], "tree": small.tree});
        numbers.map(|number| client.ask(&format!("{route}/entries"), entry(number).to_string(), &mut std::io::sink())).collect()
    });
    println!(
        "{ENTRIES} entries took {:.0} s to add, in {} MB",
        start.elapsed().as_secs_f64(),
        server.peak_megabytes()
    );
    std::thread::sleep(Duration::from_secs(6));
    drop(server);

    // A third are exact hits, a third fall back to the newest of all, and a third miss.
    let look_up = |client: &mut Client| {
        let kind = fastrand::usize(..3);
        let mut answer = Vec::new();
        let key = format!("deps-{:06}{}", fastrand::usize(..ENTRIES), if kind == 0 { "" } else { "x" });
        let start = ["a", "deps-", "z"][kind];
        let search = json!({"refs": ["refs/pull/1/merge", "refs/heads/main"], "key": key, "restore_keys": [start], "paths": ["a"]});
        client.ask(&format!("{route}/lookup"), search.to_string(), &mut answer);
        assert_eq!(answer == b"null", kind == 2);
    };
    let start = Instant::now();
    let server = serve();
    let peer = nginx(work);
    server.with_clients(1, |client| vec![look_up(client)]);
    println!("A new replica answers its first lookup after {:.1} s\n", start.elapsed().as_secs_f64());
    std::thread::sleep(Duration::from_secs(5));

    let objects: Vec<_> = store.read_tree(tree.tree).unwrap().objects().collect();
    let fetch = |batch: &[(_, u64)]| {
        (
            format!("{route}/fetch"),
            json!({"digests": batch.iter().map(|object| object.0).collect::<Vec<repro_model::Digest>>()})
                .to_string(),
        )
    };
    let fetches: Vec<_> = batches(&objects, |object| object.1 as u32).map(fetch).collect();
    let get_small = |client: &mut Client| assert_eq!(client.ask("GET /small", "", &mut std::io::sink()), 4);
    println!(
        "| Server | Clients | Downloads | Paced lookups, 99th percentile | Unpaced | Peak memory |\n|---|---|---|---|---|---|"
    );
    for clients in CLIENTS {
        let row = |name, server: &Daemon, requests: &[_], look_up: &(dyn Fn(&mut Client) + Sync)| {
            let [paced, unpaced] = [Duration::from_secs(1) / PACE, Duration::ZERO]
                .map(|pause| lookups(server, clients, pause, look_up));
            let speed = throughput(server, clients, requests);
            println!(
                "| {name} | {clients} | {speed:.0} MB/s | {paced} | {unpaced} | {} MB |",
                server.peak_megabytes()
            );
        };
        row("nginx", &peer, &[("GET /cache.tar.zst".into(), String::new())], &get_small);
        row("`repro serve`", &server, &fetches, &look_up);
    }

    println!("\n| Clients | Uploads | Peak memory |\n|---|---|---|");
    let fresh = |number: usize| {
        let mut packer = repro_cache::remote::chunk::Packer::new().unwrap();
        let mut chunk = vec![0; 256 << 10];
        fastrand::Rng::with_seed(number as u64).fill(&mut chunk);
        packer.add(repro_model::Digest::of(&chunk), &chunk).unwrap();
        packer.frames
    };
    let usual: Vec<u8> = (0..15).flat_map(fresh).collect();
    for clients in CLIENTS {
        let start = Instant::now();
        let left = AtomicUsize::new(0);
        let sizes = server.with_clients(clients, |client| {
            let packs = std::iter::repeat_with(|| {
                [fresh(next.fetch_add(1, Ordering::Relaxed)), usual.clone()].concat()
            });
            let upload = |pack: Vec<u8>| {
                client.ask(&format!("{route}/chunks"), &pack, &mut std::io::sink());
                pack.len()
            };
            packs.take_while(|_| left.fetch_add(1, Ordering::Relaxed) < 512).map(upload).collect()
        });
        let speed = sizes.iter().sum::<usize>() as f64 / 1e6 / start.elapsed().as_secs_f64();
        println!("| {clients} | {speed:.0} MB/s | {} MB |", server.peak_megabytes());
    }
}
