package rcproto

import "github.com/gouct/gouct/internal/rdma/tmh"

// With Limits.PacketSize, a long message that no receive takes comes a packet at a time,
// between the packets of other senders. Each is copied out of its receive buffer at once.
// Were the buffers held, enough senders in mid-message would leave none for any to finish.

const (
	// maxLongEager limits an eager message between interfaces that take packets. Each entry
	// of the list has a stand-in of this size, in locked memory.
	maxLongEager = 32 << 10
	// maxSpareAssemblies bounds what a burst from many senders leaves behind.
	maxSpareAssemblies = 16
)

// An assembly is the packets so far of a sender's message.
type assembly struct {
	data       []byte // nil between messages
	unexpected bool   // it is tagged, so the device has counted it
}

func (iface *Interface) takePacket(event *TagEvent) {
	l, from := iface.tags, event.From
	iface.receives.put(event.Buffer)
	if from == nil {
		l.drop(&assembly{unexpected: event.Kind == TagUnexpectedStart})
		return
	}
	a, packet := &from.tags.assembly, iface.ReceiveBytes(event.Buffer, event.Length)
	if event.Kind != TagNextPacket {
		l.drop(a)
		*a = assembly{l.newAssembly(), event.Kind == TagUnexpectedStart}
	}
	if len(a.data)+len(packet) > cap(a.data) {
		l.drop(a)
		from.violation("a message that is too long, or has no start")
		return
	}
	a.data = append(a.data, packet...)
	if !event.Last {
		return
	}
	// The memory is used again only after the handler, and is not lost if that panics.
	message := *a
	a.unexpected = false
	l.drop(a)
	iface.delivering.buffer = noBuffer
	if message.unexpected {
		iface.unexpected(event, message.data)
	} else {
		iface.Deliver(from, message.data)
	}
}

func (l *tagList) newAssembly() []byte {
	last := len(l.assemblies) - 1
	if last < 0 {
		return make([]byte, 0, tmh.HeaderSize+maxLongEager)
	}
	data := l.assemblies[last]
	l.assemblies = l.assemblies[:last]
	return data
}

// drop ends an assembly. An unexpected message counts as handled even if its sender died
// half way, or the device would wait for it for ever and match no new receive.
func (l *tagList) drop(a *assembly) {
	if a.unexpected {
		l.sync.Handled()
	}
	if a.data != nil && len(l.assemblies) < maxSpareAssemblies {
		l.assemblies = append(l.assemblies, a.data[:0])
	}
	*a = assembly{}
}
