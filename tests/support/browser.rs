//! Drives a headless Chromium through its DevTools protocol, over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const OPTIONS: [&str; 11] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// A browser with one tab.
pub struct Browser {
    child: Child,
    requests: ChildStdin,
    messages: BufReader<ChildStdout>,
    session: Option<String>,
    last_id: u64,
    has_loaded: bool,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// Starts a browser that gives `token` as its password.
    pub fn start(chromium: &Path, token: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        // Chromium reads requests from descriptor 3, and writes to descriptor 4.
        command
            .args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            .arg(chromium)
            .args(OPTIONS);
        command.args(rustix::process::getuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut browser = Self {
            requests: child.stdin.take().unwrap(),
            messages: BufReader::new(child.stdout.take().unwrap()),
            child,
            session: None,
            last_id: 0,
            has_loaded: false,
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = attached["sessionId"].as_str().map(String::from);
        browser.call("Page.enable", json!({}));
        browser.call("Network.enable", json!({}));
        let password = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{token}")));
        browser.call("Network.setExtraHTTPHeaders", json!({"headers": {"Authorization": password}}));
        let window = json!({"width": 1280, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        browser.call("Emulation.setDeviceMetricsOverride", window);
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser
    }

    fn receive(&mut self) -> Value {
        let mut message = Vec::new();
        self.messages.read_until(0, &mut message).unwrap();
        let message: Value =
            serde_json::from_slice(message.strip_suffix(&[0]).expect("Chromium has ended")).unwrap();
        self.has_loaded |=
            ["Page.loadEventFired", "Page.navigatedWithinDocument"].iter().any(|it| message["method"] == *it);
        message
    }

    #[track_caller]
    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = json!(session);
        }
        self.requests.write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.receive();
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }

    /// Does what leads to another page, and returns once that has been drawn.
    fn navigate(&mut self, act: impl FnOnce(&mut Self)) -> &mut Self {
        self.has_loaded = false;
        act(self);
        while !self.has_loaded {
            self.receive();
        }
        self.eval("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))");
        self
    }

    pub fn open(&mut self, url: &str) -> &mut Self {
        self.navigate(|browser| {
            let answer = browser.call("Page.navigate", json!({"url": url}));
            assert!(answer["errorText"].is_null(), "{url}: {answer}");
        })
    }

    /// Evaluates an expression in the page. The page's own policy against scripts does not apply to it.
    #[track_caller]
    pub fn eval(&mut self, expression: &str) -> Value {
        let parameters = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", parameters);
        assert!(answer["exceptionDetails"].is_null(), "{expression:.300}: {}", answer["exceptionDetails"]);
        answer["result"]["value"].take()
    }

    pub fn set_theme(&mut self, theme: &str) {
        self.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        );
    }

    pub fn screenshot(&mut self, path: &Path) {
        let picture = self.call("Page.captureScreenshot", json!({}));
        std::fs::write(path, BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap()).unwrap();
    }

    /// Follows the first link within the selected elements whose text has these words.
    pub fn follow(&mut self, within: &str, words: &str) -> &mut Self {
        let links = format!("[...document.querySelectorAll({})]", json!(format!("{within} a")));
        self.navigate(|browser| {
            _ = browser.eval(&format!("{links}.find(a => a.innerText.includes({})).click()", json!(words)))
        })
    }

    /// Fills in the field with this name, or ticks it, and submits its form.
    pub fn submit(&mut self, name: &str, value: &str) -> &mut Self {
        let field = format!("document.getElementsByName({})[0]", json!(name));
        let script = format!(
            "Object.assign({field}, {{value: {}, checked: true}}).form.requestSubmit()",
            json!(value)
        );
        self.navigate(|browser| _ = browser.eval(&script))
    }

    /// Returns the visible text of each selected element, with its white space reduced to single spaces.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let texts = self
            .eval(&format!("[...document.querySelectorAll({})].map(it => it.innerText)", json!(selector)));
        let text =
            |text: &Value| text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
        texts.as_array().unwrap().iter().map(text).collect()
    }

    /// Asserts that the selected elements show these texts, in this order.
    #[track_caller]
    pub fn shows(&mut self, selector: &str, wanted: &[&str]) -> &mut Self {
        let text = self.texts(selector).join("\n");
        let mut rest = text.as_str();
        for one in wanted {
            let Some((_, after)) = rest.split_once(one) else {
                panic!("`{one}` is not in its place in:\n{text:.6000}")
            };
            rest = after;
        }
        self
    }

    pub fn count(&mut self, selector: &str) -> u64 {
        self.eval(&format!("document.querySelectorAll({}).length", json!(selector))).as_u64().unwrap()
    }

    /// Whether the first selected element lies in the window, with nothing over it.
    pub fn is_in_view(&mut self, selector: &str) -> bool {
        let at_middle = "it => { const box = it.getBoundingClientRect();
            return it.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)) }";
        self.eval(&format!("({at_middle})(document.querySelector({}))", json!(selector))) == true
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Asked to close, Chromium also ends the processes that it has started.
        if self.requests.write_all(b"{\"id\": 0, \"method\": \"Browser.close\"}\0").is_err() {
            self.child.kill().ok();
        }
        std::io::copy(&mut self.messages, &mut std::io::sink()).ok();
        self.child.wait().ok();
    }
}
