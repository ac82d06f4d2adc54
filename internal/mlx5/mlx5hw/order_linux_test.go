package mlx5hw_test

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/testenv"
)

// A device must see an entry, then the doorbell record, then the doorbell. No
// model can miss a barrier, so these tests look at the order from three sides.
// Only a card can finally prove it.

// pagedQueue keeps its ring, record and register on pages of their own.
type pagedQueue struct {
	mlx5hw.TemplateQueue
	fromTemplate           bool
	ring, record, register []byte
}

func newPagedQueue(t *testing.T, blueFlame int, fromTemplate bool) *pagedQueue {
	page := func() []byte {
		b, err := mem.Map(os.Getpagesize())
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, mem.Unmap(b)) })
		return b
	}
	q := &pagedQueue{fromTemplate: fromTemplate && mlx5hw.CanPost(), ring: page(), record: page(), register: page()}
	q.Init(mlx5hw.Ring{Buf: q.ring, Entries: 64, Stride: mlx5hw.BlockSize, Record: q.record}, 9, mlx5hw.NewRegister(q.register, blueFlame))
	return q
}

func (q *pagedQueue) post(payload []byte) {
	if q.fromTemplate {
		form := q.Form(mlx5hw.OpSend, 0, 0, mlx5hw.InlineHeaderSize)
		b := q.Start(&form)
		q.Extend(&form, len(payload))
		b[0].SetInlineLength(len(payload))
		b.Fill(mlx5hw.InlineHeaderSize, payload)
		mlx5hw.Post(&q.TemplateQueue)
		return
	}
	w := q.Begin()
	w.Inline(payload)
	w.Commit(mlx5hw.OpSend, 0, 0)
	q.Ring()
}

// stopAt posts until the first store to a page, which it forbids.
func (q *pagedQueue) stopAt(t *testing.T, page, payload []byte) {
	require.NoError(t, unix.Mprotect(page, unix.PROT_READ))
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	require.Panics(t, func() { q.post(payload) })
}

func TestTheEntryPrecedesTheRecordAndTheRecordTheDoorbell(t *testing.T) {
	payload := bytes.Repeat([]byte{0xa5}, 100) // two blocks
	for i := range 4 {
		blueFlame, fromTemplate := i%2*256, i >= 2
		done := newPagedQueue(t, blueFlame, fromTemplate)
		done.post(payload)
		require.Equal(t, uint32(2), binary.BigEndian.Uint32(done.record))
		rung := min(max(blueFlame, 8), 2*mlx5hw.BlockSize)
		require.Equal(t, done.ring[:rung], done.register[:rung])
		untouched := make([]byte, len(done.register))
		require.Equal(t, untouched[rung:], done.register[rung:])

		q := newPagedQueue(t, blueFlame, fromTemplate)
		q.stopAt(t, q.record, payload)
		require.Equal(t, done.ring, q.ring)
		require.Equal(t, untouched, q.register)

		q = newPagedQueue(t, blueFlame, fromTemplate)
		q.stopAt(t, q.register, payload)
		require.Equal(t, done.record, q.record)
	}
}

func TestDoorbellsStayInOrderAcrossThreads(t *testing.T) {
	const posts = 3000
	q := newPagedQueue(t, 0, true)
	load := func(b []byte) uint32 { return bits.ReverseBytes32(atomic.LoadUint32(mem.Uint32(b))) }
	var seen atomic.Uint32
	var device sync.WaitGroup
	device.Go(func() { // reads in the opposite order
		for ; seen.Load() < posts; runtime.Gosched() {
			if first := load(q.register); first != 0 {
				index := first >> 8 & 0xffff
				assert.Greater(t, load(q.record), index)
				assert.Equal(t, index, load(q.ring[index%64*mlx5hw.BlockSize+20:]))
				seen.Store(index + 1)
			}
		}
	})
	threads := map[int]bool{}
	for i := range uint32(posts) {
		for i-seen.Load() >= 32 {
			runtime.Gosched()
		}
		if i%100 == 0 { // a goroutine that ends while locked takes its thread with it
			gone := make(chan struct{})
			go func() { runtime.LockOSThread(); close(gone) }()
			<-gone
		}
		threads[unix.Gettid()] = true
		q.post(binary.BigEndian.AppendUint32(nil, i))
	}
	device.Wait()
	require.Greater(t, len(threads), 1)
}

