//! A page in headless Chromium, driven by its DevTools protocol over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::until_some;

pub struct Page {
    browser: Child,
    replies: BufReader<ChildStdout>,
    session: Option<String>,
    last_id: u64,
}

impl Page {
    /// The browser can reach nothing but 127.0.0.1.
    pub fn open(url: &str, profile: &Path) -> Self {
        // It reads commands from descriptor 3, and replies on 4.
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1"#, "sh"]);
        command.args(["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic"]);
        command.args(["--no-first-run", "--disable-sync", "--disable-background-networking"]);
        command.arg("--disable-component-update");
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.display()));
        let mut browser = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(browser.stdout.take().unwrap());
        let mut page = Self { browser, replies, session: None, last_id: 0 };

        let mut target = page.call("Target.createTarget", json!({ "url": "about:blank" }));
        target["flatten"] = true.into();
        let attached = page.call("Target.attachToTarget", target);
        page.session = attached["sessionId"].as_str().map(String::from);
        page.resize(1_280);
        page.call("Page.navigate", json!({ "url": url }));
        page
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = session.as_str().into();
        }
        self.browser.stdin.as_mut().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "Chromium has ended; is it on PATH?");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }

    /// In CSS pixels.
    pub fn resize(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let params = json!({ "expression": script, "returnByValue": true });
        let mut reply = self.call("Runtime.evaluate", params);
        assert!(reply["exceptionDetails"].is_null(), "{script}: {reply}");
        reply["result"]["value"].take()
    }

    /// What a reader sees of an element. Tabs part a row's cells.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?})?.innerText"));
        text.as_str().unwrap_or_default().into()
    }

    /// Waits until an element's text has all of `parts`, and returns it.
    pub async fn shows(&mut self, selector: &str, parts: &[&str]) -> String {
        until_some(&format!("{selector} to show {parts:?}"), async || {
            Some(self.text(selector)).filter(|text| parts.iter().all(|part| text.contains(part)))
        })
        .await
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // Waiting closes the pipe, at which the browser ends its own processes and itself.
        let _ = self.browser.wait();
    }
}
