//! A JSON Lines file that survives a killed job and a full disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Rank;
use crate::{Causal, Error, Report};

/// How every line of ours begins.
const OPENING: &[u8] = b"{\"format_version\":1,\"step\":";

#[derive(Debug)]
pub(super) struct Log {
    path: PathBuf,
    file: File,
    next_step: u64,
}

#[derive(Deserialize)]
struct Line {
    step: u64,
    rank: u32,
    #[serde(default)]
    convention: Convention,
}

#[derive(Default, Deserialize)]
struct Convention {
    causal_attention: Causal,
}

impl Log {
    pub fn open(path: &Path, rank: Rank, causal: Causal) -> Result<Self, Error> {
        let path = path
            .to_str()
            .map_or_else(|| path.to_owned(), |path| path.replace("{rank}", &rank.index.to_string()).into());
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::options().read(true).append(true).create(true).open(&path)?;
            locked(&mut file, |file| resume(file, rank, causal)).map(|next_step| (file, next_step))
        };
        match open() {
            Ok((file, Ok(next_step))) => Ok(Self { path, file, next_step }),
            Ok((_, Err(objection))) => Err(Error::invalid(format!(
                "{} {objection}, and was left as it is; give `with_log` another path",
                path.display()
            ))),
            Err(cause) => Err(Error::Log { path, cause, report: None }),
        }
    }

    /// The step after the last one that the file had when it was opened.
    pub fn next_step(&self) -> u64 {
        self.next_step
    }

    pub fn append(&mut self, mut line: String, report: &Report) -> Result<(), Error> {
        line.push('\n');
        let written = locked(&mut self.file, |file| {
            let length = file.metadata()?.len();
            // Half a line would spoil the next one too.
            file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(length)))
        });
        written.map_err(|cause| Error::Log { path: self.path.clone(), cause, report: Some(Box::new(report.clone())) })
    }
}

/// Ranks may share a file. Where the file system has no locks, the work goes on without.
fn locked<T>(file: &mut File, work: impl FnOnce(&mut File) -> T) -> T {
    let _ = file.lock();
    let value = work(file);
    let _ = file.unlock();
    value
}

/// Mends the end of a log, and gives this rank's next step, or why the file cannot take it.
fn resume(file: &mut File, rank: Rank, causal: Causal) -> io::Result<Result<u64, &'static str>> {
    let length = file.metadata()?.len();
    let (start, tail) = line_before(file, length)?;
    let parse =
        |line: &[u8]| serde_json::from_slice::<Line>(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)).ok();
    let written = tail.split(|&byte| byte == 0).next().unwrap_or(&[]);
    let is_cut_off = parse(&tail).is_none() && (written.starts_with(OPENING) || OPENING.starts_with(written));
    let (mut end, mut next_step, mut steps_seen) = (if is_cut_off { start } else { length }, 0, 0);
    // In a shared file, this rank's last line is among the last few of each rank's.
    while end > 0 && steps_seen < 2 * u64::from(rank.world_size) {
        let (start, text) = line_before(file, end)?;
        match parse(&text) {
            Some(line) if line.convention.causal_attention != causal => {
                return Ok(Err("has steps that were counted with another `with_causal`"));
            }
            Some(line) if line.rank == rank.index => (next_step, steps_seen) = (line.step.saturating_add(1), u64::MAX),
            Some(_) => steps_seen += 1,
            None if text.trim_ascii().is_empty() => {}
            None => return Ok(Err("is not a log of steps")),
        }
        end = start.saturating_sub(1);
    }
    match (tail.is_empty(), is_cut_off) {
        (true, _) => {}
        (false, true) => file.set_len(start)?,
        (false, false) => file.write_all(b"\n")?,
    }
    Ok(Ok(next_step))
}

/// The text between the last newline before `end` and `end`, and where it starts.
fn line_before(file: &mut File, end: u64) -> io::Result<(u64, Vec<u8>)> {
    const LONGEST_LINE: u64 = 256 << 20;
    let mut span = 1 << 14;
    loop {
        let from = end.saturating_sub(span);
        let mut text = vec![0; (end - from) as usize];
        if !text.is_empty() {
            file.seek(SeekFrom::Start(from))?;
            file.read_exact(&mut text)?;
        }
        match text.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => return Ok((from + newline as u64 + 1, text.split_off(newline + 1))),
            None if from == 0 || span >= LONGEST_LINE => return Ok((from, text)),
            None => span *= 4,
        }
    }
}
