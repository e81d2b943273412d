//! Keeps a workload from setting or reading the clipboard through the terminal that shows its output.
//!
//! Terminals disagree about odd input, and a multiplexer can join pieces for the terminal outside it.
//! So an introducer is looked for everywhere, and is held until it is known to start something else.
//! One that is broken off before then is removed, and so nothing that comes later can complete it.

use std::mem;

const BELL: u8 = 0x07;
const CANCEL: u8 = 0x18;
const SUBSTITUTE: u8 = 0x1a;
const ESCAPE: u8 = 0x1b;
/// The C1 forms of `ESC \` and `ESC ]`.
const TERMINATOR: u8 = 0x9c;
const COMMAND: u8 = 0x9d;
/// In UTF-8, each C1 control follows this byte.
const C1_LEAD: u8 = 0xc2;
/// Stands for any byte of a character past the controls.
const TEXT: u8 = 0xff;

/// The clipboard, and kitty's clipboard and file transfer.
const NUMBERS: [u16; 3] = [52, 5522, 5113];
/// iTerm2's number, and its older one, after which a key says what is meant.
const NUMBERS_WITH_KEYS: [u16; 2] = [1337, 50];
/// How those keys start, in lower case.
const KEYS: [&str; 5] = ["copy", "endcopy", "file", "multipartfile", "requestupload"];
/// What follows is for the terminal outside tmux. None of it is let through, as tmux itself has it by default.
const TMUX: &str = "tmux;";
/// Only leading zeros make an undecided start this long.
const MAX_HELD: usize = 64;

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Passing,
    /// After `ESC`.
    Escape,
    /// After `ESC ]`.
    Command,
    /// After `ESC P`.
    Device,
    /// One that `is_wrapped` for a multiplexer ends only at `ESC \`.
    Dropping { is_wrapped: bool, follows_escape: bool },
}

enum Verdict {
    Wait,
    Pass,
    Drop,
    Malformed,
}

/// What the terminal is in the middle of, by what it has been given.
#[derive(Clone, Copy, Default, PartialEq)]
enum Open {
    #[default]
    Nothing,
    Escape,
    Parameters,
    String,
}

/// For one stream. What it still holds when that ends is never to be written.
#[derive(Default)]
pub struct Filter {
    state: State,
    held: Vec<u8>,
    /// The part of `held` after its introducer, in lower case.
    start: String,
    open: Open,
    /// GNU screen carries a long sequence in pieces, each wrapped by itself.
    is_in_pieces: bool,
    previous: u8,
    /// The bytes that the current character still lacks.
    lacking: u8,
}

fn judge_command(start: &str) -> Verdict {
    let (digits, rest) = start.split_at(start.bytes().take_while(u8::is_ascii_digit).count());
    let Some(next) = rest.chars().next() else { return Verdict::Wait };
    if digits.is_empty() {
        // Some terminals would read a number after a space or a sign.
        return if next.is_alphabetic() || next == ';' {
            Verdict::Pass
        } else {
            Verdict::Malformed
        };
    }
    // A larger number could wrap around to any other.
    let Ok(number) = digits.parse::<u16>() else { return Verdict::Drop };
    if !NUMBERS_WITH_KEYS.contains(&number) {
        return if NUMBERS.contains(&number) { Verdict::Drop } else { Verdict::Pass };
    }
    match rest.strip_prefix(';').filter(|key| !key.starts_with([' ', ';'])) {
        None => Verdict::Drop,
        Some(key) if KEYS.iter().any(|own| key.starts_with(own)) => Verdict::Drop,
        Some(key) if KEYS.iter().any(|own| own.starts_with(key)) => Verdict::Wait,
        Some(_) => Verdict::Pass,
    }
}

fn judge_device(start: &str) -> Verdict {
    match TMUX.strip_prefix(start) {
        Some("") => Verdict::Drop,
        Some(_) => Verdict::Wait,
        None => Verdict::Pass,
    }
}

