//! Cuts a stream into JSON documents: one report, a log of lines, or what jq makes of either.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::ParseError;
use super::json::MAX_BYTES;

const MAX_NESTING: usize = 64;

/// One top-level JSON value.
pub(super) struct Piece<'a> {
    pub text: &'a [u8],
    pub line: usize,
    /// The stream ended inside it.
    pub is_cut_off: bool,
}

#[derive(Default)]
struct Scanner {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Lines that have ended, in all and before this piece.
    lines: usize,
    lines_before: usize,
    /// Every piece so far has kept to one line, so one that does not is broken.
    is_line_by_line: Option<bool>,
    in_array: bool,
}

impl Scanner {
    /// Takes one byte. True if it ends a piece.
    fn take(&mut self, byte: u8) -> Result<bool, ParseError> {
        self.lines += usize::from(byte == b'\n');
        if self.depth == 0 {
            return self.take_between(byte).map(|()| false);
        }
        // A string cannot span lines. If more follows this is a broken line; if not, one that was cut off.
        if self.in_string && self.text.ends_with(b"\n") && !byte.is_ascii_whitespace() {
            return Ok(true);
        }
        self.text.push(byte);
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = self.in_string,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            _ => {}
        }
        if self.depth > MAX_NESTING {
            return Err(ParseError::new(
                self.lines + 1,
                format!("the JSON is nested more than {MAX_NESTING} deep, so it is no report"),
            ));
        }
        let starts_a_line = byte == b'{' && self.is_line_by_line == Some(true) && self.text.ends_with(b"\n{");
        Ok(self.depth == 0 || starts_a_line || self.text.len() > MAX_BYTES)
    }

    fn take_between(&mut self, byte: u8) -> Result<(), ParseError> {
        match byte {
            b'{' => (self.depth, self.lines_before, self.text) = (1, self.lines, vec![byte]),
            b'[' if !self.in_array => self.in_array = true,
            b']' if self.in_array => self.in_array = false,
            b',' if self.in_array => {}
            // White space, the byte-order mark of a file that was joined on, the zeros that a crash
            // leaves, and the end-of-file mark of Windows's `copy`.
            b' ' | b'\t' | b'\r' | b'\n' | 0xEF | 0xBB | 0xBF | 0 | 0x1A => {}
            _ => {
                return Err(ParseError::new(
                    self.lines + 1,
                    "this is not JSON: a report starts with `{`; give a file that `to_json` or a `Meter` wrote",
                ));
            }
        }
        Ok(())
    }
}

/// Hands each piece to `take`. Memory is that of one piece.
pub(super) fn split<E: From<ParseError>>(
    reader: impl Read,
    name: &str,
    mut take: impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
    let (mut reader, mut scanner) = (BufReader::with_capacity(1 << 16, decoded), Scanner::default());
    loop {
        let bytes = reader
            .fill_buf()
            .map_err(|error| ParseError::new(None, format!("cannot be read: {error}")).within(name, 1))?;
        if bytes.is_empty() {
            break;
        }
        for &byte in bytes {
            if scanner.take(byte).map_err(|error| error.within(name, 1))? {
                take(Piece { text: &scanner.text, line: scanner.lines_before + 1, is_cut_off: false })?;
                scanner.is_line_by_line =
                    Some(scanner.is_line_by_line != Some(false) && scanner.lines == scanner.lines_before);
            }
        }
        let read = bytes.len();
        reader.consume(read);
    }
    if scanner.depth == 0 {
        return Ok(());
    }
    take(Piece { text: &scanner.text, line: scanner.lines_before + 1, is_cut_off: true })
}
