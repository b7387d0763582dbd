//! What to change. podpath prints advice, and never acts on it.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{Encapsulation, Mac, ObjectName, Protocol, RouteKind, Rule, TableId, Tunnel};

use super::{
    AddressFamily, Author, CalicoGuard, Device, NamedRule, NeighbourEntry, PolicyCheck, PolicySelection, Program,
    RoutingRule, Traffic,
};
use crate::flow::DropKind;

#[derive(Clone, Debug, Default)]
pub struct Advice {
    /// In the order to try them.
    pub quick: Vec<QuickFix>,
    pub permanent: Option<PermanentFix>,
}

impl Advice {
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.quick.iter().filter_map(QuickFix::command)
    }

    /// The commands are right, and not enough by themselves.
    pub(crate) fn mark_as_partial(&mut self) {
        for step in &mut self.quick {
            if let QuickFix::Run(command) = step {
                *step = QuickFix::RunFirst(command.clone());
            }
        }
    }

    /// For a port that only podpath uses. Opening it would mend nothing.
    pub(crate) fn without_port(&mut self, port: u16) {
        let names_it = |step: &QuickFix| match step {
            QuickFix::Run(Command { edit, .. }) | QuickFix::RunFirst(Command { edit, .. }) => match edit {
                Edit::AcceptAhead { traffic, .. } => traffic.port == Some(port),
                Edit::FirewalldOpenPort { port: own, .. } | Edit::UfwAllow { port: own, .. } => *own == Some(port),
                _ => false,
            },
            QuickFix::Do(Task::AllowInNetwork { port: own, .. }) => *own == Some(port),
            _ => false,
        };
        if self.quick.iter().any(names_it) {
            self.quick.retain(|step| !names_it(step) && !matches!(step, QuickFix::Do(Task::RunIfTrafficIsWanted)));
            self.quick.insert(0, Task::AllowEveryPort.into());
        }
    }
}

#[derive(Clone, Debug)]
pub enum QuickFix {
    Run(Command),
    /// A command that only prepares for a task after it.
    RunFirst(Command),
    Check(NextCheck),
    Do(Task),
    /// Open the side that the NetworkPolicies deny.
    Allow(Box<PolicyCheck>),
}

impl QuickFix {
    pub fn command(&self) -> Option<&Command> {
        if let Self::Run(command) = self { Some(command) } else { None }
    }
}

impl From<Command> for QuickFix {
    fn from(command: Command) -> Self {
        Self::Run(command)
    }
}

impl From<NextCheck> for QuickFix {
    fn from(check: NextCheck) -> Self {
        Self::Check(check)
    }
}

impl From<Task> for QuickFix {
    fn from(task: Task) -> Self {
        Self::Do(task)
    }
}

/// A change that mends the fault, and that one shell command makes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub site: Site,
    pub edit: Edit,
}

