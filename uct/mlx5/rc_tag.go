package mlx5

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// This file makes an rcDevice an rcproto.TagDevice, and its queue pairs
// rcproto.TagQueuePairs.

// maxTags is the length of the device's list, less its tail. rc keeps an 8 KiB
// buffer for each entry.
const maxTags = 63

// An entry has at most an append and a remove under way, and two completions of
// its message. One sync may be under way too.
const (
	commandBlocks  = 2*maxTags + 1
	tagCompletions = 4*(maxTags+1) + 1
)

// openTagQueue makes the XRQ, and the queue pair that changes its list.
func (dev *rcDevice) openTagQueue(config devx.SRQConfig) (err error) {
	dev.tags = min(dev.caps.MaxTags, maxTags)
	if dev.tags == 0 || !dev.caps.Rendezvous {
		why := errors.ErrUnsupported
		if fallback := dev.device.Fallback(); fallback != nil {
			why = fmt.Errorf("%w without DEVX: %w", why, fallback)
		}
		return fmt.Errorf("tag offload on %s: %w", dev.info.Name, why)
	}
	dev.srqObject, err = dev.pd.CreateXRQ(config, dev.tags, dev.recvCQ.object)
	if err != nil {
		return err
	}
	dev.own(dev.srqObject)
	local, err := dev.live.Current()
	if err != nil {
		return err
	}
	qp, err := dev.pd.CreateCommandQP(dev.srqObject, local, dev.uar, commandBlocks, 0)
	if err != nil {
		return err
	}
	dev.own(qp)
	dev.commands.Init(mlx5hw.Ring(qp.Send), qp.Number(), dev.register)
	return nil
}

func (dev *rcDevice) AppendTag(next uint16, tag, mask uint64, buffer rcproto.Segment, unexpected uint16) {
	dev.command(mlx5hw.ListOp{Action: mlx5hw.ListAppend, Index: next, Tag: tag, Mask: mask, Buffer: mlx5hw.Data(buffer)}, unexpected)
}

func (dev *rcDevice) RemoveTag(entry, unexpected uint16) {
	dev.command(mlx5hw.ListOp{Action: mlx5hw.ListRemove, Index: entry}, unexpected)
}

func (dev *rcDevice) SyncTags(unexpected uint16) {
	dev.command(mlx5hw.ListOp{Action: mlx5hw.ListSync}, unexpected)
}

func (dev *rcDevice) command(op mlx5hw.ListOp, unexpected uint16) {
	op.Signaled, op.Counted, op.Unexpected = true, true, unexpected
	w := dev.commands.Begin()
	w.TagList(op)
	w.Commit(mlx5hw.OpTagList, 0, 0)
	dev.commands.Ring()
}

// RemoteKey returns the local key, since one mlx5 key serves as both.
func (dev *rcDevice) RemoteKey(region *uct.Region) uint32 {
	return driver.RegionOf(region).Registration.LocalKey
}

// pollTagQueue runs no handler, since messages must stay in order with the list's events.
func (dev *rcDevice) pollTagQueue(iface *rcproto.Interface, cqe *mlx5hw.CQE) (n int) {
	for ; cqe != nil && n < pollBatch; cqe, n = dev.recvCQ.Peek(), n+1 {
		dev.recvCQ.Consume()
		switch from := dev.endpointOf(cqe); {
		case dev.listEvent(iface, from, cqe):
		case dev.strides != nil:
			dev.queuePacket(iface, from, cqe)
		default:
			dev.queueReceive(iface, from, cqe)
		}
	}
	dev.recvCQ.Publish()
	return n
}

// listEvent reports a CQE that is about the list or one of its entries, and so
// holds no slot of the shared queue. It returns false for any other.
func (dev *rcDevice) listEvent(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE) bool {
	what := cqe.TagEvent()
	event := tagEventOf(from, cqe)
	switch {
	case what == mlx5hw.TagAppended || what == mlx5hw.TagRemoved || what == mlx5hw.TagSynced:
		event.Kind = rcproto.TagListDone
		event.Removed, _ = cqe.ListResult()
	case !what.Matches() && !what.Delivers():
		return false
	case cqe.Failed():
		receiveFailed(from, cqe)
		event.Kind = rcproto.TagAbandoned
	case what == mlx5hw.TagCompletionCanceled:
		event.Kind = rcproto.TagAbandoned
	default:
		if what.Matches() {
			event.Kind, event.Header = rcproto.TagMatched, cqe.TagHeader()
			iface.Tagged(event)
		}
		if !what.Delivers() {
			return true
		}
		event.Kind = rcproto.TagStored
		if what == mlx5hw.TagExpectedSoftware {
			event.Kind = rcproto.TagLeftToSoftware
		}
		payload, ok := dev.recvCQ.Scattered(cqe)
		if _, fault := mem.GuardedCopy(iface.TagBuffer(event.Entry), payload); !ok || fault != nil {
			receiveFailed(from, cqe)
			event.Kind = rcproto.TagAbandoned
		}
	}
	iface.Tagged(event)
	return true
}

// isUnexpected reports whether a CQE is of a tagged message that no entry has taken.
func isUnexpected(cqe *mlx5hw.CQE) bool { return cqe.TagEvent() == mlx5hw.TagUnexpected && isSend(cqe) }

// isSend reports whether a receive has completed with a peer's send.
func isSend(cqe *mlx5hw.CQE) bool {
	return cqe.Kind() == mlx5hw.KindReceived || cqe.Kind() == mlx5hw.KindReceivedImm
}

func tagEventOf(from *rcproto.Endpoint, cqe *mlx5hw.CQE) rcproto.TagEvent {
	event := rcproto.TagEvent{From: from, Entry: cqe.TagIndex(), Length: int(cqe.Length())}
	if cqe.Kind() == mlx5hw.KindReceivedImm {
		event.Imm, event.HasImm = cqe.Immediate(), true
	}
	return event
}

func (q *queuePair) TagNumber() uint32 { return q.objects[1].Number() }

// ConnectTags crosses the queue pairs: each of ours talks to the peer's other.
func (q *queuePair) ConnectTags(peer rcproto.Peer, peerTagQPN uint32) error {
	if err := q.connect(q.objects[1], peer); err != nil {
		return err
	}
	peer.QPN = peerTagQPN
	return q.Connect(peer)
}

func (q *queuePair) SendImm(flags rcproto.Flags, imm uint32, head, inline []byte, gather []rcproto.Segment) int {
	w := q.sq.Begin()
	w.Inline(head, inline)
	appendData(&w, gather)
	return w.Commit(mlx5hw.OpSendImm, mlx5hw.Flags(flags)|mlx5hw.Solicited, imm)
}
