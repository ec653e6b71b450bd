//! Whether a TCP connection is allowed, as a pure function.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::sandbox::network::Reach;
use crate::sandbox::network::hosts::Region;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    /// Allowed if all that listen there belong to the project.
    AskWhoListens,
    RefusePort,
    RefuseHost,
}

/// The address to judge and to dial. The kernel takes "every address" for whichever one the
/// socket is bound to, which the caller could change after the verdict.
pub fn pinned(mut address: SocketAddr) -> SocketAddr {
    if address.ip().to_canonical().is_unspecified() {
        address.set_ip(match address.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        });
    }
    address
}

/// `own` holds the addresses of this machine's interfaces.
pub fn on_connection(reach: &Reach, to: SocketAddr, own: &[IpAddr]) -> Verdict {
    let is_open = reach.hosts.is_open();
    let region = Region::of(to.ip(), own);
    let is_local = to.ip().to_canonical().is_loopback() || is_open && region == Region::ThisMachine;

    if reach.hosts.names(to.ip()) || is_local && reach.ports.contains(&to.port()) {
        Verdict::Allow
    } else if is_local && reach.is_closed {
        Verdict::RefusePort
    } else if is_local {
        Verdict::AskWhoListens
    } else if is_open && region == Region::Elsewhere {
        Verdict::Allow
    } else {
        Verdict::RefuseHost
    }
}

/// Whether a listener could be the one to get a connection.
pub fn may_accept(listener: SocketAddr, to: SocketAddr) -> bool {
    let (host, wanted) = (listener.ip().to_canonical(), to.ip().to_canonical());
    let takes_all = host.is_unspecified() && (host.is_ipv6() || wanted.is_ipv4());
    listener.port() == to.port() && (host == wanted || takes_all)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Verdict::{Allow, AskWhoListens, RefuseHost, RefusePort};
    use super::*;
    use crate::sandbox::network::hosts::AllowedHosts;

    fn reach(hosts: &[&str], is_closed: bool) -> Reach {
        let hosts: Vec<_> = hosts.iter().map(|&host| host.to_owned()).collect();
        Reach { hosts: AllowedHosts::new(&hosts), ports: vec![5432], is_closed }
    }

    #[test]
    fn each_kind_of_address_under_each_setting() {
        let own = ["192.0.2.7".parse().unwrap()];
        let settings = [
            reach(&[], true),
            reach(&[], false),
            reach(&["192.0.2.8"], false),
            reach(&["*"], false),
        ];
        for (address, expected) in [
            ("127.0.0.1:5432", [Allow; 4]),
            ("[::]:5432", [Allow; 4]),
            ("[::ffff:0.0.0.0]:80", [RefusePort, AskWhoListens, AskWhoListens, AskWhoListens]),
            ("192.0.2.7:80", [RefuseHost, RefuseHost, RefuseHost, AskWhoListens]),
            ("192.0.2.8:5432", [RefuseHost, RefuseHost, Allow, Allow]),
            ("192.0.2.9:5432", [RefuseHost, RefuseHost, RefuseHost, Allow]),
            ("169.254.0.9:5432", [RefuseHost; 4]),
        ] {
            let to = pinned(address.parse().unwrap());
            let found = settings.each_ref().map(|reach| on_connection(reach, to, &own));
            assert_eq!(found, expected, "{address}");
        }
    }

    #[test]
    fn a_listener_on_every_address_counts_for_each_that_it_can_take() {
        let accepts = |at: &str, to: &str| may_accept(at.parse().unwrap(), to.parse().unwrap());
        assert!(accepts("[::]:1", "127.0.0.1:1") && accepts("0.0.0.0:1", "[::ffff:127.0.0.1]:1"));
        assert!(!accepts("0.0.0.0:1", "[::1]:1") && !accepts("127.0.0.2:1", "127.0.0.1:1"));
        assert!(!accepts("[::]:1", "[::1]:2"));
    }

    /// Random addresses would nearly all be far away, so these begin as the special ones do.
    fn special_addresses() -> impl Strategy<Value = Ipv4Addr> {
        let beginnings = [[0, 0], [127, 0], [169, 254], [192, 0], [224, 0], [10, 0]];
        (prop::sample::select(beginnings.to_vec()), 0..3_u8, 0..9_u8)
            .prop_map(|([a, b], c, d)| Ipv4Addr::new(a, b, c, d))
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn an_address_is_judged_alike_in_both_families(
            host in special_addresses(),
            port in 5431_u16..5434,
            hosts in prop::sample::subsequence(vec!["*", "one.test", "10.0.1.1"], 0..=3),
        ) {
            let (reach, own) = (reach(&hosts, false), ["192.0.2.7".parse().unwrap()]);
            let verdict = on_connection(&reach, pinned((host, port).into()), &own);
            let mapped = pinned((host.to_ipv6_mapped(), port).into());
            prop_assert_eq!(on_connection(&reach, mapped, &own), verdict);

            let is_local = host.is_loopback() || host.is_unspecified() || own == [host];
            prop_assert!(!is_local || port == 5432 || verdict != Allow);
            prop_assert!(!host.is_link_local() && !host.is_multicast() || verdict == RefuseHost);
        }

        #[test]
        fn with_no_network_only_its_ports_on_loopback_are_left(
            host in special_addresses(),
            port in 5431_u16..5434,
        ) {
            let verdict = on_connection(&reach(&[], true), pinned((host, port).into()), &[]);
            let is_given = (host.is_loopback() || host.is_unspecified()) && port == 5432;
            prop_assert_eq!(matches!(verdict, Allow | AskWhoListens), is_given);
        }

        #[test]
        fn names_open_no_address_to_a_direct_connection(host: IpAddr, port in 5431_u16..5434) {
            let to = pinned((host, port).into());
            let verdict = on_connection(&reach(&["one.test", "*.two.test"], false), to, &[]);
            prop_assert_eq!(verdict == RefuseHost, !to.ip().to_canonical().is_loopback());
            prop_assert!(verdict != Allow || port == 5432);
        }
    }
}
