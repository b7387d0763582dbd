# What kube-proxy made of the lab's Services, from `podpath-lab kube-proxy-rules iptables-nft`.
iptables-nft-restore <<'END'
*mangle
:PREROUTING ACCEPT [0:0]
:INPUT ACCEPT [0:0]
:FORWARD ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:POSTROUTING ACCEPT [0:0]
:KUBE-PROXY-CANARY - [0:0]
COMMIT
*filter
:INPUT ACCEPT [0:0]
:FORWARD ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FIREWALL - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-PROXY-CANARY - [0:0]
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SERVICES - [0:0]
-A INPUT -j KUBE-FIREWALL
-A INPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes load balancer firewall" -j KUBE-PROXY-FIREWALL
-A INPUT -m comment --comment "kubernetes health check service ports" -j KUBE-NODEPORTS
-A INPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes externally-visible service portals" -j KUBE-EXTERNAL-SERVICES
-A FORWARD -m conntrack --ctstate NEW -m comment --comment "kubernetes load balancer firewall" -j KUBE-PROXY-FIREWALL
-A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-A FORWARD -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A FORWARD -m conntrack --ctstate NEW -m comment --comment "kubernetes externally-visible service portals" -j KUBE-EXTERNAL-SERVICES
-A OUTPUT -j KUBE-FIREWALL
-A OUTPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes load balancer firewall" -j KUBE-PROXY-FIREWALL
-A OUTPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m comment --comment "kubernetes forwarding rules" -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m comment --comment "kubernetes forwarding conntrack rule" -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A KUBE-SERVICES -d 10.96.0.23/32 -p tcp -m comment --comment "default/local:http has no local endpoints" -m tcp --dport 80 -j DROP
-A KUBE-SERVICES -d 10.96.0.22/32 -p tcp -m comment --comment "default/empty:http has no endpoints" -m tcp --dport 80 -j REJECT --reject-with icmp-port-unreachable
COMMIT
*nat
:PREROUTING ACCEPT [0:0]
:INPUT ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:POSTROUTING ACCEPT [0:0]
:KUBE-EXT-CDGGSHYLG3RE2FKL - [0:0]
:KUBE-MARK-MASQ - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-PROXY-CANARY - [0:0]
:KUBE-SEP-F6O252NYV2XZ5UN6 - [0:0]
:KUBE-SEP-F7BHZ7WL3PFYMSRY - [0:0]
:KUBE-SEP-KKK6SCI4WIYHH42C - [0:0]
:KUBE-SEP-SUBKORFCT4HMOGCR - [0:0]
:KUBE-SEP-YSWSE7C6TIXI6U43 - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-CDGGSHYLG3RE2FKL - [0:0]
:KUBE-SVC-HJT7Q47QJWZKYPK5 - [0:0]
:KUBE-SVC-KG4FFG6OUY5XUFCU - [0:0]
:KUBE-SVC-NPX46M4PTMTKRN6Y - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A POSTROUTING -m comment --comment "kubernetes postrouting rules" -j KUBE-POSTROUTING
-A KUBE-EXT-CDGGSHYLG3RE2FKL -m comment --comment "masquerade traffic for default/web:http external destinations" -j KUBE-MARK-MASQ
-A KUBE-EXT-CDGGSHYLG3RE2FKL -j KUBE-SVC-CDGGSHYLG3RE2FKL
-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
-A KUBE-NODEPORTS -d 127.0.0.0/8 -p tcp -m comment --comment "default/web:http" -m tcp --dport 30080 -j KUBE-EXT-CDGGSHYLG3RE2FKL
-A KUBE-NODEPORTS -p tcp -m comment --comment "default/web:http" -m tcp --dport 30080 -j KUBE-EXT-CDGGSHYLG3RE2FKL
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --set-xmark 0x4000/0x0
-A KUBE-POSTROUTING -m comment --comment "kubernetes service traffic requiring SNAT" -j MASQUERADE --random-fully
-A KUBE-SEP-F6O252NYV2XZ5UN6 -s 10.244.2.7/32 -m comment --comment "default/flaky:http" -j KUBE-MARK-MASQ
-A KUBE-SEP-F6O252NYV2XZ5UN6 -p tcp -m comment --comment "default/flaky:http" -m tcp -j DNAT --to-destination 10.244.2.7:8080
-A KUBE-SEP-F7BHZ7WL3PFYMSRY -s 10.244.1.6/32 -m comment --comment "default/web:http" -j KUBE-MARK-MASQ
-A KUBE-SEP-F7BHZ7WL3PFYMSRY -p tcp -m comment --comment "default/web:http" -m tcp -j DNAT --to-destination 10.244.1.6:8080
-A KUBE-SEP-KKK6SCI4WIYHH42C -s 192.168.50.1/32 -m comment --comment "default/kubernetes:https" -j KUBE-MARK-MASQ
-A KUBE-SEP-KKK6SCI4WIYHH42C -p tcp -m comment --comment "default/kubernetes:https" -m tcp -j DNAT --to-destination 192.168.50.1:6443
-A KUBE-SEP-SUBKORFCT4HMOGCR -s 10.244.2.7/32 -m comment --comment "default/orders:http" -j KUBE-MARK-MASQ
-A KUBE-SEP-SUBKORFCT4HMOGCR -p tcp -m comment --comment "default/orders:http" -m tcp -j DNAT --to-destination 10.244.2.7:8080
-A KUBE-SEP-YSWSE7C6TIXI6U43 -s 10.244.1.99/32 -m comment --comment "default/flaky:http" -j KUBE-MARK-MASQ
-A KUBE-SEP-YSWSE7C6TIXI6U43 -p tcp -m comment --comment "default/flaky:http" -m tcp -j DNAT --to-destination 10.244.1.99:8080
-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp -m comment --comment "default/kubernetes:https cluster IP" -m tcp --dport 443 -j KUBE-SVC-NPX46M4PTMTKRN6Y
-A KUBE-SERVICES -d 10.96.0.20/32 -p tcp -m comment --comment "default/orders:http cluster IP" -m tcp --dport 80 -j KUBE-SVC-HJT7Q47QJWZKYPK5
-A KUBE-SERVICES -d 10.96.0.21/32 -p tcp -m comment --comment "default/web:http cluster IP" -m tcp --dport 80 -j KUBE-SVC-CDGGSHYLG3RE2FKL
-A KUBE-SERVICES -d 192.0.2.9/32 -p tcp -m comment --comment "default/web:http external IP" -m tcp --dport 80 -j KUBE-EXT-CDGGSHYLG3RE2FKL
-A KUBE-SERVICES -d 192.0.2.10/32 -p tcp -m comment --comment "default/web:http loadbalancer IP" -m tcp --dport 80 -j KUBE-EXT-CDGGSHYLG3RE2FKL
-A KUBE-SERVICES -d 10.96.0.24/32 -p tcp -m comment --comment "default/flaky:http cluster IP" -m tcp --dport 80 -j KUBE-SVC-KG4FFG6OUY5XUFCU
-A KUBE-SERVICES -m comment --comment "kubernetes service nodeports; NOTE: this must be the last rule in this chain" -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-SVC-CDGGSHYLG3RE2FKL ! -s 10.244.0.0/16 -d 10.96.0.21/32 -p tcp -m comment --comment "default/web:http cluster IP" -m tcp --dport 80 -j KUBE-MARK-MASQ
-A KUBE-SVC-CDGGSHYLG3RE2FKL -m comment --comment "default/web:http -> 10.244.1.6:8080" -j KUBE-SEP-F7BHZ7WL3PFYMSRY
-A KUBE-SVC-HJT7Q47QJWZKYPK5 ! -s 10.244.0.0/16 -d 10.96.0.20/32 -p tcp -m comment --comment "default/orders:http cluster IP" -m tcp --dport 80 -j KUBE-MARK-MASQ
-A KUBE-SVC-HJT7Q47QJWZKYPK5 -m comment --comment "default/orders:http -> 10.244.2.7:8080" -j KUBE-SEP-SUBKORFCT4HMOGCR
-A KUBE-SVC-KG4FFG6OUY5XUFCU ! -s 10.244.0.0/16 -d 10.96.0.24/32 -p tcp -m comment --comment "default/flaky:http cluster IP" -m tcp --dport 80 -j KUBE-MARK-MASQ
-A KUBE-SVC-KG4FFG6OUY5XUFCU -m comment --comment "default/flaky:http -> 10.244.1.99:8080" -m statistic --mode random --probability 0.50000000000 -j KUBE-SEP-YSWSE7C6TIXI6U43
-A KUBE-SVC-KG4FFG6OUY5XUFCU -m comment --comment "default/flaky:http -> 10.244.2.7:8080" -j KUBE-SEP-F6O252NYV2XZ5UN6
-A KUBE-SVC-NPX46M4PTMTKRN6Y ! -s 10.244.0.0/16 -d 10.96.0.1/32 -p tcp -m comment --comment "default/kubernetes:https cluster IP" -m tcp --dport 443 -j KUBE-MARK-MASQ
-A KUBE-SVC-NPX46M4PTMTKRN6Y -m comment --comment "default/kubernetes:https -> 192.168.50.1:6443" -j KUBE-SEP-KKK6SCI4WIYHH42C
COMMIT
END