/// The commands that are a number alone: those that reset colours, and kitty's stack of them.
fn takes_no_text(start: &str) -> bool {
    matches!(start.parse::<u16>(), Ok(104..=119 | 30001 | 30101))
}

impl Open {
    fn after(self, code: u8) -> Self {
        match (self, code) {
            (_, CANCEL | SUBSTITUTE | TERMINATOR) | (Self::String, BELL) => Self::Nothing,
            (_, ESCAPE) => Self::Escape,
            (_, 0x9b) | (Self::Escape, b'[' | b' '..=b'/') => Self::Parameters,
            (_, 0x90 | 0x98 | 0x9d..=0x9f) => Self::String,
            (Self::Escape, b']' | b'P' | b'X' | b'^' | b'_' | b'k') => Self::String,
            (Self::Escape, b'0'..=b'~') | (Self::Parameters, b'@'..=b'~') => Self::Nothing,
            _ => self,
        }
    }
}

impl Filter {
    /// What the terminal may be given of the next piece.
    pub fn clean(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(piece.len());
        piece.iter().for_each(|byte| self.decode(*byte, &mut out));
        out
    }

    /// A byte inside a character of UTF-8 is text, though alone it would be a control.
    fn decode(&mut self, byte: u8, out: &mut Vec<u8>) {
        let previous = mem::replace(&mut self.previous, byte);
        let is_overlong = matches!((previous, byte), (0xe0, ..=0x9f) | (0xf0, ..=0x8f));
        let continues = self.lacking > 0 && (0x80..=0xbf).contains(&byte) && !is_overlong;
        self.lacking = match byte {
            _ if continues => self.lacking - 1,
            0xc2..=0xdf => 1,
            0xe0..=0xef => 2,
            0xf0..=0xf4 => 3,
            _ => 0,
        };
        let code = if byte < 0xa0 { byte } else { TEXT };
        if previous == C1_LEAD && continues {
            return self.step(code, &[C1_LEAD, byte], out);
        }
        if previous == C1_LEAD && byte.is_ascii() && byte != ESCAPE {
            self.step(TEXT, &[C1_LEAD], out);
        }
        if byte != C1_LEAD {
            self.step(if continues { TEXT } else { code }, &[byte], out);
        }
    }

    /// `bytes` are how `code` was written.
    fn step(&mut self, code: u8, bytes: &[u8], out: &mut Vec<u8>) {
        match (self.state, code) {
            (State::Dropping { is_wrapped, follows_escape }, _) => {
                self.skip(code, bytes, (is_wrapped, follows_escape), out)
            }
            (State::Passing, ESCAPE) => self.hold(State::Escape, bytes),
            (State::Passing, COMMAND) | (State::Escape, b']') => self.hold(State::Command, bytes),
            (State::Passing, _) => {
                (self.open, self.is_in_pieces) = (self.open.after(code), false);
                out.extend_from_slice(bytes);
            }
            (State::Escape, b'P') if self.is_in_pieces => self.drop_rest(true, out),
            (State::Escape, b'P') => self.hold(State::Device, bytes),
            (State::Escape, b' '..=b'~') => {
                self.held.push(code);
                self.release(out);
            }
            (State::Command | State::Device, b' '..=b'~') => self.judge(code, out),
            (State::Command, BELL | ESCAPE | TERMINATOR) => {
                match takes_no_text(&self.start) {
                    true => self.release(out),
                    false => self.drop_rest(self.is_in_pieces, out),
                }
                self.step(code, bytes, out);
            }
            (state, _) => {
                self.is_in_pieces = matches!(state, State::Device) && code == ESCAPE;
                self.remove_held(out);
                self.step(code, bytes, out);
            }
        }
    }

