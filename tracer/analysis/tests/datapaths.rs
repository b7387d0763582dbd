//! The programs that podpath finds in recordings of the labs.

use podpath_analysis::{
    Mode::*,
    Program::*,
    testing::{fixture_report, fixtures},
};

#[test]
fn each_lab_is_named_for_what_it_copies() {
    let labs: [(&str, &[_]); 8] = [
        ("eni-missing-rule.doctor", &[(AwsCni, None), (KubeProxy, Some(Iptables))]),
        ("calico-guards.", &[(AwsCni, None), (Calico, Some(PolicyOnly)), (KubeProxy, Some(Iptables))]),
        ("tunnel-ipip.", &[(Calico, Some(Ipip))]),
        ("encrypted-wireguard.", &[(Calico, Some(Wireguard))]),
        ("device-netkit.", &[(Cilium, Some(Geneve))]),
        ("daemon-ovn.", &[(Ovn, Some(Geneve))]),
        ("kube-router.", &[(KubeRouter, Some(Routed)), (KubeProxy, Some(Iptables))]),
        ("node-local-dns.", &[(Flannel, Some(Vxlan)), (KubeProxy, Some(Nftables)), (NodeLocalDns, None)]),
    ];
    let folders = fixtures();
    for (start, expected) in labs {
        let folder = folders.iter().find(|folder| folder.file_name().unwrap().to_string_lossy().starts_with(start));
        let report = fixture_report(folder.expect(start));
        let found: Vec<_> = report.recordings[0].datapaths.iter().map(|found| (found.program, found.mode)).collect();
        assert_eq!(found, expected, "{start}");
    }
}
