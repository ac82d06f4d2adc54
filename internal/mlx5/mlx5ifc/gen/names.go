package main

import (
	"regexp"
	"slices"
	"strings"
)

// initialisms are the parts of a C name that Go writes in capitals.
var initialisms = strings.Fields(`ads apm bf cq cqc cqe cqn cs cx dbr dc dci dct dscp ece eq eqc eqn gid grh guid hca hw
	ib id issi klm ksm lag lid lmc mac mkc mlid mtt mtu nic oi pas pd pm psn qp qpc qpn rae rc rdma rgid rlid rmp rmpc
	rmpn rnr rq rra rre rst rtr rts rwe sl sq sqd sra srq srqc srqn st sw ts tx uar uc ud udp uid umem umr wq wqe wqebb
	xrc xrcd xrq xrqc xrqn`)

var namePart = regexp.MustCompile(`[a-z]+|[0-9]+`)

// goName turns init2rtr_qp_in into Init2RTRQPIn.
func goName(c string) string {
	var name strings.Builder
	for _, part := range namePart.FindAllString(strings.ToLower(c), -1) {
		if slices.Contains(initialisms, part) {
			name.WriteString(strings.ToUpper(part))
		} else {
			name.WriteString(strings.ToUpper(part[:1]) + part[1:])
		}
	}
	return name.String()
}
