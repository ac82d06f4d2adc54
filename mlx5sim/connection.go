package mlx5sim

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// attributes are what changes of state set in a queue pair.
type attributes struct {
	port            *port
	forcesOrder     bool
	path, alternate path
	migration       uint32
	remoteQPN       uint32
	qkey            uint32
	counterSet      uint32
	ece             uint32
	mtu             ibpath.MTU
	maxMessage      int

	sendPSN, recvPSN    uint32
	retries, rnrRetries uint32
	rnrTimer            ibpath.RNRTimer

	access                      access
	atomicMode                  uint32
	requestDepth, responseDepth int // reads and atomics at once
}

// path is a connection's way to its peer.
type path struct {
	destination
	loaded  bool
	timeout ibpath.AckTimeout
	context [mlx5ifc.ADSSize]byte // as software gave it, for QUERY_QP
}

// reach returns the queue pair that would take the next request.
func (q *qp) reach(r *request) (*qp, syndrome) {
	if q.isInitiator() || q.isTarget() {
		return q.reachTarget(&r.datagram)
	}
	to := q.port.route(&q.path.destination)
	if to == nil && q.migration == mlx5ifc.MigrationArmed {
		q.migrate()
		to = q.port.route(&q.path.destination)
	}
	if to == nil {
		return nil, peerGone
	}
	peer := to.owner.qps.get(q.remoteQPN)
	switch {
	case peer == nil || peer.kind != q.kind || peer.state == mlx5ifc.QPStateErr:
		return nil, peerGone
	case !peer.isReceiving() && q.peer == nil:
		return nil, peerNotReady
	case !peer.isReceiving(), peer.port != to, q.isReliable() && peer.recvPSN != q.sendPSN:
		return nil, peerGone
	}
	if q.migration == mlx5ifc.MigrationMigrated && peer.migration == mlx5ifc.MigrationArmed {
		peer.migrate()
	}
	if back := to.route(&peer.path.destination); back != q.port && peer.migration == mlx5ifc.MigrationArmed {
		peer.migrate()
		q.migrateIfArmed()
	} else if back != q.port {
		return nil, peerGone
	}
	if peer.remoteQPN != q.num && q.isReliable() {
		// Packets do not name their sender: only the PSN keeps a stale one out.
		q.adapter.violate("QP %#x sent to QP %#x, which is connected to QP %#x but expects the same PSN: a card would accept it",
			q.num, peer.num, peer.remoteQPN)
		return nil, peerGone
	}
	q.armIfAgreed(peer)
	return peer, success
}

// armIfAgreed arms migration once both ends have asked for it.
func (q *qp) armIfAgreed(peer *qp) {
	if q.migration != mlx5ifc.MigrationMigrated && peer.migration != mlx5ifc.MigrationMigrated {
		q.migration, peer.migration = mlx5ifc.MigrationArmed, mlx5ifc.MigrationArmed
	}
}

func (q *qp) migrateIfArmed() {
	if q.migration == mlx5ifc.MigrationArmed {
		q.migrate()
	}
}

// migrate makes the alternate path the primary one.
func (q *qp) migrate() {
	q.path, q.alternate = q.alternate, path{}
	q.migration = mlx5ifc.MigrationMigrated
	q.adapter.stats.Migrations++
	q.raise(eventPathMigrated)
}

// connectedPeer returns the queue pair at the other end of either path, if it
// points back. Arming over the alternate one lets a test start with a dead
// primary, since both paths of a queue pair leave from one port.
func (q *qp) connectedPeer() *qp {
	for _, p := range [...]*path{&q.path, &q.alternate} {
		if !p.loaded {
			continue
		}
		if to := q.port.route(&p.destination); to != nil {
			if peer := to.owner.qps.get(q.remoteQPN); peer != nil && peer.isReceiving() && peer.remoteQPN == q.num {
				return peer
			}
		}
	}
	return nil
}