var (
	textHeading = regexp.MustCompile(`^\S*/internal/mlx5/mlx5hw\.(\S+) STEXT`)
	instruction = regexp.MustCompile(`^\t0x\w+ \d+ \(.*?\)\t(\S+)\t?(.*)`)
	toMemory    = regexp.MustCompile(`\((R\d+|[A-D]X|[SD]I)\)(\(.*\))?$`)
	ourFunction = regexp.MustCompile(`mlx5hw\.(\w+)\(SB\)`)
)

// listing compiles the package, and reduces each function to its barriers, calls
// within the package, returns and stores outside its frame. A function in
// assembly, which the runtime never preempts, starts with "asm".
func listing(t *testing.T, arch string) map[string]string {
	cmd := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "go"), "build", "-gcflags=-S", "-asmflags=-S", ".")
	cmd.Env = append(os.Environ(), "GOOS=linux", "GOARCH="+arch, "CGO_ENABLED=0")
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	functions, name := map[string]string{}, ""
	for line := range strings.SplitSeq(string(out), "\n") {
		if strings.Contains(line, " STEXT") {
			name = ""
			if textHeading.MatchString(line) && !strings.Contains(line, " dupok") {
				name = textHeading.FindStringSubmatch(line)[1]
			}
			if strings.Contains(line, " asm ") {
				functions[name] = "asm"
			}
		} else if m := instruction.FindStringSubmatch(line); m != nil {
			functions[name] += step(m[1], m[2], strings.HasPrefix(functions[name], "asm"))
		}
	}
	return functions
}

func step(op, operands string, inAssembly bool) string {
	barriers := map[string]string{"SFENCE": "sfence", "DMB$1": "dmb-oshld", "DMB$2": "dmb-oshst", "DSB$14": "dsb-st", "HINT$6": "dgh"}
	switch callee := ourFunction.FindStringSubmatch(operands); {
	case barriers[op+operands] != "":
		return " " + barriers[op+operands]
	case op == "CALL" && callee != nil:
		return " " + callee[1]
	case op == "CALL" && inAssembly:
		return " call"
	case op == "RET":
		return " ret"
	case op == "LDARW":
		return " acquire"
	case op == "MOVBEW":
		return " store16"
	case op == "MOVW" || op == "MOVL":
		if toMemory.MatchString(operands) {
			return " store32"
		}
	case strings.HasPrefix(op, "MOV") || strings.HasPrefix(op, "VST") || strings.HasPrefix(op, "VMOV") || op == "STP":
		if toMemory.MatchString(operands) {
			return " store"
		}
	}
	return ""
}

// The patterns follow UCX's doorbell. On amd64 that is the one for a single thread, which
// has no fence after BlueFlame, and on arm64 the one for threads that take turns. Those
// around a CQE's owner follow rdma-core's udma_from_device_barrier.
func TestBarriersAreWhereUCXAndRDMACoreHaveThem(t *testing.T) {
	const (
		publishAMD64 = ` store(16|32) sfence`
		publishARM64 = ` dmb-oshst store32 dmb-oshst store` // the last store turns the register to its other half
		flushARM64   = ` dgh dmb-oshst ret`
	)
	for arch, patterns := range map[string]map[string]string{
		"amd64": {
			"Post":          `^asm store16(( store)+` + publishAMD64 + `( store)+ ret){2}` + publishAMD64 + ` store sfence ret store store ret$`,
			"ring":          `^asm` + publishAMD64 + `( store){4} ret store sfence ret$`,
			"writeRegister": `^asm sfence store sfence ret$`,
			"storeWords":    `^asm store sfence ret$`,
		},
		"arm64": {
			"Post":                       `^asm( store)+` + publishARM64 + `( store` + flushARM64 + `){2} store store ret$`,
			"ring":                       `^asm` + publishARM64 + `( store` + flushARM64 + `){2}$`,
			"writeRegister":              `^asm dmb-oshst store` + flushARM64 + `$`,
			"storeWords":                 `^asm store` + flushARM64 + `$`,
			"toDeviceBarrier":            `^asm dmb-oshst ret$`,
			"fromDeviceBarrier":          `^asm dmb-oshld ret$`,
			"(*slots).Ring":              `^ toDeviceBarrier store32 ret$`,
			"(*CompletionQueue).Peek":    `^ acquire( ret)? fromDeviceBarrier ret`,
			"(*CompletionQueue).Publish": `^ fromDeviceBarrier store32 ret$`,
			"(*CompletionQueue).Arm":     `^ store32 writeRegister ret$`,
		},
	} {
		functions := listing(t, arch)
		for name, pattern := range patterns {
			assert.Regexp(t, pattern, functions[name], "%s on %s", name, arch)
		}
	}
}
