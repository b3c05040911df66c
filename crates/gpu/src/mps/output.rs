//! Passes a daemon's output on to this process's, and picks out the lines that report trouble.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Child;
use tokio::sync::watch;
use tokio::task::JoinSet;

const KEPT: usize = 3;

#[derive(Debug)]
pub(super) struct Output {
    complaints: watch::Receiver<VecDeque<String>>,
    relays: JoinSet<()>,
}

impl Output {
    pub fn of(child: &mut Child) -> Self {
        let (lines, complaints) = watch::channel(VecDeque::new());
        let mut relays = JoinSet::new();
        relays.spawn(relay(child.stdout.take(), tells_of_trouble, lines.clone()));
        relays.spawn(relay(child.stderr.take(), |_| true, lines));
        Self { complaints, relays }
    }

    /// Waits for a new complaint.
    pub async fn complaint(&mut self) {
        if self.complaints.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Reads the last output of a daemon that has exited. Its server may keep the pipes open.
    pub async fn drain(&mut self) {
        let drained = async { while self.relays.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(Duration::from_millis(100), drained).await;
    }

    pub fn last_words(&self) -> String {
        match Vec::from(self.complaints.borrow().clone()) {
            lines if lines.is_empty() => "it gave no reason".into(),
            lines => lines.join("; "),
        }
    }
}

/// The daemon logs every connection and command, ours included, among its failures. A server says
/// that it "failed", and is "assuming" an exit, whenever a client leaves.
fn tells_of_trouble(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let words = ["fail", "error", "exited", "unable", "fatal"];
    words.iter().any(|word| line.contains(word)) && !line.contains("assuming")
}

/// Drops the `[2027-01-02 03:42:43.159 Control 20246] ` with which the daemon starts a line.
fn without_prefix(line: &str) -> &str {
    let parts = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "));
    parts.map_or(line, |(_, message)| message)
}

async fn relay(
    output: Option<impl AsyncRead + Unpin>,
    is_complaint: fn(&str) -> bool,
    complaints: watch::Sender<VecDeque<String>>,
) {
    let Some(output) = output else { return };
    let mut lines = BufReader::new(output).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).into_owned();
        println!("{line}");
        if is_complaint(&line) {
            complaints.send_modify(|kept| {
                kept.push_back(without_prefix(&line).into());
                kept.drain(..kept.len().saturating_sub(KEPT));
            });
        }
    }
}
