package bench

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gouct/gouct/cuda"
	"github.com/gouct/gouct/ucp"
)

// A blockArea is the memory of one side's blocks. Its methods do nothing if it is nil.
type blockArea struct {
	params *Params
	owner  role
	places []int
	memory *ucp.Memory
	gpu    *cuda.Buffer // if it is on one
	image  []byte       // the memory itself, or else where checks copy it to and from
}

func newBlockArea(p *Params, kind Memory, owner role) (a *blockArea, err error) {
	const access = ucp.RemoteRead | ucp.RemoteWrite
	a = &blockArea{params: p, owner: owner, places: places(p, owner)}
	size := len(a.places) * blockPitch(p)
	switch {
	case kind == CUDA:
		a.gpu, err = cuda.Allocate(0, size)
		if err == nil {
			a.memory, err = ucp.RegisterGPU(a.gpu, access)
		}
	case p.GoMemory:
		a.memory, err = ucp.Register(make([]byte, size), access)
	default:
		a.memory, err = ucp.Allocate(size, access)
	}
	if err != nil {
		return nil, err
	}
	a.image = a.memory.Bytes()
	fill(a.image, 0) // pages that were never written all share one frame
	if a.gpu != nil && p.Verify {
		a.image = make([]byte, size)
	}
	return a, nil
}

func blockSeed(round uint64, owner role, block int) uint64 {
	return (round*ucp.MaxSpans+uint64(block))*2 + uint64(owner)
}

// preset fills each block, and the gap behind it, with bytes of its own for a round.
func (a *blockArea) preset(round uint64) (err error) {
	if a == nil {
		return nil
	}
	for i, place := range a.places {
		fill(a.image[place:][:blockPitch(a.params)], blockSeed(round, a.owner, i))
	}
	if a.gpu != nil {
		_, err = a.gpu.WriteAt(a.image, 0)
	}
	return err
}

// check compares every byte with what it must be after a round, which may have written the blocks.
func (a *blockArea) check(round uint64, written bool) error {
	if a == nil {
		return nil
	}
	if a.gpu != nil {
		if _, err := a.gpu.ReadAt(a.image, 0); err != nil {
			return err
		}
	}
	want := make([]byte, blockPitch(a.params))
	for i, place := range a.places {
		fill(want, blockSeed(round, a.owner, i))
		if written {
			fill(want[:a.params.Size()], blockSeed(round, a.owner.peer(), i))
		}
		if got := a.image[place:][:len(want)]; !slices.Equal(got, want) {
			whose := [...]string{server: "the target's", client: "the initiator's"}[a.owner]
			return fmt.Errorf("%w: after round %d, block %d of %s memory is wrong", errCorrupt, round, i, whose)
		}
	}
	return nil
}

func (a *blockArea) close() error {
	if a == nil {
		return nil
	}
	return a.memory.Close()
}

// A Memory is a kind of memory.
type Memory string

// The kinds of memory.
const (
	Host Memory = ""
	CUDA Memory = "cuda"
)

const (
	defaultBlocks = 4096
	// maxBlockBytes bounds all the blocks together.
	maxBlockBytes = 64 << 30
)

// BlockCount returns how many blocks, each of Size bytes, an iteration moves.
func (p *Params) BlockCount() int {
	switch {
	case !p.Test.Scattered():
		return 1
	case p.Blocks == 0:
		return defaultBlocks
	}
	return p.Blocks
}

func (p *Params) onGPU() bool { return p.Memory != [2]Memory{} }

// byTransfers reports whether the test runs on a transferSide.
func (p *Params) byTransfers() bool { return p.Test.Scattered() || p.onGPU() }

func (p *Params) checkTransfers() error {
	test := p.Test
	switch {
	case p.Blocks < 0 || p.Blocks > ucp.MaxSpans:
		return fmt.Errorf("--blocks must be from 1 to %d", ucp.MaxSpans)
	case !p.byTransfers():
		return nil
	case test.Layer != UCP || test.shape == pingPong || test.op != opGet && test.op != opPut:
		return unsupportedf("%s cannot use GPU memory: choose ucp_get, ucp_put_bw, blocks_get or blocks_put", test.Name)
	case p.BlockCount()*blockPitch(p) > maxBlockBytes || p.BlockCount()*p.Window() > ucp.MaxSpans:
		return errors.New("the blocks may have at most 64 GiB in all, and --blocks times -O may be at most 4,194,304")
	}
	return nil
}
