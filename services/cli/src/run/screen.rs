//! Follows the modes that a workload sets on the terminal, so that they can be undone if it cannot.

use std::collections::BTreeMap;

use anstyle_parse::{Params, Parser, Perform};

const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
/// The private modes that a shell has off: cursor keys, reverse video, origin, each kind of mouse and
/// focus report, pasting, synchronised output, and reports of themes and sizes.
const USUALLY_OFF: [u16; 18] =
    [1, 5, 6, 9, 66, 1000, 1001, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016, 2004, 2026, 2031];
/// Wrapping, and the cursor.
const USUALLY_ON: [u16; 2] = [7, 25];
/// Terminals keep no more than this of the keyboard's stack.
const MAX_KEYBOARD_MODES: usize = 16;

#[derive(Default)]
pub struct Screen {
    parser: Parser,
    modes: Modes,
}

#[derive(Default)]
struct Modes {
    /// By a name for each mode that is not as a shell has it: what set it, and what undoes that.
    changed: BTreeMap<String, (String, String)>,
    /// The sequence that entered the alternate screen, while that is shown.
    alternate: Option<u16>,
    /// The flags pushed by kitty's keyboard protocol, on the main screen and on the alternate one.
    keyboard: [Vec<u16>; 2],
    /// The output may have ended within a sequence.
    is_within_sequence: bool,
}

impl Screen {
    pub fn follow(&mut self, output: &[u8]) {
        const ESCAPE: u8 = 0x1b;
        for byte in output {
            self.parser.advance(&mut self.modes, *byte);
            self.modes.is_within_sequence |= *byte == ESCAPE;
        }
    }

    /// What gives the terminal back as a shell expects it. Empty if the workload has done so itself.
    pub fn undoing(&self) -> String {
        let Modes { changed, alternate, keyboard, is_within_sequence } = &self.modes;
        let pop = |stack: &[u16]| {
            if stack.is_empty() { String::new() } else { format!("\x1b[<{}u", stack.len()) }
        };
        // CAN abandons a sequence that has begun.
        let mut undoing = String::from(if *is_within_sequence { "\x18" } else { "" });
        if let Some(mode) = alternate {
            undoing += &format!("{}\x1b[?{mode}l", pop(&keyboard[1]));
        }
        undoing += &pop(&keyboard[0]);
        undoing.extend(changed.values().map(|(_, undo)| undo.as_str()));
        undoing
    }

    /// What brings the workload's modes back after `undoing`.
    pub fn redoing(&self) -> String {
        let Modes { changed, alternate, keyboard, .. } = &self.modes;
        let push =
            |stack: &[u16]| String::from_iter(stack.iter().map(|flags| format!("\x1b[>{flags}u")));
        let mut redoing = push(&keyboard[0]);
        if let Some(mode) = alternate {
            redoing += &format!("\x1b[?{mode}h{}", push(&keyboard[1]));
        }
        redoing.extend(changed.values().map(|(set, _)| set.as_str()));
        redoing
    }
}

impl Modes {
    fn note(&mut self, name: &str, is_usual: bool, set: String, undo: &str) {
        if is_usual {
            self.changed.remove(name);
        } else {
            self.changed.insert(name.into(), (set, undo.into()));
        }
    }

    fn private_mode(&mut self, mode: u16, is_on: bool) {
        let usual = USUALLY_ON.contains(&mode);
        let sequence = |is_on| format!("\x1b[?{mode}{}", if is_on { 'h' } else { 'l' });
        if ALTERNATE_SCREENS.contains(&mode) {
            self.alternate = is_on.then_some(mode);
        } else if usual || USUALLY_OFF.contains(&mode) {
            self.note(&mode.to_string(), is_on == usual, sequence(is_on), &sequence(usual));
        }
    }
}

impl Perform for Modes {
    fn print(&mut self, _: char) {
        self.is_within_sequence = false;
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        self.is_within_sequence = false;
        let numbers = Vec::from_iter(params.iter().filter_map(|param| param.first().copied()));
        let [first, second] = [0, 1].map(|place| numbers.get(place).copied().unwrap_or_default());
        let keyboard = &mut self.keyboard[usize::from(self.alternate.is_some())];
        match (intermediates, action) {
            (b"?", b'h' | b'l') => {
                numbers.iter().for_each(|mode| self.private_mode(*mode, action == b'h'))
            }
            (b">", b'u') if keyboard.len() < MAX_KEYBOARD_MODES => keyboard.push(first),
            (b"<", b'u') => keyboard.truncate(keyboard.len().saturating_sub(first.max(1).into())),
            (b"=", b'u') if keyboard.is_empty() => {
                self.note("keys", first == 0, format!("\x1b[={first}u"), "\x1b[=0u")
            }
            (b">", b'm') if first == 4 => {
                self.note("other keys", second == 0, format!("\x1b[>4;{second}m"), "\x1b[>4m")
            }
            (b" ", b'q') => self.note("cursor", first == 0, format!("\x1b[{first} q"), "\x1b[0 q"),
            // Setting the margins moves the cursor, so its place is saved around that.
            (b"", b'r') => self.note(
                "margins",
                (first, second) == (0, 0),
                format!("\x1b7\x1b[{first};{second}r\x1b8"),
                "\x1b7\x1b[r\x1b8",
            ),
            (b"", b'm') => {
                self.note("style", numbers.iter().all(|it| *it == 0), String::new(), "\x1b[m")
            }
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, byte: u8) {
        self.is_within_sequence = false;
        match (intermediates, byte) {
            (b"", b'=' | b'>') => self.note("keypad", byte == b'>', "\x1b=".into(), "\x1b>"),
            (b"(", _) => self.note("characters", byte == b'B', String::new(), "\x1b(B"),
            (b"", b'c') => *self = Self::default(),
            _ => {}
        }
    }

    fn osc_dispatch(&mut self, _: &[&[u8]], _: bool) {
        self.is_within_sequence = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(output: &str) -> Screen {
        let mut screen = Screen::default();
        output.as_bytes().chunks(3).for_each(|piece| screen.follow(piece));
        screen
    }

    #[test]
    fn only_what_is_left_on_is_undone_and_each_screen_has_its_own_keyboard() {
        let on = "\x1b[>1u\x1b[?1049h\x1b[>7u\x1b[?1000;1006h\x1b[?25l\x1b[31mé";
        let undoing = after(on).undoing();
        assert_eq!(undoing, "\x1b[<1u\x1b[?1049l\x1b[<1u\x1b[?1000l\x1b[?1006l\x1b[?25h\x1b[m");
        assert_eq!(after(&format!("{on}{undoing}")).undoing(), "");
        assert_eq!(after(&after(on).redoing()).undoing() + "\x1b[m", undoing);
    }

    #[test]
    fn a_sequence_that_was_cut_short_is_abandoned() {
        assert_eq!(after("\x1b]0;a title").undoing(), "\x18");
        assert_eq!(after("\x1b]0;a title\x07plain\n").undoing(), "");
    }
}