    fn judge(&mut self, byte: u8, out: &mut Vec<u8>) {
        self.held.push(byte);
        self.start.push(char::from(byte.to_ascii_lowercase()));
        let is_device = matches!(self.state, State::Device);
        match if is_device { judge_device(&self.start) } else { judge_command(&self.start) } {
            Verdict::Wait if self.held.len() < MAX_HELD => {}
            Verdict::Wait | Verdict::Drop => self.drop_rest(is_device || self.is_in_pieces, out),
            Verdict::Pass => self.release(out),
            Verdict::Malformed => {
                self.remove_held(out);
                self.step(byte, &[byte], out);
            }
        }
    }

    /// Only tidiness depends on finding the true end, since what follows is filtered like all else.
    fn skip(&mut self, code: u8, bytes: &[u8], state: (bool, bool), out: &mut Vec<u8>) {
        let (is_wrapped, follows_escape) = state;
        self.is_in_pieces &= code != BELL;
        match code {
            b'\\' if follows_escape => self.state = State::Passing,
            _ if follows_escape && !is_wrapped => {
                self.hold(State::Escape, &[ESCAPE]);
                self.step(code, bytes, out);
            }
            CANCEL | SUBSTITUTE => self.state = State::Passing,
            BELL | TERMINATOR if !is_wrapped => self.state = State::Passing,
            // Inside tmux's wrapping, each ESC is doubled.
            _ => {
                let follows_escape = code == ESCAPE && !follows_escape;
                self.state = State::Dropping { is_wrapped, follows_escape };
            }
        }
    }

    fn hold(&mut self, state: State, bytes: &[u8]) {
        self.state = state;
        self.held.extend_from_slice(bytes);
    }

    fn release(&mut self, out: &mut Vec<u8>) {
        self.open = self.held.iter().fold(self.open, |open, byte| open.after(*byte));
        out.append(&mut self.held);
        self.start.clear();
        (self.state, self.is_in_pieces) = (State::Passing, false);
    }

    fn remove_held(&mut self, out: &mut Vec<u8>) {
        // What is removed would have ended the sequence before it, which must not run on into the next bytes.
        if mem::take(&mut self.open) != Open::Nothing {
            out.extend_from_slice(b"\x1b\\");
        }
        self.held.clear();
        self.start.clear();
        self.state = State::Passing;
    }

