package mlx5sim

import (
	"slices"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

const (
	// multicastQPN in a send entry stands for the members of the group in its GID.
	multicastQPN = 0xffffff

	logMaxGroups = 10
	maxMembers   = 240
)

func groupOf(c *command) ibpath.GID { return ibpath.GID(mlx5ifc.AttachToMcgIn(c.in).MulticastGID()) }

func (a *Adapter) attachToGroup(c *command) {
	q, group := a.findQP(c, false), groupOf(c)
	c.require(q == nil || q.kind == mlx5ifc.QPTypeUD, "only a UD QP can join a multicast group")
	members := a.groups[group]
	if len(members) == maxMembers || members == nil && len(a.groups) == 1<<logMaxGroups {
		c.refuse(mlx5ifc.StatusLimErr, "there is no room in group %v, or for it", group)
	}
	if c.ok() && !slices.Contains(members, q) {
		a.groups[group] = append(members, q)
		q.users++
	}
}

func (a *Adapter) detachFromGroup(c *command) {
	c.require(len(c.in) >= mlx5ifc.AttachToMcgInSize, "the input is too short")
	if !c.ok() {
		return
	}
	q, group := a.findQP(c, false), groupOf(c)
	c.require(slices.Contains(a.groups[group], q), "the QP is not in group %v", group)
	if !c.ok() {
		return
	}
	q.users--
	a.groups[group] = remove(a.groups[group], q)
	if len(a.groups[group]) == 0 {
		delete(a.groups, group)
	}
}

// multicast gives a datagram to each member that it reaches, and reports whether
// any took it. The fabric has no switches, so nobody has to join through them.
func (q *qp) multicast(r *request) (received bool) {
	d := &r.datagram
	if !d.global || q.port.source(&d.destination) == nil {
		return false
	}
	for _, a := range q.adapter.fabric.adapters {
		for _, member := range a.groups[d.gid] {
			if q.port.reaches(member.port) && member.takesDatagram(d, r.data.size) && member.receiveDatagram(q, r) {
				member.port.received.multicast.add(1, r.data.size)
				received = true
			}
		}
	}
	return received
}
