package fabric

import (
	"runtime"
	"sync/atomic"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/rc"
)

// This file shares out the locked memory: how deep the queues are, and how many workers
// there may be.

const (
	blockSize = 64 // of a send queue
	// shortQueue is the send queue of every endpoint that moves no bulk: a link's, and the
	// target's end of a lane. It fills one page, which keeps a quiet connection small.
	shortQueue = 64
	// maxSendQueue holds two rounds of 4 MiB in the smallest blocks that caches use.
	maxSendQueue = 512
	// maxReceiveBuffers is as many as UCX posts.
	maxReceiveBuffers = 4095
	// maxSendCQ leaves room for the receives in the 32,767 entries that Soft-RoCE allows a CQ.
	maxSendCQ = 16 << 10

	// lanesInLimit is how many lanes must fit the locked memory.
	lanesInLimit = 2048
	// lanesInCQ is how many full send queues should fit a worker's send CQ.
	lanesInCQ = 64
	// workersShare leaves three quarters of the locked memory to links and their data.
	workersShare = 4
	// capacityShare stands in for a limit where that is high or absent: the queues are
	// sized as if this fraction of all memory could be locked.
	capacityShare = 16
)

// Queues returns the deepest queues that suit the process's limit on locked memory. Under
// the usual 8 MiB they leave room for a thousand connections.
func Queues() rc.Config {
	return queuesFor(min(lockableMemory(), memoryCapacity()/capacityShare), runtime.GOMAXPROCS(0))
}

// queuesFor doubles the queues for as long as the lanes, and a worker for each processor,
// still fit.
func queuesFor(lockable uint64, processors int) rc.Config {
	q := rc.Config{SendQueue: shortQueue, ReceiveBuffers: 255, SendBuffers: 64}
	for q.SendQueue < maxSendQueue && uint64(2*q.SendQueue*blockSize*lanesInLimit) <= lockable {
		q.SendQueue *= 2
	}
	q.SendCQ = min(lanesInCQ*q.SendQueue, maxSendCQ)
	for q.ReceiveBuffers < maxReceiveBuffers {
		deeper := q
		deeper.ReceiveBuffers = 2*q.ReceiveBuffers + 1
		deeper.SendBuffers = max(q.SendBuffers, (deeper.ReceiveBuffers+1)/8)
		if uint64(processors)*workerMemory(deeper) > lockable/workersShare {
			break
		}
		q = deeper
	}
	return q
}

// workerMemory returns about what the queues and buffers of one worker lock.
func workerMemory(q rc.Config) uint64 {
	const (
		perBuffer = 8<<10 + 256 // with its headers, and its entries in the queues
		perCQE    = 64
		rest      = 176 << 10 // eager rings and doorbell records
	)
	return uint64((q.ReceiveBuffers+q.SendBuffers)*perBuffer + q.SendCQ*perCQE + rest)
}

// HoldsQueuePairs reports whether the limit on locked memory has room for one worker and
// so many RC connections.
func HoldsQueuePairs(connections int) bool {
	limit := lockableMemory()
	return uint64(connections) <= (limit-min(limit, workerMemory(Queues())))/(shortQueue*blockSize)
}

var workersInProcess atomic.Int64

func (w *worker) locksMemory() bool {
	return w.device.transport.Capabilities().Medium == uct.Fabric && !w.iface.Domain().Device().Model
}

func affordsAnotherWorker() bool {
	return uint64(workersInProcess.Load()+1)*workerMemory(Queues()) <= lockableMemory()/workersShare
}
