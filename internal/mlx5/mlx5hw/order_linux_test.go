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
	mlx5hw.SendQueue
	ring, record, register []byte
}

func newPagedQueue(t *testing.T, blueFlame int) *pagedQueue {
	page := func() []byte {
		b, err := mem.Map(os.Getpagesize())
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, mem.Unmap(b)) })
		return b
	}
	q := &pagedQueue{ring: page(), record: page(), register: page()}
	q.Init(mlx5hw.Ring{Buf: q.ring, Entries: 64, Stride: mlx5hw.BlockSize, Record: q.record}, 9, mlx5hw.NewRegister(q.register, blueFlame))
	return q
}

func (q *pagedQueue) post(payload []byte) {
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
	for _, blueFlame := range []int{0, 256} {
		done := newPagedQueue(t, blueFlame)
		done.post(payload)
		require.Equal(t, uint32(2), binary.BigEndian.Uint32(done.record))
		rung := min(max(blueFlame, 8), 2*mlx5hw.BlockSize)
		require.Equal(t, done.ring[:rung], done.register[:rung])
		untouched := make([]byte, len(done.register))
		require.Equal(t, untouched[rung:], done.register[rung:])

		q := newPagedQueue(t, blueFlame)
		q.stopAt(t, q.record, payload)
		require.Equal(t, done.ring, q.ring)
		require.Equal(t, untouched, q.register)

		q = newPagedQueue(t, blueFlame)
		q.stopAt(t, q.register, payload)
		require.Equal(t, done.record, q.record)
	}
}

func TestDoorbellsStayInOrderAcrossThreads(t *testing.T) {
	const posts = 3000
	q := newPagedQueue(t, 0)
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
	barriers := map[string]string{"SFENCE": "sfence", "DMB$1": "dmb-oshld", "DMB$2": "dmb-oshst", "DSB$14": "dsb-st"}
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

// The patterns follow rdma-core: udma_to_device_barrier before a record,
// mmio_wc_start before a register and mmio_flush_writes after it, and
// udma_from_device_barrier after a CQE's owner.
func TestBarriersAreWhereRDMACoreHasThem(t *testing.T) {
	for arch, patterns := range map[string]map[string]string{
		"amd64": {
			"ring":          `^asm store32 sfence(( store)+ sfence ret)+$`,
			"writeRegister": `^asm sfence store sfence ret$`,
			"storeWords":    `^asm store sfence ret$`,
		},
		"arm64": {
			"ring":                       `^asm dmb-oshst store32 dsb-st(( store)+ dsb-st ret)+$`,
			"writeRegister":              `^asm dsb-st store dsb-st ret$`,
			"storeWords":                 `^asm store dsb-st ret$`,
			"toDeviceBarrier":            `^asm dmb-oshst ret$`,
			"fromDeviceBarrier":          `^asm dmb-oshld ret$`,
			"(*slots).Ring":              `^ toDeviceBarrier store32 ret$`,
			"(*CompletionQueue).Peek":    `^ acquire( ret)? fromDeviceBarrier ret`,
			"(*CompletionQueue).Publish": `^ fromDeviceBarrier store32 ret$`,
			"(*CompletionQueue).Arm":     `^ store32 writeRegister ret$`,
		},
	} {
		functions := listing(t, arch)
		for name := range functions {
			if strings.HasPrefix(strings.ToLower(name), "ring") && strings.HasPrefix(functions[name], "asm") { // each special case of it too
				patterns[name] = patterns["ring"]
			}
		}
		for name, pattern := range patterns {
			assert.Regexp(t, pattern, functions[name], "%s on %s", name, arch)
		}
	}
}
