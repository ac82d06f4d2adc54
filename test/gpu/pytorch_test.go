//go:build linux && gpu

package gpu

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cuda"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
)

// A python is an interpreter inside this process, where its pointers mean something.
type python struct {
	t         *testing.T
	runString func(string) int32
	file      string // for what does not fit a statement
}

func newPython(t *testing.T) *python {
	const ask = `import sys, sysconfig; print(sysconfig.get_config_var("INSTSONAME")); print(sys.path)`
	out, err := exec.Command(testenv.NeedProgram(t, "python3"), "-c", ask).Output()
	require.NoError(t, err)
	name, path, _ := strings.Cut(string(out), "\n")
	library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	require.NoError(t, err)
	runtime.LockOSThread() // which holds the interpreter's lock
	p := &python{t: t, file: filepath.Join(t.TempDir(), "value")}
	var initialize func(int32)
	purego.RegisterLibFunc(&initialize, library, "Py_InitializeEx")
	purego.RegisterLibFunc(&p.runString, library, "PyRun_SimpleString")
	initialize(0)
	p.run("import os, sys; sys.path = %s", path)
	return p
}

func (p *python) run(format string, args ...any) {
	p.t.Helper()
	require.Zero(p.t, p.runString(fmt.Sprintf(format, args...)), format)
}

func (p *python) pointer(tensor string) uintptr {
	p.run("open(%q, 'w').write(str(%s.data_ptr()))", p.file, tensor)
	return uintptr(must(strconv.ParseUint(string(must(os.ReadFile(p.file))), 10, 64)))
}

// tensor returns an expression for a tensor on the GPU that holds a stretch's bytes.
func (p *python) tensor(s stretch) string {
	require.NoError(p.t, os.WriteFile(p.file, s.pattern(), 0o600))
	return fmt.Sprintf("torch.from_file(%q, size=%d, dtype=torch.uint8).cuda()", p.file, s.Len)
}

// The owner's bytes are set and checked by PyTorch alone, under each of its allocators.
func TestPyTorch(t *testing.T) {
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		p := newPython(t)
		p.run("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = %q; import torch", testenv.Receive[string](link))
		var o owner
		var m *ucp.Memory
		for ask := new(order); link.Next(ask); ask = new(order) {
			var r report
			switch ask.Do {
			case "make":
				size := ask.Stretches[0].Len
				p.run("before, kv, after = (torch.full((%d,), 7, dtype=torch.uint8, device='cuda') for _ in range(3))", size)
				var buffer *cuda.Buffer
				if ask.Kind == adopted {
					buffer = must(cuda.Adopt(p.pointer("kv"), size))
				} else {
					buffer = must(cuda.Allocate(0, size))
					p.run("class Ours: __cuda_array_interface__ = dict(shape=(%d,), typestr='|u1', data=(%d, False), version=2)\n"+
						"kv = torch.as_tensor(Ours(), device='cuda'); assert kv.data_ptr() == %[2]d and not kv.any()", size, buffer.Pointer())
				}
				p.run("kv.copy_(%s); torch.cuda.synchronize()", p.tensor(ask.Stretches[0]))
				m = must(ucp.RegisterGPU(buffer, readWrite))
				r.Descriptor = must(m.Descriptor())
			case "check":
				for _, s := range ask.Stretches {
					if s.Len > 0 {
						p.run("assert torch.equal(kv[%d:][:%d], %s)", s.Offset, s.Len, p.tensor(s))
					}
				}
				p.run("assert (before == 7).all() and (after == 7).all()")
			case "close":
				require.NoError(t, m.Close())
			default:
				r = o.obey(*ask)
			}
			link.Send(r)
		}
	})
	for _, allocator := range []string{"backend:native", "expandable_segments:True", "backend:cudaMallocAsync"} {
		t.Run(allocator, func(t *testing.T) {
			t.Parallel()
			peer := program.Start()
			peer.Send(allocator)
			r := &rig{T: t, peer: peer, obey: func(ask order) report {
				peer.Send(ask)
				return testenv.Receive[report](peer.Link)
			}}
			for _, transport := range betweenProcesses {
				r.connect(transport)
				for _, size := range []int{512, 100 << 20} { // the first shares its page
					blocks := []block{{0, size / 2, size / 2}, {size - 9, 0, 9}}
					for i := range 8 {
						blocks = append(blocks, block{size/2 + i*size/32, 16 + i*size/32, size / 40})
					}
					r.exchange(gpu, adopted, size, blocks)
					r.exchange(host, adopted, size, blocks)
					r.exchange(gpu, gpu, size, blocks)
				}
			}
		})
	}
}
