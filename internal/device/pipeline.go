package device

import (
	"sync"

	"github.com/gouct/gouct/internal/mem"
)

// A Part is some bytes of a transfer's span that lie in device memory.
type Part struct {
	Span    int // the span's index
	At      int // where the part starts in the span
	Address uint64
	Len     int

	Buf []byte // its place in a stage
	Err error
}

// Cut returns the first n bytes of the part, or all of a shorter one, and leaves the rest.
func (p *Part) Cut(n int) Part {
	head := *p
	head.Len = min(n, p.Len)
	p.At, p.Address, p.Len = p.At+head.Len, p.Address+uint64(head.Len), p.Len-head.Len
	return head
}

// A Pipeline moves device memory over a transport that takes only host memory. It packs
// parts into stages, and has a few of those under way at once, so that the device copies
// one while the transport moves another. One goroutine calls Add and then Wait.
type Pipeline struct {
	// Inbound says that the data goes from the transport to the device.
	Inbound bool
	// Move has the transport fill or send the Buf of each part, and sets the Err of those
	// that fail. Several calls of it, and of Fail, may run at once.
	Move func(parts []Part)
	// Fail is told of each part that has failed.
	Fail func(span int, err error)

	device  Device
	parts   []Part
	used    int
	running chan struct{}
	wg      sync.WaitGroup
}

const (
	// depth is how many stages are under way: one with the device, and two with the
	// transport, which then has work while it waits for the last answer of either.
	depth    = 3
	maxParts = 4096
)

// Add queues a part. It blocks while the pipeline is full.
func (p *Pipeline) Add(d Device, part Part) {
	for part.Len > 0 {
		at := Align(p.used, part.Address)
		if len(p.parts) > 0 && (d != p.device || at >= StageSize || len(p.parts) == maxParts) {
			p.launch()
			continue
		}
		head := part.Cut(StageSize - at)
		p.device, p.parts, p.used = d, append(p.parts, head), at+head.Len
	}
}

func (p *Pipeline) launch() {
	if p.running == nil {
		p.running = make(chan struct{}, depth)
	}
	d, parts := p.device, p.parts
	p.parts, p.used = nil, 0
	p.running <- struct{}{}
	p.wg.Go(func() {
		p.run(d, parts)
		<-p.running
	})
}

// Wait returns when every part has ended.
func (p *Pipeline) Wait() {
	if len(p.parts) > 0 {
		p.run(p.device, p.parts)
		p.parts, p.used = nil, 0
	}
	p.wg.Wait()
}

func (p *Pipeline) run(d Device, parts []Part) {
	err := p.stage(d, parts)
	for i := range parts {
		if parts[i].Err != nil {
			p.Fail(parts[i].Span, parts[i].Err)
		} else if err != nil {
			p.Fail(parts[i].Span, err)
		}
	}
}

func (p *Pipeline) stage(d Device, parts []Part) error {
	stage, err := d.Stage()
	if err != nil {
		return err
	}
	defer d.Unstage(stage)
	at := 0
	for i := range parts {
		at = Align(at, parts[i].Address)
		parts[i].Buf = stage[at:][:parts[i].Len]
		at += parts[i].Len
	}
	if p.Inbound {
		p.Move(parts)
	}
	copies := make([]Copy, 0, len(parts))
	for _, part := range parts {
		if part.Err == nil { // or the stage holds somebody else's bytes there
			copies = append(copies, Between(part.Address, mem.Addr(part.Buf), part.Len, p.Inbound))
		}
	}
	if err := d.Copy(copies); err != nil {
		return err
	}
	if !p.Inbound {
		p.Move(parts)
	}
	return nil
}
