package guest

// SoftRoCE is a [Machine.Setup] that makes two Soft-RoCE devices at the ends of
// one veth pair: rxe0 on v0 (10.0.0.1, fd00::1) with MTU 4096, and rxe1 on v1
// (10.0.0.2, fd00::2) with MTU 1024.
//
// Both addresses are local, so the kernel would pass packets between them
// through the loopback interface. The rules send them over the wire instead,
// where a test can cut it.
const SoftRoCE = `
modprobe -a rdma_rxe ib_uverbs rdma_ucm veth
ip -batch - <<'IP'
link add v0 mtu 4200 type veth peer name v1 mtu 1500
address add 10.0.0.1/24 dev v0
address add 10.0.0.2/24 dev v1
address add fd00::1/64 dev v0 nodad
address add fd00::2/64 dev v1 nodad
link set v0 up
link set v1 up
rule add pref 100 lookup local
rule del pref 0
rule add pref 10 iif lo from 10.0.0.1 to 10.0.0.2 lookup 10
rule add pref 11 iif lo from 10.0.0.2 to 10.0.0.1 lookup 11
route add 10.0.0.2 dev v0 table 10
route add 10.0.0.1 dev v1 table 11
IP
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
rdma link add rxe0 type rxe netdev v0
rdma link add rxe1 type rxe netdev v1
`
