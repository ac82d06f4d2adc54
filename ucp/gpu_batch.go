package ucp

import (
	"cmp"
	"errors"
	"sync"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/ucp/internal/fabric"
)

// A gpuBatch moves those of a batch's spans whose local bytes are on a GPU.
type gpuBatch struct {
	*batch
	spans    []Span
	fallback *Remote
	stop     error

	// The load is the parts that move next, all at once.
	load     []device.Part
	route    gpuRoute
	used     int // bytes, with the gaps that align them
	copies   []device.Copy
	job      *fabric.Job
	pipeline *device.Pipeline
}

// A gpuRoute is what the parts of a load have in common.
type gpuRoute struct {
	gpu    device.Device
	direct bool
	// These are nil unless the load is mapped.
	mapping *mapping
	mapped  *device.Region
}

const (
	maxLoadParts = 8 << 10
	// maxLoad takes a GPU about a millisecond, which is how soon Cancel is noticed. Cards
	// take longer, but their job heeds it too.
	maxLoad = 1 << 30
)

// errMustStage is the result of a part that cannot go the way of its load.
var errMustStage = errors.New("the part must be staged")

var gpuBatches = sync.Pool{New: func() any { return &gpuBatch{job: new(fabric.Job)} }}

// moveOnGPU returns when all such spans have ended.
func (b *batch) moveOnGPU(spans []Span, fallback *Remote) {
	g := gpuBatches.Get().(*gpuBatch)
	g.batch, g.spans, g.fallback = b, spans, fallback
	for i := range spans {
		span := &spans[i]
		if !span.Memory.onGPU() {
			continue
		}
		if _, err := b.resolve(span, fallback); err != nil {
			g.failSpan(i, err)
			continue
		}
		g.add(span.Memory.gpu.Device, device.Part{Span: i, Address: span.Memory.gpu.Address + uint64(span.MemoryOffset), Len: span.Len})
	}
	g.flush()
	if g.pipeline != nil {
		g.pipeline.Wait()
	}
	*g = gpuBatch{load: g.load, copies: g.copies, job: g.job}
	gpuBatches.Put(g)
}

func (g *gpuBatch) failSpan(span int, err error) { g.failLocked(span, span+1, err) }

// target returns where a part is at the peer.
func (g *gpuBatch) target(part *device.Part) (*Remote, int64) {
	span := &g.spans[part.Span]
	return cmp.Or(span.Remote, g.fallback), span.Offset + int64(part.At)
}

// add sends a span on its way.
func (g *gpuBatch) add(gpu device.Device, part device.Part) {
	remote, _ := g.target(&part)
	route, limit := g.route, maxLoad
	switch {
	case g.session.oneSided():
		route = gpuRoute{gpu: gpu, direct: true}
	case !remote.onGPU || g.session.shared == nil:
		g.stage(gpu, part)
		return
	case route.gpu != gpu || route.mapping != remote.gpuMapping || route.mapped != nil && route.mapped.Len != remote.size:
		route = gpuRoute{gpu: gpu}
		if mapped := remote.gpuMapping.on(gpu, remote.size); mapped != nil {
			route.mapping, route.mapped = remote.gpuMapping, mapped
		} else if remote.gpuMapping != nil && remote.gpuMapping.touch(func([]byte) {}) != nil {
			g.failSpan(part.Span, cmp.Or(g.session.mayAccess(), errRefused))
			return
		}
	}
	if route.mapped == nil && !route.direct {
		limit = relaySize
	}
	for part.Len > 0 {
		if route != g.route || device.Align(g.used, part.Address) >= limit || len(g.load) == maxLoadParts {
			g.flush()
			g.route = route
		}
		at := device.Align(g.used, part.Address)
		head := part.Cut(limit - at)
		g.load, g.used = append(g.load, head), at+head.Len
	}
}

// flush moves the load.
func (g *gpuBatch) flush() {
	if len(g.load) == 0 {
		return
	}
	g.stop = cmp.Or(g.stop, g.lim.Err(), g.session.mayAccess())
	err := g.stop
	switch {
	case err != nil:
	case g.route.direct:
		g.moveDirect()
	case g.route.mapped != nil:
		err = g.copyMapped()
	default:
		err = g.relay()
	}
	count, bytes := 0, 0
	for _, part := range g.load {
		switch failure := cmp.Or(part.Err, err); {
		case failure == errMustStage: //nolint:errorlint // it is never wrapped
			part.Err = nil
			g.stage(g.route.gpu, part)
		case failure != nil:
			g.failSpan(part.Span, failure)
		case part.At == 0:
			count++
			fallthrough
		default:
			bytes += part.Len
		}
	}
	g.direction.tally(&g.session.counters).addMany(count, bytes)
	g.load, g.used = g.load[:0], 0
}

// moveDirect has the cards move the load, and sets the errors of its parts.
func (g *gpuBatch) moveDirect() {
	defer g.job.Reset()
	g.job.Write, g.job.Patience = g.direction == Put, g.patience
	for i := range g.load {
		part := &g.load[i]
		remote, offset := g.target(part)
		local := g.spans[part.Span].Memory
		g.job.Add(local.gpu.Names()[part.Address-local.gpu.Address:][:part.Len], local.registered, remote.railed, uint64(offset))
	}
	if g.session.rails.Run(g.job, g.lim) {
		return
	}
	for i := range g.load {
		switch err := g.job.Result(i); {
		case errors.Is(err, fabric.ErrMemoryGone):
			g.load[i].Err = errRefused
		case isDiversion(err):
			g.load[i].Err = errMustStage
		default:
			g.load[i].Err = err
		}
	}
}

// copyMapped fails, as a mapping's touch does, if the memory was closed before the end.
func (g *gpuBatch) copyMapped() error {
	mapped := g.route.mapped
	if !mapped.Enter() {
		return cmp.Or(g.session.mayAccess(), errRefused)
	}
	defer mapped.Leave()
	g.copies = g.copies[:0]
	for i := range g.load {
		part := &g.load[i]
		_, offset := g.target(part)
		g.copies = append(g.copies, device.Between(part.Address, mapped.Address+uint64(offset), part.Len, g.direction == Get))
	}
	var err error
	if closed := g.route.mapping.touch(func([]byte) { err = g.route.gpu.Copy(g.copies) }); closed != nil {
		return cmp.Or(g.session.mayAccess(), closed)
	}
	return err
}

// stage moves a part through pinned host memory.
func (g *gpuBatch) stage(gpu device.Device, part device.Part) {
	if g.pipeline == nil {
		g.pipeline = &device.Pipeline{Inbound: g.direction == Get, Move: g.moveStaged, Fail: g.failSpan}
	}
	for part.Len > 0 {
		g.stop = cmp.Or(g.stop, g.lim.Err())
		if g.stop != nil {
			g.failSpan(part.Span, g.stop)
			return
		}
		g.pipeline.Add(gpu, part.Cut(device.StageSize))
	}
}

// moveStaged moves parts that are in host memory, with a batch of their own.
func (g *gpuBatch) moveStaged(parts []device.Part) {
	spans := make([]Span, len(parts))
	for i := range parts {
		spans[i].Buf = parts[i].Buf
		spans[i].Remote, spans[i].Offset = g.target(&parts[i])
	}
	b := newBatch(g.session, g.lim, g.direction)
	defer b.free()
	b.results, b.patience = make([]error, len(parts)), g.patience
	_ = b.run(spans, nil) // its error is among the results
	for i := range parts {
		parts[i].Err = b.results[i]
	}
}
