package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A Layout is the form in which an operation takes its data.
type Layout string

// The layouts.
const (
	// Auto is the first of a test's layouts that takes the message.
	Auto     Layout = ""
	Short    Layout = "short"
	ShortIOV Layout = "shortiov"
	Bcopy    Layout = "bcopy"
	Zcopy    Layout = "zcopy"

	// In a UCP test of messages, the sender, the receiver or both may have a list of
	// buffers. Since core takes one slice, the test copies between that and the pieces.
	SendIOV Layout = "iov,contig"
	RecvIOV Layout = "contig,iov"
	BothIOV Layout = "iov,iov"
)

// scattered reports whether the layout takes a list of buffers.
func (l Layout) scattered() bool { return l == ShortIOV || l == Zcopy || l.gathers() }

func (l Layout) gathers() bool  { return l == SendIOV || l == BothIOV }
func (l Layout) scatters() bool { return l == RecvIOV || l == BothIOV }

// The limits of Params.
const (
	// MaxSize bounds a message with its gaps.
	MaxSize = 1 << 32
	// MaxPieces bounds the length of Params.Sizes.
	MaxPieces = 1024
	// maxAmWindow keeps acknowledgements apart in the one byte that numbers them.
	maxAmWindow = 127
	// maxOutstanding bounds Params.Outstanding.
	maxOutstanding = 1 << 16
	// maxThreads bounds Params.Threads.
	maxThreads = 256
)

// A Path overrides how an RDMA port is used. Its fields are devx.PathOptions'.
type Path struct {
	GID              string
	SL, TrafficClass uint8
}

// Params describe one run of a test.
type Params struct {
	Test Test
	// Device may be empty, for the transport's best. So may Transport in a UCP
	// test, for the best that reaches the peer.
	Transport, Device string
	Path              Path
	// ModelTraits are those of catalog.WithModel, for the software model.
	ModelTraits []string
	Layout      Layout
	// Sizes are those of the pieces of one message, which start Stride bytes
	// apart, or follow each other if that is zero.
	Sizes  []int
	Stride int
	// Iterations is unlimited if zero.
	Iterations uint64
	// Duration, if set, ends the test after about that time, unless Iterations does.
	Duration time.Duration
	Warmup   uint64
	// Outstanding limits unfinished operations. Zero is the test's default.
	Outstanding int
	// Threads is how many copies of the test run at once. Zero means one.
	Threads int
	// AmWindow limits active messages that the peer has not acknowledged.
	AmWindow int
	// AmHeader is how much of a zcopy active message goes as its header.
	AmHeader int
	// OneSided keeps the target of puts and atomics from making progress.
	OneSided bool
	// Wildcard receives match any tag, and Unexpected ones wait for their message.
	Wildcard, Unexpected bool
	// TagOffload has the device match tagged messages.
	TagOffload bool
	// CopyActive makes a UCP test's handler copy each active message.
	CopyActive bool
	// Sleep makes a UCP test sleep, not spin, whenever it has nothing to do.
	Sleep bool
	// GoMemory takes buffers from the Go heap, not from the library.
	GoMemory bool
	// Memory is where the client's buffers are, and where the server's.
	Memory [2]Memory
	// Blocks is how many a test of scattered blocks has. Zero is the default.
	Blocks int
	Verify bool
	// Percentile is the rank of Result.Percentile, from 0 to 100.
	Percentile float64
	// Tails asks for percentiles of all iterations, at about a nanosecond each.
	Tails bool
	// Timeout is how long nothing may happen before the test fails.
	Timeout time.Duration

	host string // the address at which the client has reached the server
}

// Defaults returns the parameters that no flag has changed.
func Defaults() Params {
	return Params{
		Sizes: []int{8}, Iterations: 1_000_000, Warmup: 10_000,
		Threads: 1, AmWindow: maxAmWindow, AmHeader: 8, Percentile: 50, Timeout: 30 * time.Second,
	}
}

// Size returns the length of one message.
func (p *Params) Size() (n int) {
	for _, size := range p.Sizes {
		n += size
	}
	return n
}

// Window returns the limit on unfinished operations.
func (p *Params) Window() int { return cmp.Or(p.Outstanding, p.Test.window) }

func (p *Params) threads() int { return max(1, p.Threads) }

// Check says what is wrong with the parameters on any transport.
func (p *Params) Check() error {
	switch {
	case p.Test.Name == "":
		return errors.New("no test is named: choose one with -t")
	case p.Transport == "" && p.Test.Layer == UCT:
		return errors.New("no transport is named: choose one with -x (uct_info lists them)")
	case p.Outstanding < 0 || p.Outstanding > maxOutstanding:
		return fmt.Errorf("-O must be from 1 to %d", maxOutstanding)
	case p.Threads < 0 || p.Threads > maxThreads:
		return fmt.Errorf("-T must be from 1 to %d", maxThreads)
	case p.AmWindow < 1 || p.AmWindow > maxAmWindow:
		return fmt.Errorf("-W must be from 1 to %d", maxAmWindow)
	case p.AmHeader < 0:
		return errors.New("-H cannot be negative")
	case !(p.Percentile >= 0 && p.Percentile <= 100):
		return errors.New("-R must be from 0 to 100")
	case p.Duration < 0:
		return errors.New("--duration cannot be negative")
	case p.Timeout <= 0:
		return errors.New("--timeout must be above zero")
	case p.Layout != Auto && p.Test.Layer == UCT && !p.Test.op.isAtomic() && !slices.Contains(p.Test.Layouts(), p.Layout):
		return fmt.Errorf("%s has no layout %s: choose from %s", p.Test.Name, p.Layout, p.Test.Layouts())
	case (p.Layout.gathers() || p.Layout.scatters()) && !slices.Contains(p.Test.Layouts(), p.Layout):
		return unsupportedf("%s has no layout iov, which is for the UCP tests of messages", p.Test.Name)
	}
	if err := p.checkSizes(); err != nil {
		return err
	}
	return p.checkTransfers()
}

func (p *Params) checkSizes() error {
	if len(p.Sizes) < 1 || len(p.Sizes) > MaxPieces {
		return fmt.Errorf("-s takes from 1 to %d sizes", MaxPieces)
	}
	largest, least := slices.Max(p.Sizes), 1
	if op := p.Test.op; p.Test.Layer == UCP && op.access() == 0 && op != opStream {
		least = 0
	}
	switch {
	case slices.Min(p.Sizes) < least:
		return fmt.Errorf("each size of -s must be at least %d", least)
	case p.Stride != 0 && p.Stride < largest:
		return fmt.Errorf("a piece of %d bytes does not fit the stride (-i) of %d", largest, p.Stride)
	case max(largest, p.Stride) > MaxSize || max(p.Size(), p.Stride*len(p.Sizes)) > MaxSize:
		return fmt.Errorf("a message may span at most %d bytes", MaxSize)
	case p.Test.op.isAtomic() && p.Size() != 4 && p.Size() != 8:
		return unsupportedf("%s works on 4 or 8 bytes, not %d", p.Test.Name, p.Size())
	}
	return nil
}

// unsupportedError says that a transport lacks an operation or a size. It
// matches errors.ErrUnsupported.
type unsupportedError string

func unsupportedf(format string, args ...any) error {
	return unsupportedError(fmt.Sprintf(format, args...))
}

func (e unsupportedError) Error() string { return string(e) }
func (unsupportedError) Unwrap() error   { return errors.ErrUnsupported }
