//! The words that a redacted recording may keep. Any word that is not listed here is replaced.
//!
//! A cause that recognises a chain name, a comment or a kernel function needs its words here.

use std::sync::LazyLock;

use foldhash::HashMap;

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vocabulary {
    /// For the names that people choose, and for comments, which quote those names.
    Names,
    /// For the names of tables, chains, programs and things in the kernel.
    System,
    /// For error messages and Kubernetes events.
    Messages,
}

/// Kubernetes' own components, and the words in the comments of kube-proxy, the CNIs and the service meshes.
const NAMES: &str = "\
    a accept accepted all allow an and any apiserver app aws azure block bond br bridge by cali calico cbr chain cil cilium \
    cluster cni coredns default deny destination destined dns docker drop dropped dummy egress end endpoint endpoints eni \
    eth external failed firewall firewalld flannel flanneld for forward forwarding from fw has host http https icmp if in \
    ingress init io ip ipv4 ipv6 ipvs is istio k8s knp kns kube kubelet kubernetes lb linkerd lo loadbalancer local lxc \
    masq masquerade match matched name namespace nat network networkd networkmanager networkpolicy no node nodelocaldns \
    nodeport nodeports nw of or output packet packets passed pod pods policies policy port portals ports postrouting \
    profile profiles proxy redirect reject return rule rules run service services snat source start svc system systemd \
    tcp the through tier to traffic tw udp ufw unnamed v4 v6 veth vlan vxlan with \
    konnectivity metadata pri pro allowed feeder hosts interface non originating router unknown workloads";

const FIREWALLS: &str = "\
    after before canary check closed connections connmark consul container ctstate dispatch divert dnat ext failsafe \
    filter forwarded fwd gi go health helper hep hostport hp inbound input ips isolation kuma limit logging loop mangle \
    mark mesh multiport netpol nft not nwplcy out outbound outgoing pi po post postrtg pre prerouting prert \
    public raw router security sep set setmark stage svl tproxy trusted user vpc wl wireguard workload zone zones \
    antrea multi npc npm pol weave bridges fwdi old ranges skip ufw6 \
    genev common int subnets nfqnl ovn ovn0 reinject";

/// Matches, targets, expressions, qdiscs, tc programs and a NIC's counters.
const KERNEL_OBJECTS: &str = "\
    addrtype allowance basic bfifo bitwise bpf bw byteorder cake cgroup cmp codel comment connbytes connlimit conntrack \
    ct dscp ena exceeded exthdr fast fib flower fq handle hash hashlimit head htb icmp6 immediate iprange iptables length \
    linklocal lookup mac matchall meta mq netdev netem netmap nfacct nfqueue noqueue numgen overlay owner payload pfifo \
    physdev pkttype pps prio queue quota range rate recent redir rpfilter rt sfq socket state statistic string target tbf \
    tc tcpmss time ttl u32 xt";

/// The kernel functions that drop packets or that podpath attaches to.
const KERNEL_FUNCTIONS: &str = "\
    ack action arp backlog cb child classify close cold common conn constprop consume core data deliver destroy destruct \
    dev direct discard disconnect do done dst enqueue err error established eval event expire fib4 fib6 fin finish \
    finish2 flood flush frag fragment frame free gro gso hook icmpv6 inet inet6 internal invalidate ip6 isra kfree kill \
    lib list mc napi ndisc neigh net netif netkit nf ofo one output2 part ping pkt process protocol prune purge qdisc \
    queues rawv6 rbtree rcu rcv reason receive release report req request reset resolve route routing rx sch segment send sk skb \
    skb2 slow sock stream sublist table tcf timewait tpacket tun tunnel tx udp4 udp6 udpv6 unicast unreach validate write \
    xfrm xmit \
    decrypt encap esp esp6 geneve ipip ovs recv tunnel4 tunnel46 tunnel6 tunnel64 xfrm4 xfrm6 xfrmi execute actions";

/// The C library's errors, DNS response codes, the reasons in pods' statuses and events, and podpath's own sentences.
const MESSAGES: &str = "\
    abort aborted add address addresses already answer are argument assign at attach available bad be because broken \
    buffer busy call can cannot changes cmd code connect connection containercreating context could counter \
    crashloopbackoff create createcontainerconfigerror createcontainererror deadline denied desc descriptor device \
    devices dial directory does down enter errimagepull evicted exists failedcreatepodsandbox failedmount \
    failedscheduling family file files filters format formaterror formerr found function gives gone hides image \
    imagepullbackoff inferred insufficient interrupted interrupting invalid invalidimagename it its kallsyms kept \
    kernel kprobes kptr links listeners listening listenoverflows load loaded long longer many memory message missing \
    module more most mount neighbour neighbours netlink networknotready networkplugin networkpluginnotready nftables \
    nodes noerror none notimp notimplemented now nsid nxdomain on open operation os peer pending permission \
    permitted pid place plugin \
    podinitializing podpath proc pull qdiscs read ready refused requested resource restrict returned routes rpc \
    ruleset runcontainererror running s sandbox server servfail setup sizes so sockets something space status such \
    supported symbols sys sysctls tables tell temporarily than that there they this timed timeout too traces type \
    unavailable unexpected unknown unreachable unschedulable up use virtual volume was whether without";

/// These are kept with one or two digits after them too, as in `eth0`.
const NUMBERED_DEVICES: [&str; 17] = [
    "bond", "br", "cbr", "cni", "docker", "dummy", "em", "eni", "eno", "ens", "eth", "ipvs", "tunl", "veth", "vlan",
    "vxlan", "wg",
];

static NARROWEST: LazyLock<HashMap<&str, Vocabulary>> = LazyLock::new(|| {
    let lists = [
        (NAMES, Vocabulary::Names),
        (FIREWALLS, Vocabulary::System),
        (KERNEL_OBJECTS, Vocabulary::System),
        (KERNEL_FUNCTIONS, Vocabulary::System),
        (MESSAGES, Vocabulary::Messages),
    ];
    let mut narrowest = HashMap::default();
    for (list, vocabulary) in lists {
        for word in list.split_whitespace() {
            narrowest.entry(word).or_insert(vocabulary);
        }
    }
    narrowest
});

impl Vocabulary {
    pub fn contains(self, word: &str) -> bool {
        let stem = word.trim_end_matches(|character: char| character.is_ascii_digit());
        let is_numbered_device = word.len() - stem.len() <= 2 && NUMBERED_DEVICES.contains(&stem);
        is_numbered_device || NARROWEST.get(&*word.to_ascii_lowercase()).is_some_and(|&narrowest| narrowest <= self)
    }
}
