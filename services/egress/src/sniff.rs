//! Tells web traffic from other protocols by the first bytes that a client sends.

pub const TLS_HANDSHAKE: u8 = 22;
const MAX_LINE_BYTES: usize = 64 << 10;
const VERSION: &[u8] = b"HTTP/";

#[derive(Default)]
pub struct Sniffer {
    pub seen: Vec<u8>,
    /// Servers skip blank lines before a request.
    has_begun: bool,
}

/// Whether the first slash of a line, after `before`, is that of a request's target.
fn starts_a_request(before: &[u8]) -> bool {
    let words = before.strip_suffix(b"http:").or(before.strip_suffix(b"https:")).unwrap_or(before);
    let method = words.trim_ascii();
    words.ends_with(b" ") && method.len() >= 3 && method.iter().all(u8::is_ascii_uppercase)
}

impl Sniffer {
    /// Whether it is TLS or HTTP, once that is known. Until then no server has a whole request, so
    /// the bytes can be sent on, and no protocol is kept waiting.
    pub fn feed(&mut self, piece: &[u8]) -> Option<bool> {
        let start = self.seen.len();
        self.seen.extend(piece);
        for (at, byte) in (start..).zip(piece) {
            let ends = &self.seen[(at + 1).saturating_sub(VERSION.len())..=at];
            match *byte {
                TLS_HANDSHAKE if at == 0 => return Some(true),
                _ if ends.eq_ignore_ascii_case(VERSION) || at >= MAX_LINE_BYTES => {
                    return Some(true);
                }
                // Some servers take a request that names no version, or that of another protocol.
                b'/' if starts_a_request(&self.seen[..at]) => return Some(true),
                0 => return Some(false),
                b'\n' if self.has_begun => return Some(false),
                _ => self.has_begun |= !byte.is_ascii_whitespace(),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn m4_web_traffic_is_known_however_its_bytes_are_split() {
        let cases: [(&[u8], _); 8] = [
            (b"POST /v1/chat/completions\r\n", Some(true)),
            (b"POST http://a/v1/messages RTSP/1.0\r\n", Some(true)),
            (b"\r\n\r\npost /\xff http/1.1\r\n", Some(true)),
            (b"\x16\x03\x01", Some(true)),
            (b"SSH-2.0-OpenSSH\r\nGET / HTTP/1.1", Some(false)),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Some(false)),
            (b"*1\r\n$4\r\nPING\r\n", Some(false)),
            (b"ping", None),
        ];
        for (bytes, is_web) in cases {
            for size in 1..=bytes.len() {
                let mut sniffer = Sniffer::default();
                assert_eq!(bytes.chunks(size).find_map(|it| sniffer.feed(it)), is_web);
            }
        }
    }
}
