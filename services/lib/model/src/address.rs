//! Which addresses lead somewhere other than the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Public,
    Private,
    Loopback,
    /// Link-local, and the other addresses where clouds serve instance credentials.
    LinkLocal,
}

impl Reach {
    pub fn name(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link-local or cloud metadata",
        }
    }
}

/// The first match decides. Reserved, documentation and multicast ranges count as private.
const RANGES: &[(&str, Reach)] = &[
    ("169.254.0.0/16", Reach::LinkLocal),
    ("100.100.100.200/32", Reach::LinkLocal),
    ("168.63.129.16/32", Reach::LinkLocal),
    ("fd00:ec2::/32", Reach::LinkLocal),
    ("fe80::/10", Reach::LinkLocal),
    ("127.0.0.0/8", Reach::Loopback),
    // Linux connects the unspecified address to the host itself.
    ("0.0.0.0/8", Reach::Loopback),
    ("::/127", Reach::Loopback),
    ("10.0.0.0/8", Reach::Private),
    ("100.64.0.0/10", Reach::Private),
    ("172.16.0.0/12", Reach::Private),
    ("192.0.0.0/24", Reach::Private),
    ("192.0.2.0/24", Reach::Private),
    ("192.88.99.0/24", Reach::Private),
    ("192.168.0.0/16", Reach::Private),
    ("198.18.0.0/15", Reach::Private),
    ("198.51.100.0/24", Reach::Private),
    ("203.0.113.0/24", Reach::Private),
    ("224.0.0.0/3", Reach::Private),
    ("0.0.0.0/0", Reach::Public),
    ("2001::/23", Reach::Private),
    ("2001:db8::/32", Reach::Private),
    ("3fff::/20", Reach::Private),
    ("2000::/3", Reach::Public),
];

static NETWORKS: LazyLock<Vec<(IpNet, Reach)>> = LazyLock::new(|| {
    RANGES.iter().filter_map(|(range, reach)| Some((range.parse().ok()?, *reach))).collect()
});

pub fn classify(address: IpAddr) -> Reach {
    let address = match address {
        IpAddr::V6(v6) => embedded_v4(v6).map_or(address, IpAddr::V4),
        IpAddr::V4(_) => address,
    };
    NETWORKS.iter().find(|(net, _)| net.contains(&address)).map_or(Reach::Private, |found| found.1)
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address stands for.
fn embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some((u32::from(high) << 16 | u32::from(low)).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Reach::*, *};

    #[test]
    fn every_range_parses() {
        assert_eq!(NETWORKS.len(), RANGES.len());
    }

    #[test]
    fn classifies_each_spelling_of_an_inside_address() {
        let cases = [
            (Public, "8.8.8.8 172.15.255.255 172.32.0.0 100.128.0.0 2606:4700::1 64:ff9b::808:808"),
            (Private, "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.1 224.0.0.1"),
            (Private, "255.255.255.255 fc00::1 fd12::1 ff02::1 ::ffff:10.0.0.1 2002:c0a8:101::1"),
            (Private, "2001::1 ::10.0.0.1 64:ff9b:1::1"),
            (Loopback, "127.0.0.1 127.255.0.9 0.0.0.0 :: ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1"),
            (LinkLocal, "169.254.169.254 fe80::1 ::ffff:169.254.0.1 fd00:ec2::254 100.100.100.200"),
        ];
        for (reach, addresses) in cases {
            for address in addresses.split(' ') {
                assert_eq!(classify(address.parse().unwrap()), reach, "{address}");
            }
        }
    }
}
