# What kube-proxy made of the lab's Services, from `podpath-lab kube-proxy-rules nftables`.
nft -f - <<'END'
table ip kube-proxy {
	comment "rules for kube-proxy"
	set cluster-ips {
		type ipv4_addr
		comment "Active ClusterIPs"
		elements = { 10.96.0.1, 10.96.0.20,
			     10.96.0.21, 10.96.0.22,
			     10.96.0.23, 10.96.0.24 }
	}

	set nodeport-ips {
		type ipv4_addr
		comment "IPs that accept NodePort traffic"
		elements = { 192.168.50.1 }
	}

	map no-endpoint-services {
		type ipv4_addr . inet_proto . inet_service : verdict
		comment "vmap to drop or reject packets to services with no endpoints"
		elements = { 10.96.0.22 . tcp . 80 comment "default/empty:http" : goto reject-chain,
			     10.96.0.23 . tcp . 80 comment "default/local:http" : drop }
	}

	map no-endpoint-nodeports {
		type inet_proto . inet_service : verdict
		comment "vmap to drop or reject packets to service nodeports with no endpoints"
	}

	map firewall-ips {
		type ipv4_addr . inet_proto . inet_service : verdict
		comment "destinations that are subject to LoadBalancerSourceRanges"
	}

	map service-ips {
		type ipv4_addr . inet_proto . inet_service : verdict
		comment "ClusterIP, ExternalIP and LoadBalancer IP traffic"
		elements = { 192.0.2.9 . tcp . 80 : goto external-SUSTUHLJ-default/web/tcp/http,
			     192.0.2.10 . tcp . 80 : goto external-SUSTUHLJ-default/web/tcp/http,
			     10.96.0.20 . tcp . 80 : goto service-EMPEAGO4-default/orders/tcp/http,
			     10.96.0.21 . tcp . 80 : goto service-SUSTUHLJ-default/web/tcp/http,
			     10.96.0.24 . tcp . 80 : goto service-WQKCYOIC-default/flaky/tcp/http,
			     10.96.0.1 . tcp . 443 : goto service-2QRHZV4L-default/kubernetes/tcp/https }
	}

	map service-nodeports {
		type inet_proto . inet_service : verdict
		comment "NodePort traffic"
		elements = { tcp . 30080 : goto external-SUSTUHLJ-default/web/tcp/http }
	}

	chain filter-prerouting-pre-dnat {
		type filter hook prerouting priority dstnat - 10; policy accept;
		ct state new jump firewall-check
	}

	chain filter-output-pre-dnat {
		type filter hook output priority -110; policy accept;
		ct state new jump firewall-check
	}

	chain filter-input {
		type filter hook input priority filter; policy accept;
		ct state new jump nodeport-endpoints-check
		ct state new jump service-endpoints-check
	}

	chain filter-forward {
		type filter hook forward priority filter; policy accept;
		ct state new jump service-endpoints-check
		ct state new jump cluster-ips-check
	}

	chain filter-output {
		type filter hook output priority filter; policy accept;
		ct state new jump service-endpoints-check
		ct state new jump cluster-ips-check
	}

	chain nat-prerouting {
		type nat hook prerouting priority dstnat; policy accept;
		jump services
	}

	chain nat-output {
		type nat hook output priority -100; policy accept;
		jump services
	}

	chain nat-postrouting {
		type nat hook postrouting priority srcnat; policy accept;
		jump masquerading
	}

	chain nodeport-endpoints-check {
		ip daddr @nodeport-ips meta l4proto . th dport vmap @no-endpoint-nodeports
	}

	chain service-endpoints-check {
		ip daddr . meta l4proto . th dport vmap @no-endpoint-services
	}

	chain firewall-check {
		ip daddr . meta l4proto . th dport vmap @firewall-ips
	}

	chain services {
		ip daddr . meta l4proto . th dport vmap @service-ips
		ip daddr @nodeport-ips meta l4proto . th dport vmap @service-nodeports
	}

	chain masquerading {
		meta mark & 0x00004000 == 0x00000000 return
		meta mark set meta mark ^ 0x00004000
		masquerade fully-random
	}

	chain cluster-ips-check {
		ip daddr @cluster-ips reject comment "Reject traffic to invalid ports of ClusterIPs"
		ip daddr 10.96.0.0/16 drop comment "Drop traffic to unallocated ClusterIPs"
	}

	chain mark-for-masquerade {
		meta mark set meta mark | 0x00004000
	}

	chain reject-chain {
		comment "helper for @no-endpoint-services / @no-endpoint-nodeports"
		reject
	}

	chain endpoint-EKRJ2VCA-default/web/tcp/http__10.244.1.6/8080 {
		ip saddr 10.244.1.6 jump mark-for-masquerade
		meta l4proto tcp dnat to 10.244.1.6:8080
	}

	chain service-SUSTUHLJ-default/web/tcp/http {
		ip daddr 10.96.0.21 ip saddr != 10.244.0.0/16 jump mark-for-masquerade
		numgen random mod 1 vmap { 0 : goto endpoint-EKRJ2VCA-default/web/tcp/http__10.244.1.6/8080 }
	}

	chain external-SUSTUHLJ-default/web/tcp/http {
		jump mark-for-masquerade
		goto service-SUSTUHLJ-default/web/tcp/http
	}

	chain endpoint-DXO6GLT6-default/flaky/tcp/http__10.244.1.99/8080 {
		ip saddr 10.244.1.99 jump mark-for-masquerade
		meta l4proto tcp dnat to 10.244.1.99:8080
	}

	chain endpoint-OEED2C4P-default/flaky/tcp/http__10.244.2.7/8080 {
		ip saddr 10.244.2.7 jump mark-for-masquerade
		meta l4proto tcp dnat to 10.244.2.7:8080
	}

	chain service-WQKCYOIC-default/flaky/tcp/http {
		ip daddr 10.96.0.24 ip saddr != 10.244.0.0/16 jump mark-for-masquerade
		numgen random mod 2 vmap { 0 : goto endpoint-DXO6GLT6-default/flaky/tcp/http__10.244.1.99/8080, 1 : goto endpoint-OEED2C4P-default/flaky/tcp/http__10.244.2.7/8080 }
	}

	chain endpoint-4S7ISTDU-default/kubernetes/tcp/https__192.168.50.1/6443 {
		ip saddr 192.168.50.1 jump mark-for-masquerade
		meta l4proto tcp dnat to 192.168.50.1:6443
	}

	chain service-2QRHZV4L-default/kubernetes/tcp/https {
		ip daddr 10.96.0.1 ip saddr != 10.244.0.0/16 jump mark-for-masquerade
		numgen random mod 1 vmap { 0 : goto endpoint-4S7ISTDU-default/kubernetes/tcp/https__192.168.50.1/6443 }
	}

	chain endpoint-TGXFNMMD-default/orders/tcp/http__10.244.2.7/8080 {
		ip saddr 10.244.2.7 jump mark-for-masquerade
		meta l4proto tcp dnat to 10.244.2.7:8080
	}

	chain service-EMPEAGO4-default/orders/tcp/http {
		ip daddr 10.96.0.20 ip saddr != 10.244.0.0/16 jump mark-for-masquerade
		numgen random mod 1 vmap { 0 : goto endpoint-TGXFNMMD-default/orders/tcp/http__10.244.2.7/8080 }
	}
}
END