    fn drop_rest(&mut self, is_wrapped: bool, out: &mut Vec<u8>) {
        self.remove_held(out);
        self.state = State::Dropping { is_wrapped, follows_escape: false };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same wherever the input is split.
    fn cleaned(input: &[u8]) -> Vec<u8> {
        let whole = Filter::default().clean(input);
        for place in 0..input.len() {
            let (mut filter, (first, second)) = (Filter::default(), input.split_at(place));
            assert_eq!([filter.clean(first), filter.clean(second)].concat(), whole);
        }
        whole
    }

    #[test]
    fn every_form_of_the_clipboards_sequences_is_dropped() {
        let zeros = format!("\x1b]{}52;c;eA==\x07", "0".repeat(200));
        let forms: [&[u8]; 20] = [
            b"\x1b]52;c;eA==\x07",
            b"\x1b]52;c;?\x1b\\",
            b"\x1b]52;c;eA==\x9c",
            b"\x1b]52;c;eA==\x18",
            b"\x9d52;c;eA==\x9c",
            b"\xc2\x9d52;c;eA==\xc2\x9c",
            b"\x1b]0052;c;eA==\x07",
            zeros.as_bytes(),
            b"\x1b]4294967348;c;eA==\x07",
            b"\x1b]52;c;\xe2\x80\x9ceA==\x07",
            b"\x1bPtmux;\x1b\x1b]52;c;eA==\x07\x1b\\",
            b"\x1bPtmux;\x1b\x1b]52;c;eA==\x1b\x1b\\\x1b\\",
            b"\x1bPtmux;\x1b\x1b]5\x1b\\\x1bPtmux;2;c;eA==\x07\x1b\\",
            b"\x1bP\x1b]52;c;eA==\x07\x1b\\",
            b"\x1bP\x1b]5\x1b\\\x1bP2;c;eA\x1b\\\x1bP==\x07\x1b\\",
            b"\x1b]5522;type=read;eA==\x1b\\",
            b"\x1b]1337;Copy=:eA==\x07",
            b"\x1b]1337;CopyToClipboard=\x07\x1b]1337;EndCopy\x07",
            b"\x1b]1337;File=name=eA==:eA==\x07",
            b"\x1b]50;CopyToClipboard=\x07",
        ];
        for form in forms {
            let input = [b"a\x1b[1m".as_slice(), form, b"\x1b[mb".as_slice()].concat();
            assert_eq!(cleaned(&input), b"a\x1b[1m\x1b[mb", "{}", form.escape_ascii());
        }
    }

    #[test]
    fn all_else_passes_unchanged_and_at_once() {
        for text in [
            "\x1b[38;5;52m\x1b[2;3H\x1b[?1006h\x1b7\x1b(B",
            "\x1b]0;a title\x07\x1b]2;”52;\x1b\\",
            "\x1b]8;;https://example.com/52;\x1b\\link\x1b]8;;\x1b\\",
            "\x1b]11;?\x07\x1b]112\x07\x1b]104\x1b\\\x1b]133;A\x07\x1b]520;x\x07",
            "\x1b]1337;SetMark\x07\x1b]1337;CursorShape=1\x1b\\",
            "\x1bP+q544e\x1b\\\x1bPq#0~\x1b\\\x1b_Ga=q\x1b\\",
            "£ ”52;c; Ý52; 😝52; ]52; ”",
            "\x1b]0;not ended yet",
        ] {
            assert_eq!(cleaned(text.as_bytes()), text.as_bytes());
        }
    }

    #[test]
    fn removing_one_joins_nothing() {
        assert_eq!(cleaned(b"\x1b\x1b]52;c;eA==\x07]52;c;?\x07"), b"]52;c;?\x07");
        assert_eq!(cleaned(b"\x1b]5\x1b]52;c;eA==\x072;c;?\x07"), b"2;c;?\x07");
        assert_eq!(cleaned(b"\xc2\x1b]52;c;eA==\x07\x9d52;c;?\x07"), b"");
        assert_eq!(cleaned(b"\x1b[3\x1b]52;c;eA==\x071m"), b"\x1b[3\x1b\\1m");
        assert_eq!(cleaned(b"\x1b]0;a\x1b]52;c;eA==\x07b"), b"\x1b]0;a\x1b\\b");
    }

    #[test]
    fn no_mix_of_parts_gets_one_through_even_where_a_terminal_skips_controls() {
        let parts: [&[u8]; 10] =
            [b"\x1b", b"]", b"5", b"2;", b"\0", b"\x07", b"P", b"\\", b"\xc2", b"\x9d"];
        for mut choice in 0..parts.len().pow(5) {
            let (mut filter, mut out) = (Filter::default(), Vec::new());
            for _ in 0..5 {
                out.extend(filter.clean(parts[choice % parts.len()]));
                choice /= parts.len();
            }
            out.retain(|byte| *byte != 0);
            let is_there = |start: &[u8]| out.windows(start.len()).any(|it| it == start);
            assert!(!is_there(b"\x1b]52") && !is_there(b"\x9d52"), "{}", out.escape_ascii());
            // Or the run's other stream, or the next run, could complete it.
            let starts: [&[u8]; 4] = [b"\x1b", b"\x1b]", b"\x1b]5", b"\x9d"];
            assert!(starts.iter().all(|start| !out.ends_with(start)), "{}", out.escape_ascii());
        }
    }

    #[test]
    fn a_sequence_with_no_end_takes_no_memory() {
        for start in ["\x1b]", "\x1b]52;c;", "\x1bPtmux;"] {
            let mut filter = Filter::default();
            assert!(filter.clean(format!("{start}{}", "0".repeat(1 << 16)).as_bytes()).is_empty());
            assert!(filter.held.len() + filter.start.len() <= 2 * MAX_HELD);
        }
    }
}
