//! Blanks secrets out of a reply as it streams. Each becomes as many `*` as it had bytes, so that
//! every length in the reply stays true.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const SHORTEST_PART: usize = 8;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Default)]
pub struct Scrubber {
    needles: Vec<Finder<'static>>,
    /// The printable end of what has come so far, in which a secret could start.
    held: Vec<u8>,
    pub found: u64,
}

impl Scrubber {
    /// In each spelling in which servers commonly echo a credential.
    pub fn add(&mut self, value: &str) {
        let json = serde_json::Value::from(value).to_string();
        let json = &json[1..json.len() - 1];
        let encoded =
            [RESERVED, NON_ALPHANUMERIC].map(|set| utf8_percent_encode(value, set).to_string());
        let others = [
            value.into(),
            json.into(),
            json.replace('/', "\\/"),
            hex::encode(value),
            hex::encode_upper(value),
        ];
        encoded.iter().chain(&others).for_each(|it| self.add_exactly(it.as_bytes()));
        // Encoders differ in which marks they escape, and leave what is between them alone.
        let parts = value.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
        parts.filter(|it| it.len() >= SHORTEST_PART).for_each(|it| self.add_exactly(it.as_bytes()));
        // Base64 depends on where the value starts. These are the characters that it alone decides.
        for offset in 0..3 {
            let shifted = [&[0; 2][..offset], value.as_bytes()].concat();
            let own = (offset * 4).div_ceil(3)..shifted.len() * 4 / 3;
            for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
                self.add_exactly(&engine.encode(&shifted).as_bytes()[own.clone()]);
            }
        }
    }

    pub fn add_exactly(&mut self, bytes: &[u8]) {
        if self.needles.iter().all(|it| it.needle() != bytes) {
            self.needles.push(Finder::new(bytes).into_owned());
            self.needles.sort_by_key(|it| std::cmp::Reverse(it.needle().len()));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.needles.is_empty()
    }

    pub fn blank(&mut self, bytes: &mut [u8]) {
        for finder in &self.needles {
            let mut from = 0;
            while let Some(at) = finder.find(&bytes[from..]) {
                from += at + finder.needle().len();
                bytes[from - finder.needle().len()..from].fill(b'*');
                self.found += 1;
            }
        }
    }

    /// What may be passed on now.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        if self.is_idle() {
            return piece;
        }
        let mut bytes = [&*std::mem::take(&mut self.held), &piece].concat();
        self.blank(&mut bytes);
        let longest = self.needles.first().map_or(1, |it| it.needle().len());
        // Whatever it says. If only a secret's own start were kept back, an agent that can choose how
        // a reply ends could tell a right guess by where the pieces are cut.
        let tail =
            bytes.iter().rev().take(longest - 1).take_while(|it| (b' '..=b'~').contains(*it));
        self.held = bytes.split_off(bytes.len() - tail.count());
        bytes.into()
    }

    /// At the end of a body or a message.
    pub fn flush(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }

    pub fn headers(&mut self, headers: &mut HeaderMap) {
        if self.is_idle() {
            return;
        }
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.blank(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
        let holds_one = |name: &str| {
            self.needles
                .iter()
                .any(|it| name.contains(&*String::from_utf8_lossy(it.needle()).to_lowercase()))
        };
        for name in Vec::from_iter(headers.keys().filter(|it| holds_one(it.as_str())).cloned()) {
            headers.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    const VALUE: &str = "k3y/with+odd\"bytes?>";

    fn scrubbed(text: &str, size: usize) -> String {
        let mut scrubber = Scrubber::default();
        scrubber.add(VALUE);
        let mut out = Vec::from_iter(
            text.as_bytes().chunks(size).flat_map(|it| scrubber.feed(it.to_vec().into())),
        );
        out.extend(scrubber.flush());
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_secret_is_blanked_wherever_the_stream_is_cut() {
        let (text, blank) = (format!("k3y {VALUE}{VALUE} k3y/"), "*".repeat(2 * VALUE.len()));
        (1..=text.len())
            .for_each(|size| assert_eq!(scrubbed(&text, size), format!("k3y {blank} k3y/")));
    }

    #[test]
    fn e4_so_is_each_common_encoding() {
        let basic =
            ["a", "ab", "abc"].map(|user| BASE64_STANDARD.encode(format!("{user}:{VALUE}!")));
        let others =
            ["k3y%2Fwith%2Bodd%22bytes%3F%3E", r#"k3y\/with+odd\"bytes?>"#].map(String::from);
        for text in basic.iter().chain(&others) {
            assert!(scrubbed(text, 3).contains(&"*".repeat(VALUE.len())), "{text}");
        }
    }

    #[test]
    fn p6_where_a_reply_is_cut_says_nothing_of_the_secret_and_a_whole_line_is_not_held_back() {
        let passed = |text: &'static str| {
            let mut scrubber = Scrubber::default();
            scrubber.add(VALUE);
            scrubber.feed(text.into())
        };
        assert_eq!(passed("line\nk3y/"), passed("line\nk3z/"));
        assert_eq!(passed("data: k3y\n\n"), "data: k3y\n\n");
    }

    #[test]
    fn an_encoder_of_any_habits_leaves_no_long_part_of_it() {
        let mut scrubber = Scrubber::default();
        scrubber.add("first0part/second0part==");
        let mut echo = *br"first0part%2fsecond0part\u003d\u003d";
        scrubber.blank(&mut echo);
        assert_eq!(&echo, br"**********%2f***********\u003d\u003d");
    }
}