/// The network namespace that a command is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    /// By its name, or else its address.
    Node(String),
    Pod(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    SetLinkUp {
        device: Device,
    },
    SetMaster {
        device: Device,
        bridge: Device,
    },
    AddAddress {
        address: IpNet,
        device: Device,
    },
    AddRoute {
        prefix: IpNet,
        gateway: Option<IpAddr>,
        device: Device,
        table: TableId,
    },
    /// The one that makes an address the namespace's own.
    AddLocalRoute {
        address: IpAddr,
        device: Device,
    },
    DeleteRoute {
        prefix: IpNet,
        table: TableId,
        metric: u32,
        kind: RouteKind,
        /// It tells the route from another with the same prefix and metric.
        device: Option<Device>,
    },
    AddRule(RoutingRule),
    DeleteRule(Rule),
    /// A permanent entry.
    SetNeighbour {
        address: IpAddr,
        mac: Mac,
        device: Device,
    },
    SetFdbEntry {
        mac: Mac,
        device: Device,
        remote: IpAddr,
    },
    /// Makes the default route prefer this source address.
    SendFrom {
        source: IpAddr,
        gateway: IpAddr,
        device: Device,
    },
    SetMac {
        device: Device,
        mac: Mac,
    },
    EnableHairpin {
        device: Device,
    },
    SetSysctl {
        name: String,
        value: i64,
    },
    DeleteFirewallRule(Box<NamedRule>),
    /// Just ahead of the rule, or for a policy at the end of its chain.
    AcceptAhead {
        rule: Box<NamedRule>,
        traffic: Traffic,
    },
    FirewalldTrust {
        source: IpNet,
    },
    FirewalldOpenPort {
        zone: String,
        source: IpNet,
        protocol: Protocol,
        /// `None` for a tunnel's protocol that has no ports.
        port: Option<u16>,
    },
    UfwRouteFrom {
        source: IpNet,
    },
    UfwAllow {
        direction: UfwDirection,
        source: IpNet,
        to: IpAddr,
        protocol: Protocol,
        /// `None` for ESP and protocol 41.
        port: Option<u16>,
    },
    DeleteUdpConntrackEntries {
        service: IpAddr,
        backend: IpAddr,
    },
    DisableChecksumOffload {
        device: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UfwDirection {
    In,
    Out,
    Routed,
}

/// A command that changes nothing, and leads further.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextCheck {
    /// `podpath why` on the pod's node.
    Why {
        pod: String,
    },
    /// The plugin's `why`, for a pod that may be on another node.
    PluginWhy {
        pod: ObjectName,
    },
    DescribePod {
        pod: ObjectName,
    },
    ListPodLabels {
        namespace: String,
    },
}

/// Something for a person to do. What it leaves unnamed is the finding's culprit, source, destination or node.
#[derive(Clone, Debug)]
pub enum Task {
    CorrectNeighbourEntry(NeighbourEntry),
    CorrectSendersNeighbourEntry {
        sender: Mac,
        sent_to: Mac,
    },
    CheckNeighbour(IpAddr),
    CheckEndpointsExist,
    FitMtu {
        device: Device,
        mtu: u32,
    },
    FindPathMtu {
        device: Device,
        to: String,
        largest_passed: u32,
        smallest_lost: u32,
    },
    RaiseBandwidthLimit,
    LengthenQueue(Device),

    /// It writes the routes, tunnel entries and rules that are missing.
    RestartCniAgent(Option<Program>),
    /// It writes its firewall rules again.
    RestartOwner(super::RuleOwner),
    RecreateForNewAddress,
    RenewTunnelMac(Device),
    UseCurrentAddress,
    RestoreCarrier(Device),
    RestoreUplink(Device),
    RecreateOrRestart,
    ReviewRule(Box<NamedRule>),
    LookForLoss,
    LookForSporadicLoss,
    CheckWayBack {
        from: IpAddr,
        to: IpAddr,
    },
    /// With that of the permanent neighbour entry.
    CompareMac {
        address: IpAddr,
        device: Device,
    },
    CorrectRouting {
        source: IpAddr,
        owner: Option<Device>,
    },
    DeleteRejectingRoute(AddressFamily),
    RestoreNodeRoute(AddressFamily),
    RestorePodRoute(AddressFamily),
    AcceptRouterAdvertisements,

    /// It comes before commands that open a firewall.
    RunIfTrafficIsWanted,
    /// Through its owner, if it has one.
    ChangeRule(Box<NamedRule>),
    SatisfyCalico(CalicoGuard),
    WatchCounters(Box<NamedRule>),
    AllowInNetworkPolicy,
    /// It names the policy.
    ChangeDenyRule(String),
    /// It has the queue's number.
    CheckQueueReader(u16),
    RestartLocalDnsCache,
    /// Either end's policies can be the ones that deny it.
    CheckNetworkPolicies {
        from: String,
        to: String,
    },
    AllowInOneOf(PolicySelection),
    /// No NetworkPolicy denies it, and this CNI did.
    FindOtherPolicy(Option<Program>),
    ReplaceIpBlock,
    ReadCiliumLog,
    WidenSnat,

    CheckSelectorAndReadiness,
    CorrectSelector,
    RunLocalEndpoint,
    UseServicePort,
    ConnectInsteadOfPing,
    ResolveServiceAgain,
    WidenSourceRanges,
    NameContainerPort,
    NameSlicePort,
    RestartKubeProxy,
    CheckServiceAndKubeProxy,
    SendKeepAlives,
    SetTargetPort,
    UseListeningPort,
    ListenOnAll(AddressFamily),
    CheckListener,
    CheckProcess,
    RestartOrScale,
    TestThroughProxy,
    ReadProxyLog,
    /// The server's proxy may insist on mutual TLS.
    JoinMesh,
    ReadServerLog,
    FindWhyItHangs,
    UseOtherScheme,
    TryWithOwnClient,
    RenewCertificate,
    UseCertifiedName,
    FindMiddlebox,
    CheckMtuBack,
    /// The pods' packets of up to this size get through.
    FitPathMtu(u32),
    RepeatTest,
    AllowEveryPort,
    StartProxy,

    AllowInNetwork {
        from: IpAddr,
        to: IpAddr,
        protocol: Protocol,
        port: Option<u16>,
    },
    AllowTunnel(Tunnel),
    DisableSourceCheck,
    /// Run podpath on the node that has this address.
    TraceThere(IpAddr),
    CheckRefusingHost,
    CheckTunnelPeer(Tunnel),
    MatchTunnels {
        peer: IpAddr,
    },
    /// The tunnel's name on the peer is taken to be the same as here.
    CheckPeersTunnelName,
    SetWireGuardPeer(Option<Program>),
    CompareKeys(Encapsulation),
    RestoreIpsecState,
    RebuildBridge(Device),
    RestoreOvsPort,
    RelieveAllowance(Allowance),

    CheckName,
    ReadDnsLog,
    CheckDnsUpstream,
    EscapeSearchDomain,
    ReadCniLog,
    ReadAwsCniLog,
    ReadPodEvents,
    AskFromAnotherPod,
    RecordOrRecreate,
    FreeSourcePorts,
    UseOtherFamily(AddressFamily),
    LookForSocketFilter,
    CompareBalancer,
    /// The device is a pod's subinterface.
    RestoreParent(Device),
    LowerNestedMtu(u32),
    RecreateForBranchEni,
    InspectDevice(Device),
    RouteAwayFrom(Device),
    AvoidFragments,
    LookForInterceptor,
    /// They ran at that device after podpath had seen the packet there.
    CheckEgressPrograms {
        device: Device,
        programs: Vec<String>,
    },
    LookForInterceptorInPod,
    CheckReceiver,
    TraceLess,
    FollowAlways,
    RestoreAccess,
    RaiseTtl,
    FindLoop,
    BreakLoop {
        destination: IpAddr,
        next_hop: Option<IpAddr>,
    },
    /// The usual remedy for such a drop.
    ForDrop(DropKind),
    Inbound(super::InboundTask),
    Symptom(super::SymptomTask),
}

/// What AWS limits for an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    LinkLocal,
    Conntrack,
}

/// What keeps the fault from coming back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PermanentFix {
    /// It has undone the CNI's work, or may have.
    Restrain(Author),
    KeepCniAgentRunning {
        may_use_bgp: bool,
    },
    FindWhatFlushesRules,
    KeepPodSysctl,
    OneOwnerForEachAddress,
    UniqueMachineIds,
    FitCniMtu,
    SameMtuEverywhere,
    EnableHairpinInCni,
    LoadBridgeNetfilter,
    FindHardeningFile,
    KeepLooseReversePath,
    FindRuleAuthor,
    KeepInFirewalld,
    KeepInUfw,
    /// For IPIP, which its commands cannot name.
    KeepInUfwFile,
    AcceptPodsBesideDocker,
    UpgradeKubeProxy,
    SymmetricPath,
    RaiseConntrackLimit {
        has_kube_proxy: bool,
    },
    RaiseNeighbourLimit,
    RaiseIpvsTimeout,
    RaiseBacklog,
    ReuseConnections,
    RaiseReceiveBuffer,
    OpenTunnel(Protocol, Option<u16>),
    SameCniEverywhere,
    UpgradeDriver,
    CniDisablesSourceCheck(Option<Program>),
    AwsCniPermissions,
}
